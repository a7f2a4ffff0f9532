//! Computes a call's limits, and writes what remains of them on its request.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tokio::time::Instant;
use tower_deadline_core::{
    Deadline,
    raw::{Limit, Limits, Node},
};

use super::{header_deadline::record_header_deadline, policy::Policy};
use crate::wire::{self, Protocol};

/// Applies the reserve, the cap and the request's own header to the `inherited` limits.
///
/// Also returns whether the fixed limit is the call's own.
pub(super) fn narrow_limits(
    policy: &Policy,
    inherited: Option<&Limits>,
    in_header: Option<Duration>,
) -> (Limits, bool) {
    let in_header = in_header.map(Deadline::after).inspect(|&at| record_header_deadline(at));
    let own = in_header.into_iter().chain(policy.max_timeout.map(Deadline::after)).min();
    let own = own.map(|deadline| Limit { label: policy.label, ..Limit::local(deadline) });
    let inherited = inherited.map(|limits| limits.earlier_by(policy.reserve)).unwrap_or_default();
    let limits = inherited.narrowed_by(Limits::new(own, None));
    let is_own = own.is_some() && limits.fixed() == own.as_ref();
    (limits, is_own)
}

/// Returns the limits that `scope` would have if its request were not only observed.
#[inline]
pub(super) fn find_observed_limits(scope: &Arc<Node>) -> Option<Limits> {
    let observed = scope.find_request()?.1.observed_limits.as_deref()?;
    Some(observed.narrowed_by(scope.limits().clone()))
}

/// What remains of a call's limits.
#[derive(Clone, Copy)]
pub(super) struct Remaining {
    pub(super) budget: Duration,
    /// What covers the response body too. It differs from `budget` under a default timeout.
    whole_call: Option<Duration>,
}

impl Remaining {
    /// `cap` is a timeout that something else enforces. Returns `None` if there is no limit at all.
    #[inline]
    pub(super) fn at(now: Instant, limits: Option<&Limits>, cap: Option<Duration>) -> Option<Self> {
        let subtract = |limit: &Limit| limit.deadline.instant().saturating_duration_since(now);
        let whole_call = wire::shorter(limits.and_then(Limits::fixed).map(subtract), cap);
        let budget = wire::shorter(limits.and_then(Limits::head).map(subtract), whole_call)?;
        Some(Self { budget, whole_call })
    }

    /// Returns the shortest value that was written, or `None` if the budget is too small for a header.
    #[inline]
    pub(super) fn write(
        self,
        headers: &mut HeaderMap,
        protocol: Protocol,
        policy: &Policy,
    ) -> Option<Duration> {
        // Envoy ignores its own header from most callers, and passes `grpc-timeout` on.
        let replaces_standard = policy.headers.iter().any(|header| !header.is_envoys());
        let standard = match protocol.is_connect() {
            true => Some(&wire::CONNECT_TIMEOUT),
            false => (protocol.is_grpc() || !replaces_standard).then_some(&wire::GRPC_TIMEOUT),
        };
        let mut shortest =
            standard.map_or(Some(self.budget), |header| header.stamp(headers, self.budget))?;
        for header in &policy.headers {
            // Envoy's timeout covers the whole response.
            match if header.is_envoys() { self.whole_call } else { Some(self.budget) } {
                Some(budget) => shortest = shortest.min(header.stamp(headers, budget)?),
                None => drop(headers.remove(header.name())),
            }
        }
        if !self.covers_whole_call() {
            wire::set_whole_call(headers, self.whole_call);
        }
        Some(shortest)
    }

    #[inline]
    pub(super) fn covers_whole_call(self) -> bool {
        self.whole_call == Some(self.budget)
    }

    /// Writes the budget in a header that nothing enforces.
    pub(super) fn write_observed(self, headers: &mut HeaderMap) {
        wire::set_observed(headers, self.budget, self.whole_call);
    }
}
