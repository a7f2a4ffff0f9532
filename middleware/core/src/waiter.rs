//! Waiting for a scope's cancellation while polling something else.

use std::{
    fmt, mem,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use tokio::task::coop;

use crate::{
    current::{self, Role, WakerId},
    error::Cancelled,
    request::ConcurrentWork,
    simulation::WorkWaker,
    timer::Registration,
    tree::{Key, Listener, Node},
};

/// Has a task woken when a scope is cancelled. Dropping it leaves no waker and no timer behind.
pub struct Waiter {
    /// It is `None` only during a poll, when the thread-local has it.
    scope: Option<Arc<Node>>,
    /// Where the scope lists our waker, and which waker that is.
    listed: Option<(Key, WakerId)>,
    timer: Option<Registration>,
    is_pending: bool,
    is_implicit: bool,
    simulated_waker: Option<Arc<WorkWaker>>,
}

impl Waiter {
    /// Makes a waiter that has registered nothing yet.
    #[must_use]
    #[inline]
    pub fn new(scope: Arc<Node>) -> Self {
        Self {
            scope: Some(scope),
            listed: None,
            timer: None,
            is_pending: false,
            is_implicit: false,
            simulated_waker: None,
        }
    }

    /// Makes a waiter for code that has not asked to hear of a disconnect, such as an outgoing call.
    ///
    /// After a disconnect, [`Self::poll_error`] stays pending in work that is about to be dropped.
    /// If code outside the request polls the wait, it moves to that code's scope and keeps its deadline.
    #[must_use]
    #[inline]
    pub fn implicit(scope: Arc<Node>) -> Self {
        let mut waiter = Self::new(scope);
        waiter.is_implicit = true;
        waiter
    }

    /// The scope that it waits on.
    #[must_use]
    #[inline]
    pub fn scope(&self) -> &Arc<Node> {
        self.scope.as_ref().expect("the thread-local has the scope only during a poll")
    }

    /// Whether the last [`Self::poll`] returned `Pending`.
    #[must_use]
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// Records that the work has become ready outside [`Self::poll`].
    #[inline]
    pub fn set_ready(&mut self) {
        self.is_pending = false;
    }

    /// Whether the wait is cancelled, for the code that is polling it now. This reads no clock.
    #[inline]
    pub fn is_cancelled(&mut self) -> bool {
        self.scope().is_cancelled() && !(self.is_implicit && self.leave_disconnected_scope())
    }

    /// Moves to the current scope if that has outlived the disconnect. Returns whether it did.
    #[cold]
    fn leave_disconnected_scope(&mut self) -> bool {
        let (scope, poller) = (self.scope(), Node::current());
        let is_poller_cancelled = poller.as_ref().is_some_and(|poller| poller.is_cancelled());
        if !scope.is_disconnected() || scope.is_handle() || is_poller_cancelled {
            return false;
        }
        self.scope = Some(Node::new(poller, scope.limits().clone()));
        (self.listed, self.timer) = (None, None);
        !self.scope().is_cancelled()
    }

    /// Calls `work` with the scope current. It is cheaper than [`Node::enter`].
    #[inline(always)]
    pub fn in_scope<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.enter(Role::Kept, work)
    }

    #[inline(always)]
    pub(crate) fn enter<R>(&mut self, role: Role, work: impl FnOnce() -> R) -> R {
        current::enter(&mut self.scope, None, role, work)
    }

    /// Polls `work` with the scope current. Returns `None` if it is pending and the scope is cancelled.
    ///
    /// # Panics
    ///
    /// If it must wait for a deadline outside a tokio runtime with timers enabled.
    #[inline(always)]
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        work: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        self.is_cancelled();
        self.poll_as(current::get_role(), cx, work)
    }

    #[inline(always)]
    pub(crate) fn poll_as<T>(
        &mut self,
        role: Role,
        cx: &mut Context<'_>,
        work: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        if let Poll::Ready(output) = self.poll_work(role, Some(WakerId::of(cx.waker())), cx, work) {
            self.is_pending = false;
            return Poll::Ready(Some(output));
        }
        if self.wait(cx.waker()) { Poll::Pending } else { Poll::Ready(None) }
    }

    /// Polls `work` with the scope current, and registers nothing.
    #[inline(always)]
    pub(crate) fn poll_work<T>(
        &mut self,
        role: Role,
        registered_waker: Option<WakerId>,
        cx: &mut Context<'_>,
        work: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let simulated_waker;
        let mut waker = cx.waker();
        if current::is_simulated() {
            let Some(wrapped) = self.simulate(waker) else { return Poll::Pending };
            simulated_waker = wrapped;
            waker = &simulated_waker;
        }
        let mut cx = Context::from_waker(waker);
        current::enter(&mut self.scope, registered_waker, role, || work(&mut cx))
    }

    #[cold]
    fn simulate(&mut self, waker: &Waker) -> Option<Waker> {
        let scope = self.scope().clone();
        self.simulated_waker.get_or_insert_with(|| WorkWaker::new(&scope)).wrap(waker)
    }

    /// Arranges for `waker` to hear of the cancellation. Returns false if that has come already.
    #[inline]
    fn wait(&mut self, waker: &Waker) -> bool {
        loop {
            // This is the usual case for an outgoing call: the request's race waits for both.
            if !current::will_be_registered(self.scope(), waker) {
                self.register(waker);
            }
            if !self.scope().is_cancelled() {
                self.is_pending = true;
                return true;
            }
            if self.is_cancelled() {
                return false;
            }
        }
    }

    /// Has `waker` woken when the scope is cancelled. If it already is, nobody is woken.
    ///
    /// The waker may also be woken before that, and must then be registered again.
    ///
    /// # Panics
    ///
    /// If the scope has a deadline, outside a tokio runtime with timers enabled.
    pub fn register(&mut self, waker: &Waker) {
        if self.scope().is_cancelled() {
            self.timer = None;
            return;
        }
        let scope = self.scope.as_ref().expect("no poll is under way");
        if self.listed.is_none_or(|(_, listed)| listed != WakerId::of(waker)) {
            if let Some((key, _)) = self.listed {
                scope.unlisten(key);
            }
            let waker = waker.clone();
            let id = WakerId::of(&waker);
            self.listed = scope.listen(Listener::Task(waker)).ok().map(|key| (key, id));
        }
        let is_timed = scope.has_timer()
            || self.timer.as_ref().is_some_and(Registration::is_timer_running)
            || scope.cancelling_parent().is_some_and(|parent| {
                (parent.has_timer() || current::will_be_registered(parent, waker))
                    && !scope.has_own_deadline()
            });
        if !is_timed {
            self.timer = Registration::for_timer(scope);
        }
    }

    /// Returns the error for a wait whose scope is cancelled, and marks the scope as observed.
    ///
    /// A wait that fails without having waited spends some of tokio's cooperative budget. So a loop
    /// that ignores the error still yields, and can be dropped. A wait that had been pending spends
    /// none, so any number of those can fail in one poll.
    ///
    /// # Panics
    ///
    /// If the scope is not cancelled.
    pub fn poll_error(&mut self, cx: &mut Context<'_>) -> Poll<Cancelled> {
        if self.is_implicit && self.scope().is_disconnected() && current::is_being_dropped() {
            return current::park(cx);
        }
        if !mem::take(&mut self.is_pending) {
            ready!(coop::poll_proceed(cx)).made_progress();
        }
        // A wait that has moved to another task may stop that task early now.
        if Node::current().is_none() {
            drop(ConcurrentWork::new(self.scope()));
        }
        Poll::Ready(self.scope().observe().expect("the scope is cancelled"))
    }
}

impl Drop for Waiter {
    #[inline]
    fn drop(&mut self) {
        // If this is the scope's last owner, the whole list is about to be freed.
        if let Some((key, _)) = self.listed.filter(|_| Arc::strong_count(self.scope()) > 1) {
            self.scope().unlisten(key);
        }
    }
}

impl fmt::Debug for Waiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scope().fmt(f)
    }
}
