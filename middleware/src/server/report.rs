//! Reports on a call: to its span, to the metrics and to `on_report`.

use std::cell::Cell;

use http::{HeaderMap, Request, StatusCode};
use tower_deadline_core::{Outcome, Phase};

use super::{call::Call, policy::Policy, route::Route};
use crate::{
    names::OTHER,
    report::{CancellationReport, RequestReport},
    telemetry::{self, RequestSpan, Stage, metric},
    wire::Protocol,
};

pub(super) struct Reporter {
    span: RequestSpan,
    /// It is `None` unless metrics or a callback need a report of every request.
    route: Option<Box<Route>>,
    last_stage: Cell<Option<Stage>>,
    is_streaming: bool,
}

/// How a call's work ended.
pub(super) struct Ending {
    pub(super) phase: Phase,
    pub(super) outcome: Outcome,
    pub(super) original_error: Option<String>,
}

impl Reporter {
    #[inline(always)]
    pub(super) fn new<B>(request: &Request<B>, protocol: Protocol, policy: &Policy) -> Self {
        let is_reported = policy.on_report.is_some() || metric::is_collected();
        let route = is_reported.then(|| Box::new(Route::of(request, protocol, policy)));
        Self {
            span: RequestSpan::default(),
            route,
            last_stage: Cell::new(None),
            is_streaming: false,
        }
    }

    #[inline]
    pub(super) fn span(&self) -> &RequestSpan {
        &self.span
    }

    #[inline]
    pub(super) fn capture_span(&mut self) {
        self.span = RequestSpan::capture();
    }

    #[inline]
    pub(super) fn record_head(&mut self, status: StatusCode, headers: &HeaderMap) {
        if let Some(route) = &mut self.route {
            route.learn_from(status, headers);
        }
    }

    pub(super) fn record_stream_start(&mut self) {
        self.is_streaming = true;
    }

    #[inline]
    fn has_receiver(&self) -> bool {
        self.span.exists() || self.route.is_some()
    }

    #[inline]
    pub(super) fn report_admission(&self, call: &Call) {
        if self.has_receiver() {
            self.publish(Stage::Admitted, call, None);
        }
    }

    pub(super) fn report_answer(&self, call: &Call) {
        // The outcome is not known yet, and this stage does not use it.
        let ending =
            Ending { phase: Phase::Handler, outcome: Outcome::Dropped, original_error: None };
        self.publish(Stage::Answered, call, Some(ending));
    }

    #[inline]
    pub(super) fn report_end(&self, call: &Call, ending: Ending) {
        if self.has_receiver() || call.cancellation().is_some() {
            self.publish(Stage::Ended, call, Some(ending));
        }
    }

    /// Publishes each stage up to `stage` that has not been published yet.
    fn publish(&self, stage: Stage, call: &Call, ending: Option<Ending>) {
        let report = self.build_report(call, ending);
        let last_stage = self.last_stage.replace(Some(stage));
        for due in [Stage::Admitted, Stage::Answered, Stage::Ended] {
            if last_stage < Some(due) && due <= stage {
                telemetry::publish(due, &report, call.cancellation(), &self.span);
            }
        }
        if let (Stage::Ended, Some(callback)) = (stage, &call.policy().on_report) {
            callback.0(&report);
        }
    }

    fn build_report(&self, call: &Call, ending: Option<Ending>) -> RequestReport {
        let (limits, reserve) = (call.limits(), call.policy().reserve);
        // A reply that is not streamed is measured against the default that it has just cleared.
        let limit = if self.is_streaming { limits.current() } else { limits.initial() };
        let remaining = limit.filter(|_| ending.is_some());
        let cancellation = ending.and_then(|Ending { phase, outcome, original_error }| {
            let cancellation = call.cancellation()?;
            let phase = call.request().resolve_phase(phase);
            Some(CancellationReport {
                error: cancellation.error,
                is_inferred: cancellation.is_inferred,
                phase,
                outcome: if phase == Phase::Queue { Outcome::Refused } else { outcome },
                cleanup: cancellation.at.instant().elapsed(),
                original_error,
            })
        });
        RequestReport {
            route: self.route.as_ref().map_or(OTHER, |route| route.name()),
            mode: call.mode(),
            budget: limit.map(|limit| call.caller().get_initial_budget(limit, reserve)),
            origin: limit.map(|limit| limit.origin),
            label: limit.and_then(|limit| limit.label),
            remaining: remaining.map(|limit| (limit.deadline + reserve).remaining()),
            cancellation,
        }
    }
}
