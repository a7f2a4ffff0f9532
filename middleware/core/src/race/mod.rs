//! A race runs a future until it finishes or its scope is cancelled.
//!
//! 1. While the scope is live, the race polls the work and waits for the scope too. If the work
//!    finishes, that is the result.
//! 2. Once the scope is cancelled, the race polls the work again. Every wait inside that knows
//!    about deadlines now fails, so the work's error path runs. After a client's disconnect it does
//!    so only for work that has asked: with a shield, a grace or an [`ExplicitWait`].
//! 3. If the work is then pending inside a shield, or within its grace, the race keeps polling it,
//!    and has the races around it do the same. The `cleanup` module has the bounds.
//! 4. Otherwise the race drops the work, with the scope current, so destructors can read the cause.

mod cleanup;

use std::{
    future::Future,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    thread,
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio::{task::coop, time::Instant};

use self::cleanup::{Cleanup, get_protection_end};
use crate::{
    cause::Cause,
    current::{self, Role},
    deadline::Deadline,
    error::Cancelled,
    event::Outcome,
    hold::ExplicitWait,
    limit::Limit,
    simulation,
    tree::{Cancellation, Node, ScopeOptions},
    waiter::Waiter,
};

/// When a race may drop cancelled work. This does not stop an outer race from dropping it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DropPolicy {
    AtOnce,
    NotBefore(Deadline),
    Never,
}

/// How long a race keeps cancelled work.
struct Rules {
    grace: Duration,
    policy: DropPolicy,
}

pin_project! {
    /// Runs a future in a scope, and stops it if the scope is cancelled.
    ///
    /// Dropping it unfinished cancels the scope with [`Cause::REQUESTED`].
    #[derive(Debug)]
    pub struct Race<F> {
        // It is `None` once the work has finished or been dropped.
        #[pin]
        work: Option<F>,
        stage: Stage,
        // A root race drops its work on a disconnect. Any other leaves that to the race around it.
        is_root: bool,
    }

    impl<F> PinnedDrop for Race<F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            if let Stage::Running(running) = this.stage && this.work.is_some() {
                running.waiter.scope().cancel(Cause::REQUESTED);
                running.waiter.enter(Role::Kept, || this.work.set(None));
            }
        }
    }
}

#[derive(Debug)]
enum Stage {
    /// The scope is made at the first poll, as a child of the scope that is current then.
    Unstarted(Option<Limit>),
    Running(Running),
    Finished,
}

#[derive(Debug)]
struct Running {
    waiter: Waiter,
    /// What was left of the deadline at the start, in microseconds, for the `deadline.expired` event.
    budget_us: u64,
    has_been_polled: bool,
    explicit_wait: Option<ExplicitWait>,
    cleanup: Option<Box<Cleanup>>,
}

impl<F> Race<F> {
    #[inline]
    pub(crate) fn new(limit: Option<Deadline>, work: F) -> Self {
        Self { work: Some(work), stage: Stage::Unstarted(limit.map(Limit::local)), is_root: false }
    }

    #[inline]
    pub(crate) fn into_root(mut self) -> Self {
        self.is_root = true;
        self
    }

    /// Races `work` in a scope that the caller has made for it, and that the caller will end.
    #[inline]
    pub fn in_scope(scope: Arc<Node>, work: F) -> Self {
        let stage = Stage::Running(Running::new(Waiter::new(scope), 0));
        Self { work: Some(work), stage, is_root: true }
    }

    /// Races `work` in a scope that the caller has made for it. The budget counts from now.
    pub(crate) fn starting_now(scope: Arc<Node>, work: F) -> Self {
        let stage = Stage::Running(Running::starting_now(Waiter::new(scope)));
        Self { work: Some(work), stage, is_root: true }
    }

    /// Records that the work has been polled in this scope before the race was made.
    #[must_use]
    pub fn mark_as_polled(mut self) -> Self {
        if let Stage::Running(running) = &mut self.stage {
            running.has_been_polled = true;
        }
        self
    }

    pub(crate) fn set_label(&mut self, label: &'static str) {
        if let Stage::Unstarted(Some(limit)) = &mut self.stage {
            limit.label = Some(label);
        }
    }

    /// Makes the race's scope, unless it has one.
    #[inline]
    pub(crate) fn start(self: Pin<&mut Self>, parent: impl FnOnce() -> Option<Arc<Node>>) {
        let this = self.project();
        if let Stage::Unstarted(limit) = *this.stage {
            let scope = ScopeOptions::limited(limit).start(parent());
            let waiter = if *this.is_root { Waiter::new(scope) } else { Waiter::implicit(scope) };
            *this.stage = Stage::Running(Running::starting_now(waiter));
        }
    }

    /// The scope that the work runs in.
    #[inline]
    pub(crate) fn scope(&self) -> &Arc<Node> {
        match &self.stage {
            Stage::Running(running) => running.waiter.scope(),
            _ => unreachable!("the race is running"),
        }
    }

    /// Whether the race has been polled.
    #[inline]
    pub fn has_been_polled(&self) -> bool {
        matches!(&self.stage, Stage::Running(running) if running.has_been_polled)
    }

    /// Whether the last poll left cancelled work pending in a shield or its grace, rather than yielding.
    pub fn is_protected(&self, grace: Duration) -> bool {
        get_protection_end(self.scope(), grace).is_some_and(|end| !end.has_passed())
    }

    /// Whether the work must be polled after a disconnect, because it is protected or waits for the error.
    pub fn outlives_disconnect(&self, grace: Duration) -> bool {
        self.has_been_polled() && (self.scope().has_explicit_wait() || self.is_protected(grace))
    }

    /// Has the task woken at `instant`. Returns false if that has passed.
    pub fn wake_at(self: Pin<&mut Self>, cx: &mut Context<'_>, instant: Deadline) -> bool {
        match self.project().stage {
            Stage::Running(running) => running.cleanup.get_or_insert_default().wake_at(cx, instant),
            _ => unreachable!("the race is running"),
        }
    }

    /// The cancellation, if it was the race's own limit that caused it and not anything outside.
    #[inline]
    pub(crate) fn own_expiry(&self) -> Option<&Cancellation> {
        let scope = self.scope();
        let expiry = scope.cancellation().filter(|cancellation| cancellation.is_expiry())?;
        let is_inherited = |parent: &Arc<Node>| scope.limits().shares(parent.limits(), expiry.at);
        let is_own = scope.deadline() == Some(expiry.at)
            && !scope.cancelling_parent().is_some_and(is_inherited);
        is_own.then_some(expiry)
    }

    /// Stops waiting on the scope, once a poll has returned `Ready`.
    #[inline]
    pub fn leave_scope(self: Pin<&mut Self>) {
        *self.project().stage = Stage::Finished;
    }

    /// Ends the scope and releases it. `outcome` is reported if the race's own limit fired.
    #[inline]
    pub(crate) fn finish(self: Pin<&mut Self>, outcome: Outcome) {
        if let (Some(expiry), Stage::Running(running)) = (self.own_expiry(), &self.stage) {
            expiry.report_expiry(Some(Duration::from_micros(running.budget_us)), outcome, false);
        }
        // A scope that nobody else holds has no children, and never will.
        if Arc::strong_count(self.scope()) > 1 {
            self.scope().end();
        }
        self.leave_scope();
    }
}

impl<F: Future> Race<F> {
    /// Polls the work. Returns `None` if the scope was cancelled and the work has been dropped.
    ///
    /// Cancelled work is kept for `grace` after the cancellation, and outer races wait for that too.
    ///
    /// # Panics
    ///
    /// If it has already returned the work's output.
    #[inline(always)]
    pub fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        grace: Duration,
    ) -> Poll<Option<F::Output>> {
        self.poll_with(cx, grace, DropPolicy::AtOnce)
    }

    /// Like [`Self::poll`], but this race never drops cancelled work. An outer race may.
    pub fn poll_without_dropping(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        grace: Duration,
    ) -> Poll<F::Output> {
        let polled = self.poll_with(cx, grace, DropPolicy::Never);
        polled.map(|output| output.expect("the work is never dropped"))
    }

    /// Gives cancelled work its last polls from a destructor, where the race cannot yield.
    ///
    /// It is pending only if the work is in a shield or its grace. No waker is registered, so move
    /// the race to a task in that case.
    pub fn poll_in_destructor(self: Pin<&mut Self>, grace: Duration) -> Poll<Option<F::Output>> {
        // Another thread may be passing the cancellation down at this moment. That takes microseconds.
        for _ in (0..1000).take_while(|_| !self.scope().has_notified_all()) {
            thread::yield_now();
        }
        current::without_yielding(|| self.poll(&mut Context::from_waker(Waker::noop()), grace))
    }

    /// Polls the race to the result that `timeout` gives, and then ends its scope.
    #[inline]
    pub(crate) fn poll_result(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        grace: Duration,
    ) -> Poll<Result<F::Output, Cancelled>> {
        let (outcome, result) = match ready!(self.as_mut().poll(cx, grace)) {
            Some(output) if !self.scope().was_observed() => (Outcome::LateOk, Ok(output)),
            // A timeout does not ask to hear of a disconnect, and the race around it is about to drop it.
            None if !self.is_root
                && grace.is_zero()
                && self.scope().is_disconnected()
                && current::is_being_dropped() =>
            {
                return current::park(cx);
            }
            // Work that was given the cancellation may have stopped early, so its value is not kept.
            output => {
                let outcome = output.map_or(Outcome::Dropped, |_| Outcome::LateError);
                (outcome, Err(self.scope().observe().expect("the scope is cancelled")))
            }
        };
        self.finish(outcome);
        Poll::Ready(result)
    }

    #[inline(always)]
    pub(crate) fn poll_with(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        grace: Duration,
        policy: DropPolicy,
    ) -> Poll<Option<F::Output>> {
        self.as_mut().start(Node::current);
        let mut this = self.project();
        let Stage::Running(running) = this.stage else { panic!("polled after it finished") };
        if this.work.is_none() {
            assert!(running.waiter.scope().is_cancelled(), "polled after it finished");
            return Poll::Ready(None);
        }
        // The output is stored, and not returned, so that the steps below neither copy it nor depend on its type.
        let mut output = None;
        let mut step = |cx: Option<&mut Context<'_>>| {
            if let Some(cx) = cx {
                output =
                    Some(ready!(this.work.as_mut().as_pin_mut().expect("it is running").poll(cx)));
            }
            this.work.set(None);
            Poll::Ready(())
        };
        let rules = Rules { grace, policy };
        let is_root = *this.is_root && policy == DropPolicy::AtOnce;
        ready!(running.poll(cx, is_root, &rules, &mut step));
        Poll::Ready(output)
    }
}

/// Polls the work or, given no context, drops it.
type Step<'a> = dyn FnMut(Option<&mut Context<'_>>) -> Poll<()> + 'a;

impl Running {
    #[inline]
    fn new(waiter: Waiter, budget_us: u64) -> Self {
        Self { waiter, budget_us, has_been_polled: false, explicit_wait: None, cleanup: None }
    }

    #[inline]
    fn starting_now(waiter: Waiter) -> Self {
        let Some(deadline) = waiter.scope().deadline() else { return Self::new(waiter, 0) };
        let now = Instant::now();
        waiter.scope().check_deadline_at(now);
        Self::new(waiter, deadline.instant().saturating_duration_since(now).as_micros() as u64)
    }

    /// It is ready once the work has finished or been dropped.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        is_root: bool,
        rules: &Rules,
        step: &mut Step<'_>,
    ) -> Poll<()> {
        let has_grace = !rules.grace.is_zero();
        let is_dropped = is_root || current::get_role() == Role::Dropped;
        let role = if is_dropped && !has_grace { Role::Dropped } else { Role::Kept };
        let mut polled = self.poll_until_cancelled(cx, role, step);
        if let Poll::Ready(None) = polled {
            polled = self.poll_after_cancellation(cx, role, rules, step);
        }
        match polled {
            Poll::Ready(None) => self.drop_work(step),
            Poll::Ready(Some(())) => {}
            Poll::Pending => {
                let is_explicit = self.waiter.scope().has_explicit_wait() || has_grace;
                if is_explicit || self.explicit_wait.is_some() {
                    ExplicitWait::update(&mut self.explicit_wait, is_explicit);
                }
                simulation::note_wait(self.waiter.scope());
            }
        }
        polled.map(drop)
    }

    /// Step 1. Returns `None` if the scope is cancelled and the work is unfinished.
    #[inline]
    fn poll_until_cancelled(
        &mut self,
        cx: &mut Context<'_>,
        role: Role,
        step: &mut Step<'_>,
    ) -> Poll<Option<()>> {
        if self.waiter.is_cancelled() {
            // A loop that starts one cancelled race after another must yield, so that it can be dropped.
            if !self.has_been_polled {
                ready!(coop::poll_proceed(cx)).made_progress();
            }
            return Poll::Ready(None);
        }
        self.has_been_polled = true;
        let polled = self.waiter.poll_as(role, cx, |cx| step(Some(cx)));
        let held_until = self.waiter.scope().held_until();
        if held_until.is_some() || self.cleanup.is_some() {
            self.cleanup.get_or_insert_default().hold_outer_race(held_until);
        }
        polled
    }

    /// Steps 2 and 3. Returns `None` when it is time to drop the work.
    #[cold]
    fn poll_after_cancellation(
        &mut self,
        cx: &mut Context<'_>,
        role: Role,
        rules: &Rules,
        step: &mut Step<'_>,
    ) -> Poll<Option<()>> {
        let scope = self.waiter.scope();
        // Work that has not been polled may begin with a shield, or may never wait.
        let has_asked = !self.has_been_polled
            || scope.has_explicit_wait()
            || scope.held_until().is_some()
            || self.cleanup.as_deref().is_some_and(Cleanup::has_started);
        if scope.is_disconnected()
            && role == Role::Dropped
            && rules.policy == DropPolicy::AtOnce
            && !has_asked
        {
            return Poll::Ready(None);
        }
        self.has_been_polled = true;
        self.cleanup.get_or_insert_default().poll(&mut self.waiter, role, rules, cx, step)
    }

    /// Step 4.
    #[cold]
    fn drop_work(&mut self, step: &mut Step<'_>) {
        // This comes first, because another thread may see the effects of the drop at once.
        if !self.waiter.scope().is_disconnected() {
            self.waiter.scope().observe();
        }
        _ = self.waiter.enter(Role::Kept, || step(None));
        (self.explicit_wait, self.cleanup) = (None, None);
    }
}
