//! The rules that one run can violate by itself, whichever program it is.

use crate::{
    limits::find_earliest,
    scenario::{Enforcement, ErrorHandling, Executor, Hop, Kind, Ms, Protocol, RpcId, Scenario},
    trace::{Event, Outcome, Part, Resource, Timeline, Trace, Work},
};

/// How long a cancellation may take to leave the process.
pub const MAX_CANCELLATION_DELAY: Ms = 20;
pub const NEVER: Ms = Ms::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// An RPC that both programs answered is not the same in both.
    Differs(Part),
    /// Removing the layers that are in observe mode changed an RPC.
    DiffersInObserveMode,
    /// A response with a part missing ended as a success.
    TruncatedResponse,
    /// A request body with a part missing ended cleanly, behind a server layer.
    TruncatedRequest,
    /// An item was taken from the handler's stream and not sent, although the caller was waiting.
    LostItem,
    /// A disconnect made an outgoing call return an error to code that did not ask for one.
    ErrorPathAfterDisconnect(ErrorHandling),
    /// A handler that has no shield and no grace was polled after its client disconnected.
    PolledAfterDisconnect,
    ResetLate,
    SentAfterCancellation,
    BeganAfterCancellation(Work),
    ShieldInterrupted,
    HeldAfterCancellation(Resource),
    /// The servers' tracker never became empty.
    TrackerNotEmpty,
    /// Boxing the transport changed the trace.
    DependsOnType,
    HealthyCallFailed,
    HealthyCallLate,
    Panicked,
}

impl Fault {
    pub fn affects_healthy_call(self) -> bool {
        matches!(self, Self::HealthyCallFailed | Self::HealthyCallLate)
    }

    /// Whether hyper or the order of a queue can cause this fault without the layers.
    pub fn is_excusable(self) -> bool {
        self.affects_healthy_call()
            || matches!(
                self,
                Self::ResetLate
                    | Self::SentAfterCancellation
                    | Self::BeganAfterCancellation(_)
                    | Self::HeldAfterCancellation(_)
            )
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Violation {
    pub fault: Fault,
    pub id: RpcId,
    /// A count, or the time at which the wrong state ended. A larger value is worse.
    pub severity: u64,
}

pub fn find_violations(scenario: &Scenario, trace: &Trace, id: RpcId) -> Vec<Violation> {
    let (hop, timeline) = (&scenario.hops[id.hop], &trace[id]);
    let mut checker = Checker { scenario, trace, id, hop, timeline, violations: Vec::new() };
    let truncation_count = timeline.count_events(&Event::Ended(Outcome::Truncated));
    checker.report_count(Fault::TruncatedResponse, truncation_count);
    if let Some(cancelled_at) = checker.find_client_cancellation() {
        checker.check_client(cancelled_at);
    }
    if hop.deployment.has_server() {
        checker.report_count(Fault::ShieldInterrupted, timeline.count_unfinished_shields());
        checker.check_lost_items();
    }
    // In observe mode, the rest is checked by comparison with a server that has no layer.
    if hop.applies_deadlines() {
        checker
            .report_count(Fault::TruncatedRequest, timeline.count_events(&Event::RequestTruncated));
        checker.check_server();
        checker.check_disconnect();
    }
    checker.violations
}

/// The tracker may count only a request that has no enforced deadline and is still open.
pub fn check_tracker(scenario: &Scenario, trace: &Trace) -> Option<Violation> {
    let is_open = |id: RpcId| {
        let timeline = &trace[id];
        let is_limited = scenario.hops[id.hop].is_enforcing() && timeline.find_expiry().is_some();
        !is_limited
            && timeline.count_events(&Event::Acquired(Resource::Response))
                > timeline.count_events(&Event::Released(Resource::Response))
    };
    let id = RpcId { index: 0, hop: 0 };
    (trace.has_tracked_work && !scenario.list_rpc_ids().any(is_open)).then_some(Violation {
        fault: Fault::TrackerNotEmpty,
        id,
        severity: 1,
    })
}

struct Checker<'a> {
    scenario: &'a Scenario,
    trace: &'a Trace,
    id: RpcId,
    hop: &'a Hop,
    timeline: &'a Timeline,
    violations: Vec<Violation>,
}

impl Checker<'_> {
    fn report_fault(&mut self, fault: Fault, severity: Option<u64>) {
        self.violations.extend(severity.map(|severity| Violation { fault, id: self.id, severity }));
    }

    fn report_count(&mut self, fault: Fault, count: usize) {
        self.report_fault(fault, (count > 0).then_some(count as u64));
    }

    /// When a client that has the layer failed or dropped the RPC, or its handler was cancelled.
    fn find_client_cancellation(&self) -> Option<Ms> {
        let mut failed_at = self.timeline.find_failure_time()?;
        if self.is_half_closed() {
            let call = &self.scenario.calls[self.id.index];
            let deadline =
                call.budget.filter(|_| self.id.hop == 0).map(|(budget, _)| call.start + budget);
            failed_at = failed_at.max(find_earliest([
                self.timeline.find_part(Part::RequestFrames).map(|(time, _)| time),
                deadline,
            ])?);
        }
        let parent = &self.trace[self.id.with_hop(0)];
        let parent_cancelled_at =
            find_earliest([parent.find_expiry(), parent.find_time(&Event::Disconnected)])
                .filter(|_| self.id.hop == 1 && self.scenario.hops[0].applies_deadlines());
        find_earliest([Some(failed_at), parent_cancelled_at])
            .filter(|_| self.hop.deployment.has_client())
    }

    /// Whether the caller dropped only the response of an HTTP/2 upload, and no scope with it.
    ///
    /// That is not a cancellation: as on the baseline, the upload continues to its end or deadline.
    fn is_half_closed(&self) -> bool {
        let call = &self.scenario.calls[self.id.index];
        let has_scope = match call.outgoing.filter(|_| self.id.hop == 1) {
            Some(outgoing) => {
                outgoing.timeout.is_some() || self.scenario.hops[0].applies_deadlines()
            }
            None => matches!(call.budget, Some((_, Enforcement::Scope))),
        };
        !has_scope
            && self.scenario.protocol != Protocol::Http1
            && self.scenario.get_rpc(self.id).kind.streams_request()
            && self.timeline.find_part(Part::ResponseHead).is_some()
            && self.timeline.find_time(&Event::Ended(Outcome::Dropped)).is_some()
    }

    /// When the server's deadline passed, or the cancellation reached it or should have.
    fn find_server_cancellation(&self) -> Ms {
        let timeline = self.timeline;
        let arrival = match self.scenario.protocol {
            // hyper does not report a closed HTTP/1.1 connection while a request body is unread.
            Protocol::Http1 => None,
            Protocol::Grpc | Protocol::Http2 => {
                let due_at = self.find_client_cancellation().map(|at| at + MAX_CANCELLATION_DELAY);
                let reset_at = find_earliest([timeline.find_time(&Event::Reset), due_at]);
                reset_at.map(|time| self.scenario.network.compute_arrival(time))
            }
        };
        let expiry = timeline.find_expiry().filter(|_| self.hop.is_enforcing());
        find_earliest([arrival, expiry, timeline.find_time(&Event::Disconnected)]).unwrap_or(NEVER)
    }

    /// Whether, as far as the server knows, the caller is still waiting at `time`.
    fn is_caller_waiting(&self, time: Ms) -> bool {
        let disconnected_at = self.timeline.find_time(&Event::Disconnected);
        time < find_earliest([disconnected_at, self.timeline.find_caller_expiry()]).unwrap_or(NEVER)
    }

    fn check_client(&mut self, cancelled_at: Ms) {
        let limit = cancelled_at + MAX_CANCELLATION_DELAY;
        let late_sends = self.timeline.list_times(&Event::Sent).filter(|&at| at > cancelled_at);
        self.report_count(Fault::SentAfterCancellation, late_sends.count());
        self.report_fault(Fault::ResetLate, self.find_stream_end_after(limit));
        self.check_work(Work::RequestItem, cancelled_at, None);
        self.check_release(Resource::ClientPermit, limit);
    }

    fn check_server(&mut self) {
        let cancelled_at = self.find_server_cancellation();
        // tonic does not mark a reply as unary, so a late one is read once if it can be sent.
        let read_ahead_at = self.timeline.find_time(&Event::Responded).filter(|&time| {
            self.scenario.protocol == Protocol::Grpc && self.is_caller_waiting(time)
        });
        self.check_work(Work::Handler, cancelled_at, None);
        self.check_work(Work::ResponseItem, cancelled_at, read_ahead_at);
        // A body that has moved to a task that outlives the handler stays readable after a disconnect.
        let rpc = self.scenario.get_rpc(self.id);
        let has_moved = rpc.kind == Kind::Chat
            && match rpc.handler.executor {
                Executor::Inline => false,
                Executor::Spawn => rpc.handler.is_shielded,
                Executor::Inherit => true,
            };
        if !has_moved || self.timeline.find_expiry() == Some(cancelled_at) {
            self.check_release(Resource::RequestBody, cancelled_at);
        }

        // A handler keeps its permits during its grace, and in a shield until its response is due.
        let grace = self.hop.server.settings.grace;
        let is_shielded = rpc.handler.is_shielded;
        let extension = if is_shielded { grace.max(self.hop.find_max_reserve()) } else { grace };
        self.check_release(Resource::ServerPermit, cancelled_at.saturating_add(extension));
        if !is_shielded {
            self.check_release(Resource::SpawnedTask, cancelled_at.saturating_add(grace));
        }
    }

    /// A disconnect before the deadline drops the handler, unless it asked to be kept.
    fn check_disconnect(&mut self) {
        let timeline = self.timeline;
        let Some(index) = timeline.0.iter().position(|(_, event)| *event == Event::Disconnected)
        else {
            return;
        };
        let has_expired = timeline.find_expiry().is_some_and(|time| time <= timeline.0[index].0);
        if has_expired || self.hop.server.settings.grace > 0 {
            return;
        }
        let (earlier, later) = timeline.0.split_at(index);
        let mut is_in_shield = Timeline(earlier.to_vec()).count_unfinished_shields() > 0;
        let is_inherited = self.scenario.get_rpc(self.id).handler.executor == Executor::Inherit;
        for (_, event) in later {
            match *event {
                Event::HandledError(on_error) if !is_inherited => {
                    self.report_count(Fault::ErrorPathAfterDisconnect(on_error), 1);
                }
                // A task that was spawned just before the disconnect may enter one in its first poll.
                Event::ShieldStarted => is_in_shield = true,
                Event::PolledAfterDisconnect if !is_in_shield => {
                    self.report_count(Fault::PolledAfterDisconnect, 1);
                }
                _ => {}
            }
        }
    }

    fn check_lost_items(&mut self) {
        let ended_at = self.timeline.find_time(&Event::Released(Resource::Response));
        let is_stream = self.scenario.get_rpc(self.id).kind.streams_response();
        if is_stream && ended_at.is_some_and(|time| self.is_caller_waiting(time)) {
            let unsent_bytes = self.timeline.0.iter().fold(0, |sum, (_, event)| match event {
                Event::Produced(length) => sum + *length as i64,
                Event::Forwarded(length) => sum - *length as i64,
                _ => sum,
            });
            self.report_count(Fault::LostItem, unsent_bytes.unsigned_abs() as usize);
        }
    }

    /// Reports `work` that began after `limit` or in a cancelled scope, except at `allowed_at`.
    fn check_work(&mut self, work: Work, limit: Ms, allowed_at: Option<Ms>) {
        // In signal mode a handler keeps running in an expired scope.
        let is_scope_final = self.hop.is_enforcing() || work == Work::RequestItem;
        let late_work = self.timeline.0.iter().filter(|(time, event)| match *event {
            Event::Began { work: began, is_cancelled } if began == work => {
                (*time > limit || (is_cancelled && is_scope_final)) && Some(*time) != allowed_at
            }
            _ => false,
        });
        self.report_count(Fault::BeganAfterCancellation(work), late_work.count());
    }

    /// Reports `resource` if the RPC kept it for any duration after `limit`.
    fn check_release(&mut self, resource: Resource, limit: Ms) {
        let (acquired, released) = (Event::Acquired(resource), Event::Released(resource));
        let releases = self.timeline.list_times(&released).chain([NEVER]);
        let intervals = self.timeline.list_times(&acquired).zip(releases);
        let late_releases = intervals.filter(|&(from, to)| to > limit.max(from)).map(|(_, to)| to);
        self.report_fault(Fault::HeldAfterCancellation(resource), late_releases.max());
    }

    /// When the RPC's stream ended on the wire, if that was after `limit`.
    ///
    /// A close queues behind unsent bytes, so the delay counts from when the socket accepts them.
    fn find_stream_end_after(&self, limit: Ms) -> Option<Ms> {
        let sent_at = self.timeline.list_times(&Event::Sent).last()?;
        let limit = self.timeline.0.iter().fold(limit, |current, (time, event)| match event {
            Event::WriteBlocked => NEVER,
            Event::WriteResumed => limit.max(time + MAX_CANCELLATION_DELAY),
            _ => current,
        });
        let end = self.timeline.0.iter().find(|(time, event)| match event {
            Event::Reset | Event::Closed => *time >= sent_at,
            // The tap does not parse HTTP/1.1 responses, so the server reports when one is complete.
            Event::Released(Resource::Response) => self.scenario.protocol == Protocol::Http1,
            _ => false,
        });
        Some(end.map_or(NEVER, |(time, _)| *time)).filter(|&time| time > limit.max(sent_at))
    }
}
