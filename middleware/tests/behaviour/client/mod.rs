//! The client layer.

mod classify_error;
mod enforcement;
mod readiness;
mod request_body;
mod response_body;
mod stamp;
