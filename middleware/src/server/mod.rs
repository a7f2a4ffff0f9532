//! The server layer, and the types behind it for when you must name them.

// One request's life, in order:
//
// 1. `service` reads the request's head. `admit` makes its scope and its `Call` and starts its
//    timer, or refuses it. `upload` guards its body, and `readiness` starts its handler.
// 2. `future` races the handler against the scope until there is a response head. A handler that
//    is cancelled is polled again, so that its error path runs. If it is then still pending it is
//    dropped, and `error_response` answers in its place.
// 3. `response` sends a reply that is complete as it is, in a `body`. Any other gets a `stream`. A
//    cancellation drops its producer, on a task if the reader has stalled.
// 4. The `Call` ends with the handler or the stream, and `report` publishes what happened.
//
// Each of the other files is for one case off that path:
//
// - `late`: the handler finishes after its request was cancelled.
// - `hand_off`: the caller disconnects, or is answered while the handler is in a shield. After a
//   disconnect, only a handler in a shield, a grace or `until_cancelled` is polled again.
// - `observe`: the deadline is only reported on. No race is involved.
// - `narrow`: a second layer on the same request, and the mode that only signals.
// - `envoy`: a budget that Envoy starts to count at the end of the upload.

mod admit;
mod body;
mod call;
mod caller;
mod envoy;
mod error_response;
mod future;
mod hand_off;
mod late;
mod layer;
mod narrow;
mod observe;
mod policy;
mod readiness;
mod report;
mod response;
mod route;
#[cfg(feature = "axum")]
mod serve;
mod service;
mod stream;
mod upload;

#[cfg(feature = "axum")]
pub use self::serve::Connection;
pub use self::{
    body::ResponseBody, future::ResponseFuture, layer::DeadlineLayer, service::DeadlineService,
};
pub use crate::telemetry::request_span;
