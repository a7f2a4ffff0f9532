//! Reads a scope's cancellation, and records whether work was given it as an error.
//!
//! Work that was given the error may have stopped early, so its result may be partial. Only
//! [`Node::check`] and [`Node::observe`] record that. Every other method here changes nothing.

use std::{
    iter,
    sync::{
        Arc,
        atomic::Ordering::{AcqRel, Acquire},
    },
};

use super::{
    cancellation::Cancellation,
    node::{Node, flag},
};
use crate::{current, error::Cancelled, limit::Limit};

impl Node {
    #[inline]
    fn has_flag(&self, flag: u8) -> bool {
        self.flags.load(Acquire) & flag != 0
    }

    /// Whether a cancellation is stored. This reads no clock; [`Node::check_deadline`] does.
    #[must_use]
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.has_flag(flag::CANCELLED)
    }

    /// The stored cancellation.
    #[must_use]
    #[inline]
    pub fn cancellation(&self) -> Option<&Cancellation> {
        self.is_cancelled().then(|| self.cancellation.get().map(Arc::as_ref))?
    }

    /// Reads the clock, and returns the error that [`Node::check`] would.
    pub(crate) fn peek(&self) -> Option<Cancelled> {
        let expiry = || self.limits().current().filter(|limit| limit.deadline.has_passed());
        let stored = self.cancellation().map(|cancellation| cancellation.error);
        stored.or_else(|| expiry().map(Limit::error))
    }

    /// Whether the scope is cancelled and every task that waits in or below it has been woken.
    pub(crate) fn has_notified_all(&self) -> bool {
        self.has_flag(flag::NOTIFIED)
    }

    /// Whether [`Node::end`] was called before any cancellation.
    #[must_use]
    #[inline]
    pub fn has_ended_in_time(&self) -> bool {
        self.has_flag(flag::ENDED_IN_TIME)
    }

    /// Whether the scope has a timer of its own. If that stops, every task that waits on it or a child is woken.
    #[inline]
    pub(crate) fn has_timer(&self) -> bool {
        self.flags.load(Acquire) & (flag::TIMER_STARTED | flag::TIMER_STOPPED)
            == flag::TIMER_STARTED
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.cancellation().is_some_and(|cancellation| cancellation.is_disconnect)
    }

    /// Whether the bodies that work in this scope holds must be released now.
    ///
    /// A disconnect drops the work, and its bodies with it, unless a shield keeps that work alive.
    /// A body that has been passed to other code then stays readable, as it does without this library.
    #[must_use]
    #[inline]
    pub fn must_release_bodies(&self) -> bool {
        self.is_cancelled() && (!self.is_disconnected() || self.is_work_held())
    }

    #[cold]
    fn is_work_held(&self) -> bool {
        iter::successors(Some(self), |node| Some(node.cancelling_parent()?))
            .any(|node| node.held_until().is_some())
    }

    /// Reads the clock, and fails if the scope is cancelled. A failure marks it as observed.
    #[inline]
    pub(crate) fn check(self: &Arc<Self>) -> Result<(), Cancelled> {
        self.check_deadline();
        self.observe().map_or(Ok(()), Err)
    }

    /// Returns the error for work inside the scope, if the scope is cancelled.
    ///
    /// After this, an enclosing `timeout` returns `Err` even if the work finishes.
    #[inline]
    pub fn observe(&self) -> Option<Cancelled> {
        let error = self.cancellation()?.error;
        current::count_error();
        iter::successors(Some(self), |node| Some(node.cancelling_parent()?))
            .take_while(|node| node.is_cancelled() && !node.was_observed())
            .for_each(|node| _ = node.flags.fetch_or(flag::OBSERVED, AcqRel));
        Some(error)
    }

    /// Whether anything in or below the scope has [observed](Self::observe) its cancellation.
    #[must_use]
    #[inline]
    pub fn was_observed(&self) -> bool {
        self.has_flag(flag::OBSERVED)
    }
}
