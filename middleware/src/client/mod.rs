//! The client layer, and the types behind it for when you must name them.

// One call's life, in order:
//
// 1. `service` makes the future, which starts the `Call`, which has the call's deadline, and sends it or queues it.
//    `stamp` writes the remaining budget on the request, and `upload` guards its body.
// 2. `future` waits for the response head, and `body` for the rest.
// 3. If the call fails, `classify_error` decides whether that stands for an expiry.

mod body;
mod call;
mod classify_error;
mod future;
mod header_deadline;
mod layer;
mod policy;
mod reporter;
mod service;
mod stamp;
mod upload;

#[cfg(any(feature = "tonic", feature = "reqwest"))]
pub(crate) use self::call::Call;
#[cfg(feature = "retry")]
pub(crate) use self::header_deadline::capture_header_deadline;
pub use self::{
    body::ResponseBody, future::ResponseFuture, layer::PropagateDeadlineLayer,
    policy::MissingDeadline, service::PropagateDeadline,
};
#[cfg(feature = "reqwest")]
pub(crate) use self::{classify_error::classify_head, policy::Policy};
pub use crate::wire::MalformedTimeout;
