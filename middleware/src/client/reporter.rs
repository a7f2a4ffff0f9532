//! Reports how an outgoing call ended, and warns of calls that have no deadline.

use std::time::Duration;

use http::Uri;
use tower_deadline_core::{Cancelled, Cause};

use super::policy::{OnReport, Policy};
use crate::{
    names::{BoundedNames, OTHER},
    report::OutgoingReport,
    telemetry::{event, metric},
    wire::Protocol,
};

/// Publishes its report when it is dropped, which is when the call has ended.
#[derive(Debug)]
pub(super) struct Reporter {
    report: OutgoingReport,
    callback: Option<OnReport>,
    is_discarded: bool,
}

impl Reporter {
    /// Returns `None` if nobody would receive the report.
    #[inline(always)]
    pub(super) fn new(
        policy: &Policy,
        uri: &Uri,
        protocol: Protocol,
        has_deadline: bool,
    ) -> Option<Box<Self>> {
        (policy.on_report.is_some() || metric::is_collected()).then(|| {
            let (target, route) = get_target_and_route(policy, uri, protocol);
            let report = OutgoingReport {
                target,
                route,
                label: policy.label,
                has_deadline,
                budget: None,
                // This stands if the call is dropped before it is answered.
                error: Some(Cancelled::new(Cause::REQUESTED)),
            };
            Box::new(Self { report, callback: policy.on_report.clone(), is_discarded: false })
        })
    }

    #[cfg(feature = "tonic")]
    pub(super) fn discard(mut self) {
        self.is_discarded = true;
    }

    pub(super) fn set_budget(&mut self, budget: Option<Duration>) {
        self.report.budget = budget;
    }

    pub(super) fn set_error(&mut self, error: Option<Cancelled>) {
        self.report.error = error;
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        if self.is_discarded {
            return;
        }
        metric::record_outgoing(&self.report);
        if let Some(callback) = &self.callback {
            callback.0(&self.report);
        }
    }
}

/// A gRPC method is named by its path. A plain path may hold an id, so only a pattern names it.
fn get_target_and_route(
    policy: &Policy,
    uri: &Uri,
    protocol: Protocol,
) -> (&'static str, &'static str) {
    static TARGETS: BoundedNames = BoundedNames::new();
    static METHODS: BoundedNames = BoundedNames::new();

    let method = (protocol != Protocol::Http).then(|| uri.path());
    let service = method.and_then(|path| path.split('/').nth(1));
    let target = policy.target.or_else(|| Some(TARGETS.get_or_add(uri.host().or(service)?)));
    let route =
        method.map(|path| METHODS.get_or_add(path)).filter(|&name| name != OTHER).or(policy.route);
    (target.unwrap_or(OTHER), route.unwrap_or(OTHER))
}

/// Warns, the first time for its target and route, that a call has no deadline.
#[cold]
pub(super) fn warn_of_missing_deadline(policy: &Policy, uri: &Uri, protocol: Protocol) {
    static WARNED: BoundedNames = BoundedNames::new();

    let (target, route) = get_target_and_route(policy, uri, protocol);
    if WARNED.add(&format!("{target} {route}")).is_some() {
        event::missing_deadline(target, route);
    }
}
