//! Makes a request's scope, and decides whether its handler may start.

use std::time::Duration;

use http::Request;
use tower_deadline_core::{
    Cause, Deadline, Phase,
    raw::{Cancellation, Limit, Limits, Node, RequestState},
};

use super::{
    call::Call,
    caller::{Caller, compute_limits},
    policy::PolicyRef,
};
use crate::{
    config::Mode,
    telemetry::event,
    wire::{Code, MalformedTimeout, Refusal, hash_path},
};

/// Makes the call for a request that no layer has seen. Returns its refusal too, if there is one.
#[inline(always)]
pub(super) fn admit_request<B>(
    request: &Request<B>,
    is_trusted: bool,
    policy: PolicyRef,
) -> (Call, Option<Box<Refusal>>) {
    let mode = policy.draw_mode();
    let (caller, malformed) = Caller::read(request, is_trusted, &policy, mode);
    let mut state = RequestState::default();
    state.budget = caller.budget.shortest();
    (state.reserve, state.is_enforced) = (policy.reserve, mode == Mode::Enforce);
    let mut limits = compute_limits(&policy, caller.arrived, caller.budget, state.budget.is_none());
    let own_head_limit = limits.head().map(|limit| limit.deadline);

    let (mut parent, settings) = (Node::current(), policy.scope_settings.clone());
    match mode {
        Mode::Enforce => {}
        // The handler is dropped only with this outer scope, which has no deadline.
        Mode::Signal => {
            parent = Some(Node::for_request(parent, Limits::default(), settings.clone(), None));
        }
        Mode::Observe => state.observed_limits = Some(Box::new(std::mem::take(&mut limits))),
    }
    let outer_scope = if mode == Mode::Signal { parent.clone() } else { None };
    let scope = Node::for_request(parent, limits, settings, Some(state));
    let call = Call::new(request, (scope, outer_scope), caller, policy, mode, own_head_limit);

    let refusal = check_budget(&call, malformed).or_else(|| check_server(&call));
    if refusal.is_some() {
        call.request().set_unstarted_path_hash(Some(hash_path(request.uri().path())));
    }
    (call, refusal)
}

/// Refuses a request whose budget is malformed, spent or below `min_budget`, if that is enforced.
#[inline(always)]
fn check_budget(call: &Call, malformed: Option<MalformedTimeout>) -> Option<Box<Refusal>> {
    if let Some(malformed) = malformed {
        event::malformed(&malformed);
        return (call.mode() == Mode::Enforce).then(|| Box::new(malformed.into()));
    }
    let (limit, arrived) = (call.limits().current()?, call.caller().arrived);
    let remaining = find_insufficient_budget(limit, arrived, call.policy().min_budget)?;
    refuse_for_budget(call, limit, remaining)
}

/// Returns what `limit` leaves at `now`, if that is nothing or is below `min_budget`.
#[inline]
pub(super) fn find_insufficient_budget(
    limit: &Limit,
    now: Deadline,
    min_budget: Duration,
) -> Option<Duration> {
    let is_sufficient =
        limit.deadline > now && (min_budget.is_zero() || limit.deadline >= now + min_budget);
    (!is_sufficient).then(|| limit.deadline.instant() - now.instant())
}

#[cold]
fn refuse_for_budget(call: &Call, limit: &Limit, remaining: Duration) -> Option<Box<Refusal>> {
    let (expiry, message) = if remaining.is_zero() {
        (Cancellation::expiry(limit), limit.error().before_start().to_string())
    } else if call.mode() == Mode::Signal {
        return None;
    } else {
        let min_budget = call.policy().min_budget;
        let message = format!("remaining budget {remaining:?} is below min_budget {min_budget:?}");
        (Cancellation::now(limit.error()), message)
    };
    match call.observation() {
        Some(observation) => observation.record(expiry),
        None => call.scope().cancel_with(expiry),
    }
    call.request().resolve_phase(Phase::Arrival);
    (call.mode() == Mode::Enforce).then(|| Box::new(Refusal { code: Code::Expired, message }))
}

/// Tracks the call and starts its timer, or refuses it because of the state of the server.
#[inline(always)]
fn check_server(call: &Call) -> Option<Box<Refusal>> {
    let (scope, policy) = (call.enforced_scope(), call.policy());
    // A liveness check is neither refused for the state of the server nor cancelled by its shutdown.
    if policy.serve_during_shutdown {
        return None;
    }
    if scope.settings().handler_count() >= policy.max_handed_off && call.mode() != Mode::Observe {
        return Some(refuse_for_hand_offs(call));
    }
    if !scope.track_call() {
        scope.cancel(Cause::SHUTDOWN);
    } else if policy.endless {
        scope.mark_endless();
    }
    let error = scope.cancellation()?.error;
    call.request().resolve_phase(Phase::Arrival);
    Some(Box::new(error.before_start().into()))
}

#[cold]
fn refuse_for_hand_offs(call: &Call) -> Box<Refusal> {
    let cap = call.policy().max_handed_off;
    event::handed_off_cap_reached(cap);
    call.enforced_scope().cancel(Cause::OVERLOADED);
    let message =
        format!("cancelled handlers that are still running reached max_handed_off ({cap})");
    Box::new(Refusal { code: Code::Unavailable, message })
}
