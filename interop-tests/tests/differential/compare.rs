//! Runs the programs through a scenario, and finds where the layered one is worse.

use crate::{
    context::Program,
    excuses::{Excuse, remove_excused},
    limits::{Limits, find_earliest},
    rules::{Fault, MAX_CANCELLATION_DELAY, NEVER, Violation, check_tracker, find_violations},
    run::run_program,
    scenario::{Hop, Middleware, Ms, RpcId, Scenario},
    trace::{Event, Part, Resource, Timeline, Trace},
};

pub struct Comparison {
    pub baseline: Trace,
    pub layered: Trace,
    pub violations: Vec<Violation>,
    pub excused: Vec<(Excuse, Violation)>,
}

pub fn compare_programs(scenario: &Scenario) -> Comparison {
    let baseline = run_program(scenario, Program::Baseline);
    let layered = run_program(scenario, Program::Layered);
    let mut violations = Vec::new();
    for id in scenario.list_rpc_ids() {
        violations.extend(find_violations(scenario, &layered, id));
        violations.extend(check_parts(&baseline, &layered, id));
        if id.hop == 0 {
            violations.extend(check_healthy_call(scenario, &baseline, &layered, id));
        }
    }
    violations.extend(check_tracker(scenario, &layered));
    violations.extend(check_observe_mode(scenario, &layered));
    violations.extend(check_type_independence(scenario, &layered));
    let excused = remove_excused(&mut violations, scenario, &baseline);
    Comparison { baseline, layered, violations, excused }
}

/// Counts the calls that were answered before any of their limits could cancel them.
pub fn count_answered_in_time(scenario: &Scenario, trace: &Trace) -> usize {
    let is_in_time = |&index: &usize| {
        let timeline = &trace[RpcId { index, hop: 0 }];
        find_possible_cancellation(scenario, index, timeline, 0).is_none()
    };
    (0..scenario.calls.len()).filter(is_in_time).count()
}

/// The earliest time at which a limit could cancel `calls[index]`.
///
/// Returns `None` if `timeline` meets every limit by more than `margin`.
fn find_possible_cancellation(
    scenario: &Scenario,
    index: usize,
    timeline: &Timeline,
    margin: Ms,
) -> Option<Ms> {
    let call = &scenario.calls[index];
    let to_deadline = |timeout: Option<Ms>| timeout.map(|timeout| call.start + timeout);
    let whole_call = to_deadline(call.budget.map(|(budget, _)| budget));
    let mut limits = Limits { whole_call, until_head: None };
    for (hop_index, hop) in scenario.hops.iter().enumerate() {
        if hop_index == 1 {
            let Some(outgoing) = call.outgoing else { break };
            let own_deadline =
                to_deadline(find_earliest([outgoing.timeout, hop.client.max_timeout]));
            limits.whole_call = find_earliest([limits.whole_call, own_deadline]);
        }
        // An observing server passes no enforced budget on.
        let has_header =
            call.budget.is_some() && (hop_index == 0 || !scenario.hops[0].is_observing());
        let mut applied_reserve = 0;
        for settings in hop.list_active_settings() {
            limits = limits.apply_settings(settings, applied_reserve, has_header, call.start);
            applied_reserve = settings.reserve;
        }
    }
    let whole_call = find_earliest([limits.whole_call, to_deadline(Some(call.disconnect_after))]);
    let is_missed =
        |time: Option<Ms>, deadline: Ms| time.is_none_or(|time| time + margin >= deadline);
    find_earliest([
        whole_call.filter(|&deadline| is_missed(timeline.find_answer_time(), deadline)),
        limits
            .until_head
            .filter(|&deadline| is_missed(timeline.find_time(&Event::Responded), deadline)),
    ])
}

/// A call that the baseline answered in time must be answered no later.
///
/// Once another call has been cancelled, it may be later by the delay that a cancellation may have.
fn check_healthy_call(
    scenario: &Scenario,
    baseline: &Trace,
    layered: &Trace,
    id: RpcId,
) -> Option<Violation> {
    let expected_at = baseline[id].find_answer_time()?;
    let follows_cancellation =
        layered.timelines.iter().enumerate().any(|(index, [timeline, _])| {
            find_possible_cancellation(scenario, index, timeline, 0)
                .is_some_and(|at| at <= expected_at)
        });
    let tolerance = if follows_cancellation { MAX_CANCELLATION_DELAY } else { 0 };
    if find_possible_cancellation(scenario, id.index, &baseline[id], tolerance).is_some() {
        return None;
    }
    match layered[id].find_answer_time() {
        Some(time) if time <= expected_at + tolerance => None,
        Some(time) => Some(Violation { fault: Fault::HealthyCallLate, id, severity: time }),
        None => Some(Violation { fault: Fault::HealthyCallFailed, id, severity: NEVER }),
    }
}

fn check_parts(baseline: &Trace, layered: &Trace, id: RpcId) -> Vec<Violation> {
    use Part::{RequestFrames, RequestHead, ResponseFrames, ResponseHead, Trailers};

    let timelines = [&baseline[id], &layered[id]];
    if timelines.iter().any(|timeline| timeline.find_answer_time().is_none()) {
        return Vec::new();
    }
    let is_different = |&part: &Part| {
        let [expected, actual] = timelines.map(|timeline| Some(timeline.find_part(part)?.1));
        // A handler may respond before the request has ended, which then never does.
        let is_unfinished = part == RequestFrames && (expected.is_none() || actual.is_none());
        expected != actual && !is_unfinished
    };
    [RequestHead, RequestFrames, ResponseHead, ResponseFrames, Trailers]
        .into_iter()
        .filter(is_different)
        .map(|part| Violation { fault: Fault::Differs(part), id, severity: 1 })
        .collect()
}

/// Removing the layers that are in observe mode must change nothing that an application sees.
fn check_observe_mode(scenario: &Scenario, layered: &Trace) -> Option<Violation> {
    if !scenario.hops.iter().any(Hop::is_observing) {
        return None;
    }
    let expected = run_program(scenario, Program::WithoutObservers);
    let mut ids = scenario.list_rpc_ids();
    let id =
        ids.find(|&id| list_visible_events(&expected[id]) != list_visible_events(&layered[id]))?;
    Some(Violation { fault: Fault::DiffersInObserveMode, id, severity: 1 })
}

/// The events that an application or a peer can see, sorted within each millisecond.
pub fn list_visible_events(timeline: &Timeline) -> Vec<(Ms, String)> {
    let is_visible = |event: &Event| match event {
        // The server's own metadata may make the client layer return these as the error in `Ended`.
        Event::Captured(Part::ResponseHead | Part::Trailers, _) => {
            timeline.find_failure_time().is_none()
        }
        // These belong to the probes, which see the layer's own bodies and futures.
        Event::Acquired(resource) | Event::Released(resource) => {
            !matches!(resource, Resource::RequestBody | Resource::Response)
        }
        Event::Disconnected | Event::PolledAfterDisconnect => false,
        // `Began` shows when a stream is read. A body in memory may be read at any time.
        Event::Produced(_) | Event::Forwarded(_) => false,
        _ => true,
    };
    let visible = timeline.0.iter().filter(|(_, event)| is_visible(event));
    let mut events: Vec<_> = visible.map(|(time, event)| (*time, format!("{event:?}"))).collect();
    events.sort();
    events
}

/// If the client layer is directly around the transport, boxing the transport must change nothing.
fn check_type_independence(scenario: &Scenario, layered: &Trace) -> Option<Violation> {
    let is_direct = |Hop { deployment, client, .. }: &Hop| {
        deployment.has_client() && client.layers[0] == Middleware::Deadline && !client.is_balanced
    };
    if !scenario.hops.iter().any(is_direct) {
        return None;
    }
    let over_box = run_program(scenario, Program::LayeredOverBox);
    let id = scenario.list_rpc_ids().find(|&id| layered[id] != over_box[id])?;
    Some(Violation { fault: Fault::DependsOnType, id, severity: 1 })
}
