//! Deadlines and cancellation scopes for tokio.
//!
//! Applications use `tower-deadline`, which re-exports this crate. A database driver or an SDK can
//! depend on this crate alone, and still see the deadline that its caller's server layer installed:
//!
//! ```
//! use tower_deadline_core::{Cancelled, Deadline, check, until_cancelled};
//!
//! # async fn send(_: &str, _: Option<std::time::Duration>) -> u64 { 0 }
//! async fn query(sql: &str) -> Result<u64, Cancelled> {
//!     check().map_err(Cancelled::record_refusal)?;
//!     let budget = Deadline::current().map(Deadline::remaining);
//!     until_cancelled(send(sql, budget)).await
//! }
//! ```
//!
//! # How it works
//!
//! A *scope* has a deadline and, once it is cancelled, a cause. Scopes form a tree, and a
//! cancellation flows down it. While a future is polled or dropped, a thread-local points at its
//! scope, which is the *current* one.
//!
//! A *race* runs a future in a scope. When the scope is cancelled it polls the future again, so
//! that error paths run, waits for any [`shield`] inside, and then drops what is still pending.
//! After a client's disconnect it polls only work that is in [`until_cancelled`], [`cancelled`], a
//! shield or a grace. [`timeout`], [`spawn`] and the server layer are all races.
//! [`raw`] has these building blocks.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `tonic-0_14` | `From<Cancelled>` for `tonic::Status` |
//! | `axum-0_8` | [`Cancelled`] as a response, and [`CancelScope`] as an extractor |
//! | `http-1` | the status codes that those two share |
//! | `opentelemetry-0_33` | tasks and shields carry the OpenTelemetry context, as they do the `tracing` span |
//! | `testing` | `raw::simulate`, which `tower_deadline::testing` calls |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod blame;
mod cause;
#[cfg(feature = "http-1")]
mod convert;
mod current;
mod deadline;
mod error;
mod event;
mod handle;
mod hold;
mod inherit;
mod limit;
#[cfg(all(test, tower_deadline_loom))]
mod loom_models;
mod phase;
mod race;
mod refusal;
mod registry;
mod request;
mod settings;
mod shield;
#[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only its entry is a feature"))]
mod simulation;
mod spans;
mod spawn;
mod sync;
mod timeout;
mod timer;
mod token;
mod tracker;
mod tree;
mod wait;
mod waiter;

pub use self::{
    blame::Blame,
    cause::Cause,
    deadline::Deadline,
    error::Cancelled,
    event::Outcome,
    handle::CancelScope,
    inherit::{inherit, inherit_fn},
    limit::Origin,
    phase::Phase,
    registry::Remaining,
    shield::shield,
    spawn::{detach, spawn},
    timeout::{timeout, try_timeout, with_deadline},
    tracker::Tracker,
    wait::{cancelled, check, until_cancelled},
};

/// The futures that this crate's functions return, for when you must name them.
pub mod future {
    pub use crate::{
        handle::Run,
        inherit::Inherit,
        shield::Shield,
        timeout::{Timeout, TryTimeout, WithDeadline},
        wait::{UntilCancelled, WaitForCancellation},
    };
}

/// Building blocks for code that brings deadlines into a program or sends them on, as a server or
/// client layer does. Applications do not need them.
pub mod raw {
    #[cfg(feature = "http-1")]
    pub use crate::convert::Code;
    #[cfg(feature = "testing")]
    pub use crate::simulation::simulate;
    pub use crate::{
        error::find_source,
        limit::{Limit, Limits},
        race::Race,
        refusal::capture_refusal,
        registry::TaskKind,
        request::RequestState,
        settings::Settings,
        spans::Spans,
        tree::{Cancellation, Node},
        waiter::Waiter,
    };
}
