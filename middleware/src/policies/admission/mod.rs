//! Keeps an overloaded server answering, by starting only the calls that it can finish in time.
//!
//! A server that accepts more work than it can do makes every call wait until its caller has given
//! up. It is then fully busy and answers nobody. [`AdmissionLayer::adaptive`] finds how many calls
//! the service can run at once, runs that many, and refuses the excess cheaply.
//!
//! ```
//! use axum::{Router, routing::get};
//! use tower_deadline::{DeadlineLayer, admission::AdmissionLayer};
//!
//! let app: Router = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(AdmissionLayer::adaptive())
//!     .layer(DeadlineLayer);
//!
//! // tonic lists its layers outermost first.
//! let server =
//!     tonic::transport::Server::builder().layer(DeadlineLayer).layer(AdmissionLayer::adaptive());
//! ```
//!
//! Where you know the right limit, give the layer a [`Semaphore`] of that size. A semaphore also
//! guards a single resource inside a handler.
//!
//! The `rate-limit` feature adds a `RateLimiter`, which the same layer takes.

mod baseline;
mod call;
mod estimate;
mod layer;
mod limit;
mod queue;
#[cfg(feature = "rate-limit")]
mod quota;
#[cfg(feature = "rate-limit")]
mod rate;
mod refused;
mod reply;
mod request;
mod sample;
mod semaphore;
mod slots;
mod wait;

pub use self::{
    layer::{AdmissionLayer, AdmissionService},
    refused::Refused,
    reply::ResponseBody,
    semaphore::{Permit, Semaphore},
};
#[cfg(feature = "rate-limit")]
pub use self::{quota::Quota, rate::RateLimiter};

const DEFAULT_MAX_WAITING: usize = 1024;
