//! The client layer and the server layer together.

mod expiry_metadata;
mod streams;
