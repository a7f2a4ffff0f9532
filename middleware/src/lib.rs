//! gRPC-style deadline propagation for tonic, axum and Tower.
//!
//! With a layer on each server and each client, one budget shrinks through every hop, work stops
//! when it runs out, the caller gets DEADLINE_EXCEEDED or 504, and the trace says where and why.
//! A handler needs a change only if it must not be stopped halfway, or passes work to other tasks.
//!
//! ```
//! use tonic::transport::{Channel, Server};
//! use tower_deadline::{DeadlineLayer, Layer, PropagateDeadlineLayer};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let grpc = Server::builder().layer(DeadlineLayer);
//! let http: axum::Router = axum::Router::new().layer(DeadlineLayer);
//!
//! let channel = Channel::from_static("http://127.0.0.1:50051").connect_lazy();
//! let channel = PropagateDeadlineLayer.layer(channel); // for any generated client's `new`
//! # }
//! ```
//!
//! # What cancellation does
//!
//! 1. Waits that know about deadlines fail with [`Cancelled`], so error paths run. Those are
//!    outgoing calls, the request body, and this crate's own functions. A client's disconnect skips
//!    this step, except for code that is in [`cancelled`], [`until_cancelled`] or a grace.
//! 2. Work inside a [`shield`] is waited for, up to the shield's own limit.
//! 3. Whatever is still pending is dropped, and the code after its `.await` never runs.
//!
//! The deadline belongs to the future being polled. `tokio::spawn` inherits nothing, so adding the
//! layers stops no existing background work.
//!
//! # Which item
//!
//! | to | use |
//! |---|---|
//! | read the deadline, or learn of a cancellation | [`Deadline::current`], [`check`], [`cancelled`], [`until_cancelled`] |
//! | give one step less time | [`timeout`], [`try_timeout`], [`with_deadline`] |
//! | finish a commit or an unlock, whatever happens | [`shield`] |
//! | start a task that ends with the request, or one that outlives it | [`spawn`], [`detach`] |
//! | keep the deadline across `tokio::spawn`, rayon or a thread | [`inherit`], [`inherit_fn`] |
//! | put the deadline on a queued job | [`message`] |
//! | carry the scope to an actor, or cancel by hand | [`CancelScope`] |
//! | shut down, and wait for cleanup | [`Shutdown`](shutdown::Shutdown), [`Tracker`] |
//! | run children, and finalizers that await | [`scope`] |
//! | run a closure that may hang | [`blocking`] |
//! | let many callers await one job | [`shared`] |
//! | refuse requests that cannot finish in time | [`admission`] |
//!
//! # Features
//!
//! | feature | default | adds |
//! |---|---|---|
//! | `tonic` | yes | `Status` conversions, `DeadlineInterceptor`, and guarded gRPC uploads |
//! | `axum` | yes | [`Cancelled`] as a response, and [`CancelScope`] as an extractor |
//! | `opentelemetry` | yes | span attributes with no declared fields, and metrics |
//! | `reqwest` | | the client layer as a `reqwest_middleware::Middleware` |
//! | `sqlx` | | the `postgres` module; it needs Rust 1.94 |
//! | `tokio-postgres` | | the `tokio_postgres` module, also for deadpool-postgres and diesel-async |
//! | `retry` | | the `retry` module |
//! | `rate-limit` | | a rate limiter in [`admission`] |
//! | `serde` | | both layers' settings as [data](config) |
//! | `metrics` | | the metrics, through the `metrics` crate |
//! | `testing` | | the `testing` module, which cancels a handler at each of its waits |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod body;
pub mod client;
pub mod config;
mod integrations;
mod lock;
pub mod message;
mod names;
mod policies;
mod polled;
pub mod report;
mod request;
pub mod server;
pub mod shutdown;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod wire;

#[doc(inline)]
pub use tower_deadline_core::{
    CancelScope, Cancelled, Cause, Deadline, Origin, Tracker, cancelled, check, detach, future,
    inherit, inherit_fn, shield, spawn, timeout, try_timeout, until_cancelled, with_deadline,
};
#[doc(no_inline)]
pub use tower_layer::Layer;

#[cfg(feature = "sqlx")]
#[doc(inline)]
pub use self::integrations::sqlx as postgres;
#[cfg(feature = "tokio-postgres")]
#[doc(inline)]
pub use self::integrations::tokio_postgres;
#[cfg(feature = "tonic")]
pub use self::integrations::tonic::DeadlineInterceptor;
#[cfg(feature = "retry")]
pub use self::policies::retry;
#[doc(inline)]
pub use self::{
    client::{PropagateDeadline, PropagateDeadlineLayer},
    policies::{admission, blocking, scope, shared},
    server::DeadlineLayer,
    wire::TimeoutHeader,
};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
