//! One outgoing call. The layer, the interceptor and the reqwest middleware all follow its rules.

use std::{
    any::Any,
    error::Error,
    mem,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderMap, Uri};
use tokio::{task::coop, time::Instant};
use tower_deadline_core::{
    Cancelled, Cause, Outcome, Phase,
    raw::{Limit, Limits, Node, Waiter},
};

use super::{
    policy::{MissingDeadline, Policy},
    reporter::{Reporter, warn_of_missing_deadline},
    stamp::{Remaining, find_observed_limits, narrow_limits},
    upload::{Upload, UploadState},
};
use crate::{
    BoxError,
    body::{errors, rebox},
    request::{PhaseGuard, record_phase},
    telemetry::event,
    wire::{self, Protocol, RequestHead},
};

/// A stamp is rounded down by less than this, so a timer that it sets may fire that much early.
const STAMP_ROUNDING: Duration = Duration::from_nanos(999_999);

#[derive(Debug)]
pub(crate) struct Call {
    /// It is `None` if there is nothing to enforce.
    waiter: Option<Waiter>,
    /// It is `None` if the request's body is not guarded.
    upload: Option<Arc<UploadState>>,
    /// The budget that was written on the request, as rounded for its header.
    stamped: Option<Duration>,
    protocol: Protocol,
    is_sent: bool,
    /// Whether the deadline is the call's own, so that its expiry has yet to be reported.
    has_own_limit: bool,
    has_whole_call_header: bool,
    /// The limits that would have applied, if any are only observed.
    observed: Option<Box<Limits>>,
    phase: Option<PhaseGuard>,
    reporter: Option<Box<Reporter>>,
}

impl Call {
    /// Computes the call's deadline, in the current scope.
    ///
    /// `cap` is a timeout that something else enforces. It only shortens what is stamped.
    ///
    /// It fails if the request's own timeout header is malformed, or a missing deadline is refused.
    #[inline(always)]
    pub(crate) fn start(
        &mut self,
        policy: &Policy,
        headers: &HeaderMap,
        uri: &Uri,
        cap: Option<Duration>,
    ) -> Result<(), BoxError> {
        let head = RequestHead::read(headers, uri, &policy.headers);
        let current = Node::current();
        (self.protocol, self.has_whole_call_header) = (head.protocol, head.has_whole_call_header);

        let observed = current.as_ref().and_then(find_observed_limits);
        let is_observed = policy.observe_only || observed.is_some();
        if let Some(malformed) = head.malformed.filter(|_| !is_observed) {
            return Err(malformed.into());
        }
        // A handler that forwards its request's headers has the head limit in its scope already.
        let in_header =
            if current.is_some() { head.budget.whole_call } else { head.budget.shortest() };
        if is_observed {
            self.observe(policy, current, observed, in_header);
        } else if in_header.is_none() && policy.max_timeout.is_none() && policy.reserve.is_zero() {
            self.waiter = current.map(Waiter::implicit);
        } else {
            self.narrow(policy, current, in_header);
        }

        let observed = self.observed.as_deref().or(self.scope().map(|scope| scope.limits()));
        let has_deadline =
            cap.is_some() || observed.is_some_and(|limits| limits.current().is_some());
        self.reporter = Reporter::new(policy, uri, self.protocol, has_deadline);
        match policy.missing_deadline {
            _ if has_deadline => {}
            MissingDeadline::Allow => {}
            MissingDeadline::Refuse if !is_observed => {
                return Err(errors::missing_deadline(self.protocol));
            }
            MissingDeadline::Warn | MissingDeadline::Refuse => {
                warn_of_missing_deadline(policy, uri, self.protocol)
            }
        }
        Ok(())
    }

    /// Gives the call a scope of its own.
    fn narrow(&mut self, policy: &Policy, current: Option<Arc<Node>>, in_header: Option<Duration>) {
        let (limits, is_own) =
            narrow_limits(policy, current.as_deref().map(Node::limits), in_header);
        (self.waiter, self.has_own_limit) =
            (Some(Waiter::implicit(Node::new(current, limits))), is_own);
    }

    /// Sets up a call of an observed request, or of a layer that only observes.
    #[cold]
    fn observe(
        &mut self,
        policy: &Policy,
        current: Option<Arc<Node>>,
        observed: Option<Limits>,
        in_header: Option<Duration>,
    ) {
        let inherited = observed.as_ref().or(current.as_deref().map(Node::limits));
        self.observed = Some(Box::new(narrow_limits(policy, inherited, in_header).0));
        if policy.observe_only {
            return;
        }
        // A header that the handler has forwarded is the observed deadline itself.
        let request = current.as_ref().and_then(Node::find_request);
        let is_forwarded = request.is_some_and(|(_, request)| request.budget == in_header);
        let is_limited = policy.max_timeout.is_some()
            || (in_header.is_some() && !is_forwarded)
            || current.as_ref().is_some_and(|scope| scope.deadline().is_some());
        match is_limited {
            true => self.narrow(policy, current, in_header),
            false => self.waiter = current.map(Waiter::implicit),
        }
    }

    /// Makes a call that has nothing to enforce until it is started.
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            waiter: None,
            upload: None,
            stamped: None,
            protocol: Protocol::Http,
            is_sent: false,
            has_own_limit: false,
            has_whole_call_header: false,
            observed: None,
            phase: None,
            reporter: None,
        }
    }

    #[inline]
    pub(super) fn scope(&self) -> Option<&Arc<Node>> {
        self.waiter.as_ref().map(Waiter::scope)
    }

    #[inline]
    pub(super) fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline]
    pub(super) fn stamped(&self) -> Option<Duration> {
        self.stamped
    }

    #[inline]
    pub(super) fn upload(&self) -> Option<&Arc<UploadState>> {
        self.upload.as_ref()
    }

    /// Whether the call has only limits that are observed, and so must behave as without the layer.
    #[inline]
    pub(super) fn is_only_observed(&self) -> bool {
        self.observed.is_some() && self.stamped.is_none()
    }

    /// Writes what remains of the deadline. Returns false if the call must not be sent.
    #[inline(always)]
    pub(crate) fn stamp(
        &mut self,
        policy: &Policy,
        headers: &mut HeaderMap,
        cap: Option<Duration>,
    ) -> bool {
        let limits =
            self.scope().map(|scope| scope.limits()).filter(|limits| limits.current().is_some());
        if limits.is_some() || (cap.is_some() && self.observed.is_none()) {
            let now = Instant::now();
            if self.scope().is_some_and(|scope| scope.check_deadline_at(now)) {
                return false;
            }
            // It is `None` if another thread has just cleared the only limit.
            if let Some(remaining) = Remaining::at(now, limits, cap) {
                let Some(stamped) = remaining.write(headers, self.protocol, policy) else {
                    return false;
                };
                if self.has_whole_call_header && remaining.covers_whole_call() {
                    wire::remove_whole_call(headers);
                }
                self.stamped = Some(stamped);
            }
        } else if self.is_cancelled() {
            return false;
        }
        if let Some(observed) = &self.observed
            && let Some(remaining) = Remaining::at(Instant::now(), Some(observed), cap)
        {
            remaining.write_observed(headers);
        }
        // The handler's own calls record their phase when they fail or are dropped.
        let concurrent = self.scope().filter(|scope| scope.is_outside_handler());
        self.phase = concurrent.and_then(|scope| PhaseGuard::new(scope, Phase::Outbound));
        self.is_sent = true;
        true
    }

    /// Reports the budget that was stamped, or that would have been.
    #[inline(always)]
    pub(crate) fn report_stamp(&mut self, uri: &Uri) {
        let observed = || Some(self.observed.as_ref()?.current()?.deadline.remaining());
        if let Some(budget) = self.stamped.or_else(observed) {
            event::propagated(uri, budget, self.stamped.is_none());
        }
        if let Some(reporter) = &mut self.reporter {
            reporter.set_budget(self.stamped);
        }
    }

    /// Makes `body` fail if the call is cancelled or abandoned, if its type allows that.
    #[inline]
    pub(super) fn guard_upload(&mut self, body: &mut impl Any) {
        if !self.is_only_observed() {
            rebox!(body, |inner| self.wrap_upload(inner));
        }
    }

    /// Like [`Self::guard_upload`]. A body in memory is left alone, so that it can be cloned for a retry.
    #[cfg(feature = "reqwest")]
    pub(crate) fn guard_reqwest_upload(&mut self, body: &mut reqwest::Body) {
        if !self.is_only_observed() && body.as_bytes().is_none() {
            *body = reqwest::Body::wrap(self.wrap_upload(mem::take(body)));
        }
    }

    #[inline]
    fn wrap_upload<B>(&mut self, body: B) -> Upload<B> {
        let state = self.upload.insert(Arc::default()).clone();
        Upload::new(body, state, self.scope().cloned(), self.protocol)
    }

    /// Whether the call is cancelled. This reads no clock.
    #[inline]
    pub(crate) fn is_cancelled(&mut self) -> bool {
        self.waiter.as_mut().is_some_and(Waiter::is_cancelled)
    }

    /// Reads the clock, and says whether the call is cancelled.
    #[inline]
    pub(crate) fn check_deadline(&mut self) -> bool {
        self.scope().is_some_and(|scope| scope.check_deadline()) && self.is_cancelled()
    }

    /// Like [`Self::check_deadline`], when a timer that the stamp has set may have fired.
    pub(super) fn check_stamped_deadline(&mut self) -> bool {
        let is_due = |scope: &Arc<Node>| scope.check_deadline_at(Instant::now() + STAMP_ROUNDING);
        self.scope().is_some_and(is_due) && self.is_cancelled()
    }

    /// Races the wait for readiness, or for the response head, against the call's scope.
    ///
    /// Returns `None` if the call is cancelled. Drop its transport then, and call [`Self::poll_error`].
    #[inline]
    pub(crate) fn poll_head<T>(
        &mut self,
        cx: &mut Context<'_>,
        step: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        // The first poll of a cancelled call could send it. A later one could fire a tonic `Channel`'s
        // own timer, whose reset looks like the clean end of an upload that could still be failed.
        let must_stop = match self.upload.as_ref().is_some_and(|upload| upload.is_awaited()) {
            true => self.check_stamped_deadline(),
            false => self.is_cancelled() && !self.waiter.as_ref().is_some_and(Waiter::is_pending),
        };
        if must_stop { Poll::Ready(None) } else { self.poll(cx, step) }
    }

    /// Like [`Self::poll_head`], for any step of the call.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        step: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Option<T>> {
        match &mut self.waiter {
            Some(waiter) => waiter.poll(cx, step),
            None => step(cx).map(Some),
        }
    }

    /// Returns the error of a call that is cancelled, or that [`Self::stamp`] has refused.
    ///
    /// It stays pending in a handler that is about to be dropped because its own client disconnected.
    #[cold]
    pub(crate) fn poll_error(&mut self, cx: &mut Context<'_>) -> Poll<Cancelled> {
        self.upload.iter().for_each(|upload| upload.abandon());
        match self.waiter.as_mut().filter(|waiter| waiter.scope().is_cancelled()) {
            Some(waiter) => {
                record_phase(waiter.scope(), Phase::Outbound);
                ready!(waiter.poll_error(cx));
            }
            // A loop that retries a spent call must yield, so that it can be dropped.
            None => ready!(coop::poll_proceed(cx)).made_progress(),
        }
        Poll::Ready(self.take_error())
    }

    /// Like [`Self::poll_error`], where there is no way to wait.
    #[cold]
    pub(crate) fn take_error(&mut self) -> Cancelled {
        let cancellation = self.scope().and_then(|scope| {
            record_phase(scope, Phase::Outbound);
            scope.observe().and(scope.cancellation().copied())
        });
        let own_limit = self.scope().and_then(|scope| scope.limits().fixed().copied());
        if let Some(expiry) = cancellation.filter(|_| mem::take(&mut self.has_own_limit))
            && own_limit.is_some_and(|own| own.deadline == expiry.at)
        {
            let outcome = if self.is_sent { Outcome::Dropped } else { Outcome::Refused };
            expiry.report_expiry(self.stamped, outcome, false);
        }
        let error =
            cancellation.map_or_else(|| self.get_expiry(), |cancellation| cancellation.error);
        if self.is_sent { error } else { error.record_refusal() }
    }

    /// The error for a deadline that has not passed here yet, but has at the other end.
    pub(super) fn get_expiry(&self) -> Cancelled {
        let limit = self.scope().and_then(|scope| scope.limits().current());
        limit.map_or(Cancelled::new(Cause::DEADLINE), Limit::error)
    }

    /// Records that the response head has come. Dropping the call is then no cancellation.
    #[inline]
    pub(super) fn record_head(&mut self) {
        if let Some(reporter) = &mut self.reporter {
            reporter.set_error(None);
        }
    }

    #[cfg(feature = "tonic")]
    pub(crate) fn discard_report(&mut self) {
        self.reporter.take().into_iter().for_each(|reporter| reporter.discard());
    }

    /// Leaves the scope, so that a finished call holds no waker and no timer.
    #[inline(always)]
    pub(super) fn end(&mut self) {
        (self.waiter, self.phase, self.reporter) = (None, None, None);
    }

    /// Ends a call that has failed with `error`.
    pub(crate) fn fail(&mut self, error: &(dyn Error + 'static)) {
        if let Some(reporter) = &mut self.reporter {
            reporter.set_error(Cancelled::find(error));
        }
        self.end();
    }

    /// Moves the rest of the call out, to its response body.
    #[inline]
    pub(super) fn take(&mut self) -> Self {
        mem::replace(self, Self::new())
    }

    #[cold]
    fn record_cancelled_drop(&mut self) {
        // hyper does not reset a stream whose request body is still open.
        self.upload.iter().for_each(|upload| upload.abandon());
        let Some(waiter) = self.waiter.as_ref().filter(|waiter| waiter.is_pending()) else {
            return;
        };
        record_phase(waiter.scope(), Phase::Outbound);
        if let (Some(reporter), Some(cancellation)) =
            (&mut self.reporter, waiter.scope().cancellation())
        {
            reporter.set_error(Some(cancellation.error));
        }
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if self.scope().is_some_and(|scope| scope.is_cancelled()) {
            self.record_cancelled_drop();
        }
    }
}
