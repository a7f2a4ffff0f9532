//! What became of each request and each outgoing call, as plain data.
//!
//! The span attributes and the metrics are made from these reports. To get them yourself, give a
//! function to a layer's `on_report`:
//!
//! ```
//! use tower_deadline::DeadlineLayer;
//!
//! let layer = DeadlineLayer.on_report(|report| {
//!     if let Some(cancellation) = &report.cancellation {
//!         println!("{}: {} in {:?}", report.route, cancellation.error, cancellation.phase);
//!     }
//! });
//! ```

use std::time::Duration;

#[doc(inline)]
pub use tower_deadline_core::{Blame, Outcome, Phase};
use tower_deadline_core::{Cancelled, Cause, Origin};

use crate::config::Mode;

/// What became of one request.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RequestReport {
    /// The route's pattern or gRPC method, or `other`. It is never a path that only a caller chose.
    pub route: &'static str,
    /// How far the deadline was acted on. Under [`Mode::Observe`], the rest says what would have happened.
    pub mode: Mode,
    /// What the limit in force allowed on arrival, the reserve included.
    pub budget: Option<Duration>,
    /// Who set that limit.
    pub origin: Option<Origin>,
    /// The label of that limit.
    pub label: Option<&'static str>,
    /// What was left of the budget when the caller had been answered.
    pub remaining: Option<Duration>,
    /// It is `None` unless the request was cancelled.
    pub cancellation: Option<CancellationReport>,
}

/// How a request was cancelled, and what became of its work.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CancellationReport {
    /// The cause, and whose deadline it was.
    pub error: Cancelled,
    /// Whether the cause was deduced from a disconnect.
    pub is_inferred: bool,
    /// What the request was doing.
    pub phase: Phase,
    /// How its work ended.
    pub outcome: Outcome,
    /// The time from the cancellation until the work ended.
    pub cleanup: Duration,
    /// The handler's late error, which its caller did not get.
    pub original_error: Option<String>,
}

impl RequestReport {
    /// Whether the cause of the cancellation is [`Cause::DEADLINE`].
    #[must_use]
    pub fn is_expired(&self) -> bool {
        self.cancellation.as_ref().is_some_and(|it| it.error.cause() == Cause::DEADLINE)
    }

    /// How long the work ran past its deadline, or past the disconnect that stood for it.
    pub(crate) fn overrun(&self) -> Option<Duration> {
        self.cancellation.as_ref().filter(|_| self.is_expired()).map(|it| it.cleanup)
    }
}

/// What became of one outgoing call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutgoingReport {
    /// The layer's `target`, or else the URL's host or the gRPC service, or `other`.
    pub target: &'static str,
    /// The gRPC method, or else the route's pattern, or `other`.
    pub route: &'static str,
    /// The layer's label.
    pub label: Option<&'static str>,
    /// Whether the call had a deadline, even one that was only observed.
    pub has_deadline: bool,
    /// The budget that was written on the request.
    pub budget: Option<Duration>,
    /// The cancellation that ended the call. Its [`origin`](Cancelled::origin) says whose limit ran out.
    ///
    /// A call that is dropped before its response head has [`Cause::REQUESTED`].
    pub error: Option<Cancelled>,
}
