//! Why work was cancelled.

use std::fmt;

/// Why work was cancelled.
///
/// A scope's first cause is final. It flows to the scope's children, never to its parent or its
/// siblings. Causes with the same name are equal.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// use tower_deadline::{CancelScope, Cause};
///
/// const QUOTA: Cause = Cause::custom("quota");
///
/// let scope = CancelScope::new();
/// scope.cancel(QUOTA);
/// scope.cancel(Cause::SHUTDOWN);
/// assert_eq!(scope.cause(), Some(QUOTA));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cause(&'static str);

impl Cause {
    /// The deadline passed.
    pub const DEADLINE: Self = Self("deadline");
    /// The caller disconnected well before its deadline.
    pub const CALLER_GONE: Self = Self("caller_gone");
    /// Code asked for it, or dropped the work unfinished.
    pub const REQUESTED: Self = Self("requested");
    /// Other work made this work pointless, as a hedged call's winner does to the losers.
    pub const SUPERSEDED: Self = Self("superseded");
    /// The scope that spawned the work ended.
    pub const SCOPE_ENDED: Self = Self("scope_ended");
    /// The process is shutting down.
    pub const SHUTDOWN: Self = Self("shutdown");
    /// The server refused the request because it has too much work.
    pub const OVERLOADED: Self = Self("overloaded");

    /// A cause of your own. The name becomes a metric label, which is why it must be static.
    #[must_use]
    pub const fn custom(name: &'static str) -> Self {
        Self(name)
    }

    /// The value of the `cancellation.cause` attribute.
    #[must_use]
    pub const fn as_str(self) -> &'static str {
        self.0
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}
