//! What a request's head says about its caller, and the limits that follow from it.

use std::time::Duration;

use http::{Request, Version};
use tokio::time::Instant;
use tower_deadline_core::{
    Cancelled, Cause, Deadline, Origin,
    raw::{Cancellation, Limit, Limits, RequestState},
};

use super::policy::Policy;
use crate::{
    body::is_within_expiry_tolerance,
    config::Mode,
    wire::{Budget, MalformedTimeout, Protocol, RequestHead},
};

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) arrived: Deadline,
    /// What the caller sent, or nothing if it is not trusted.
    pub(super) budget: Budget,
    pub(super) protocol: Protocol,
    /// Whether the content type may name a codec, which an error response must repeat.
    pub(super) names_codec: bool,
    pub(super) is_trusted: bool,
    pub(super) is_http1: bool,
    /// Whether the shortest budget is a timeout of Envoy's own.
    pub(super) is_envoys_budget: bool,
    /// Whether the caller may disconnect because another attempt has won.
    is_hedged: bool,
    /// Whether the handler has a grace, and so has asked for errors after a disconnect.
    has_grace: bool,
}

impl Caller {
    /// Reads the head of `request`. A malformed timeout header counts as absent, and is returned.
    #[inline(always)]
    pub(super) fn read<B>(
        request: &Request<B>,
        is_trusted: bool,
        policy: &Policy,
        mode: Mode,
    ) -> (Self, Option<MalformedTimeout>) {
        // tonic starts its own timer just after this, so ours is the earlier.
        let arrived = Instant::now().into();
        let mut head = RequestHead::read(request.headers(), request.uri(), &policy.headers);
        if !is_trusted {
            head = head.without_metadata();
        }
        if let Some(observed) = head.observed.filter(|_| mode == Mode::Observe) {
            head.budget = head.budget.min(*observed);
        }
        let caller = Self {
            arrived,
            budget: head.budget,
            protocol: head.protocol,
            names_codec: head.names_codec,
            is_trusted,
            is_http1: request.version() < Version::HTTP_2,
            is_envoys_budget: head.is_envoys_budget,
            is_hedged: head.is_hedged,
            has_grace: !policy.grace.is_zero(),
        };
        (caller, head.malformed)
    }

    /// Whether `cancellation` means that the caller has disconnected or has run out of time.
    pub(super) fn has_left(&self, cancellation: &Cancellation) -> bool {
        let is_spent = |budget| cancellation.is_expiry() && (self.arrived + budget).has_passed();
        cancellation.is_inferred
            || cancellation.error.cause() == Cause::CALLER_GONE
            || self.budget.shortest().is_some_and(is_spent)
    }

    /// Describes a disconnect. Close to the caller's deadline, it is the caller's own timer.
    pub(super) fn classify_disconnect(
        &self,
        limits: &Limits,
        request: &RequestState,
    ) -> Cancellation {
        let is_due = |budget| is_within_expiry_tolerance(self.arrived + budget, budget);
        let until_head = self.budget.until_head.filter(|_| limits.head().is_some());
        let is_timer = self.budget.whole_call.into_iter().chain(until_head).any(is_due);
        let mut disconnect =
            Cancellation::disconnect(match limits.current().filter(|_| is_timer) {
                Some(limit) => limit.error(),
                None if self.is_hedged && !request.has_responded() => {
                    Cancelled::new(Cause::SUPERSEDED)
                }
                None => Cancelled::new(Cause::CALLER_GONE),
            });
        disconnect.is_disconnect = !self.has_grace;
        disconnect
    }

    /// What `limit` allowed on arrival, `reserve` included.
    pub(super) fn get_initial_budget(&self, limit: &Limit, reserve: Duration) -> Duration {
        match self.budget.shortest() {
            // A budget below the reserve cannot be computed from the deadline.
            Some(sent) if limit.origin == Origin::Caller && sent <= reserve => sent,
            _ => (limit.deadline.instant() - self.arrived.instant()) + reserve,
        }
    }
}

/// Combines `budget` with the cap, the reserve and, if `uses_default`, the default of `policy`.
#[inline(always)]
pub(super) fn compute_limits(
    policy: &Policy,
    arrived: Deadline,
    budget: Budget,
    uses_default: bool,
) -> Limits {
    let limit = |budget: Option<Duration>, origin| {
        let deadline = arrived + budget?.saturating_sub(policy.reserve);
        Some(Limit { deadline, origin, label: policy.label })
    };
    let fixed = Limit::earliest(
        limit(budget.whole_call, Origin::Caller),
        limit(policy.max_timeout, Origin::Max),
    );
    let head = match uses_default {
        true => limit(policy.default_timeout, Origin::Default),
        false => limit(budget.until_head, Origin::Caller),
    };
    Limits::new(fixed, head)
}
