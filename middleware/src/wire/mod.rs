//! Turns headers into durations, and refusals into bytes. Nothing here reads a clock or a scope.

mod blame;
mod connect;
mod envelope;
mod expiry;
mod frames;
mod grpc;
mod grpc_web;
mod header;
mod millis;
mod protocol;
mod refusal;
mod request;
mod value;

pub(crate) use tower_deadline_core::raw::Code;

pub use self::header::{MalformedTimeout, TimeoutHeader};
pub(crate) use self::{
    blame::{read_blame, write_blame},
    expiry::{Expiry, hash_path},
    frames::FrameTracker,
    grpc::{CANCELLED_BY_TONIC, TIMED_OUT_BY_ENVOY, grpc_failure},
    header::{CONNECT_TIMEOUT, GRPC_TIMEOUT},
    protocol::{Protocol, describe_failure},
    refusal::Refusal,
    request::{Budget, RequestHead, remove_whole_call, set_observed, set_whole_call, shorter},
};
