//! The server layer.

mod default_timeout;
mod disconnect;
mod disconnect_shared_work;
mod disconnect_shield;
mod error_response;
mod expiry;
mod framing;
mod hand_off;
mod late_grpc_reply;
mod late_status;
mod late_unary_reply;
mod observe;
mod readiness;
mod request_body;
mod response_body;
mod second_layer;
mod settings;
mod task_locals;
