//! One piece of cleanup: its settings, and how it is run.

use std::{mem, panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};

use super::CleanupError;
use crate::{
    BoxError, CancelScope, Cause, Deadline, blocking, policies::panic_message,
    telemetry::policy as telemetry,
};

const DEFAULT_FLOOR: Duration = Duration::from_secs(5);
const BUDGET_WITHOUT_DEADLINE: Duration = Duration::from_secs(30);

/// How a scope's work ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// The body and every child returned `Ok`.
    Succeeded,
    /// One of them returned an error.
    Failed,
    /// A cancellation stopped one of them.
    Cancelled(Cause),
    /// One of them panicked.
    Panicked,
}

/// A finalizer's label and settings. A `&'static str` converts into one with the defaults.
///
/// Its budget is what remains of the scope's deadline, or 30 s if there is none, but never less
/// than its [floor](Self::floor).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Finalizer {
    label: &'static str,
    floor: Duration,
    is_quarantined: bool,
}

impl Finalizer {
    /// `label` names it in errors, events and metrics.
    pub const fn new(label: &'static str) -> Self {
        Self { label, floor: DEFAULT_FLOOR, is_quarantined: false }
    }

    /// The least budget that it gets: 5 s unless set.
    pub const fn floor(self, floor: Duration) -> Self {
        Self { floor, ..self }
    }

    /// Skips it if [abandoned work](super::Scope::abandoned) is still running when its turn comes.
    ///
    /// Use it where that work may still touch the resource. Whatever the finalizer holds is then
    /// leaked on purpose, and `scope.release_quarantined` says so.
    pub const fn quarantine(self) -> Self {
        Self { is_quarantined: true, ..self }
    }

    fn limit(&self, deadline: Option<Deadline>) -> Deadline {
        deadline.unwrap_or_else(|| BUDGET_WITHOUT_DEADLINE.into()).max(self.floor.into())
    }
}

impl From<&'static str> for Finalizer {
    fn from(label: &'static str) -> Self {
        Self::new(label)
    }
}

type Cleanup = Box<dyn FnOnce(Exit) -> BoxFuture<'static, Result<(), BoxError>> + Send>;

pub(super) struct Registered {
    settings: Finalizer,
    cleanup: Cleanup,
    unfinished: ReportIfDropped,
}

impl Registered {
    pub(super) fn new(settings: Finalizer, cleanup: Cleanup) -> Self {
        Self { settings, cleanup, unfinished: ReportIfDropped(settings.label) }
    }

    pub(super) async fn run(self, scope: &CancelScope, exit: Exit) -> Result<(), CleanupError> {
        let Self { settings, cleanup, unfinished } = self;
        let label = settings.label;
        let abandoned = if settings.is_quarantined { blocking::abandoned_in(scope) } else { 0 };
        if abandoned > 0 {
            mem::forget((cleanup, unfinished));
            telemetry::release_quarantined(label, abandoned);
            return Ok(());
        }

        // The error is kept out here, because the race discards a result that saw the cancellation.
        let mut own_error = None;
        let work = async { own_error = cleanup(exit).await.err() };
        let raced = scope.shielded_child(settings.limit(scope.deadline())).run(work);
        let error = match AssertUnwindSafe(raced).catch_unwind().await {
            Ok(raced) => own_error.or(raced.err().map(BoxError::from)),
            Err(panic) => Some(format!("it panicked: {}", panic_message(&panic)).into()),
        };
        mem::forget(unfinished);
        let Some(source) = error else {
            telemetry::released(label);
            return Ok(());
        };
        telemetry::cleanup_failed(label, &source);
        Err(CleanupError { label, source })
    }
}

/// Reports a finalizer that is dropped unfinished, which only the end of its runtime can cause.
struct ReportIfDropped(&'static str);

impl Drop for ReportIfDropped {
    fn drop(&mut self) {
        telemetry::cleanup_failed(self.0, &"the runtime shut down first");
    }
}
