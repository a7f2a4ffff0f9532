//! The state that every part of one run shares.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{self, Poll},
};

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tower_deadline::{CancelScope, Cause, Tracker};
use tower_deadline_interop::ms;

use crate::{
    scenario::{Ms, RpcId, Scenario},
    trace::{Event, Resource, Timeline, Trace, Work},
};

/// Which version of the program runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Baseline,
    Layered,
    /// `Layered`, with the transport boxed so that the client layer cannot detect its type.
    LayeredOverBox,
    /// `Layered`, except that a server in observe mode has no `DeadlineLayer`.
    WithoutObservers,
}

pub struct Context {
    pub scenario: Scenario,
    pub program: Program,
    pub tracker: Tracker,
    origin: Instant,
    shuffle_rng: Option<Mutex<Rng>>,
    timelines: Mutex<Vec<[Timeline; 2]>>,
    disconnect_tokens: Vec<[CancellationToken; 2]>,
}

impl Context {
    pub fn new(scenario: &Scenario, program: Program) -> Arc<Self> {
        Arc::new(Self {
            scenario: scenario.clone(),
            program,
            tracker: Tracker::new(),
            origin: Instant::now(),
            shuffle_rng: scenario.shuffle_seed.map(|seed| Mutex::new(Rng::with_seed(seed))),
            timelines: Mutex::new(vec![Default::default(); scenario.calls.len()]),
            disconnect_tokens: scenario.calls.iter().map(|_| Default::default()).collect(),
        })
    }

    pub fn is_client_layered(&self, hop: usize) -> bool {
        self.program != Program::Baseline && self.scenario.hops[hop].deployment.has_client()
    }

    /// Whether the handlers call the library's `shield`.
    pub fn has_library_on_server(&self, hop: usize) -> bool {
        self.program != Program::Baseline && self.scenario.hops[hop].deployment.has_server()
    }

    pub fn is_server_layered(&self, hop: usize) -> bool {
        let hop = &self.scenario.hops[hop];
        match self.program {
            Program::Baseline => false,
            Program::Layered | Program::LayeredOverBox => hop.deployment.has_server(),
            Program::WithoutObservers => hop.applies_deadlines(),
        }
    }

    pub fn now(&self) -> Ms {
        self.origin.elapsed().as_millis() as Ms
    }

    /// Does not yield if `time` has passed, so that a zero duration models work that is always ready.
    pub async fn sleep_until(&self, time: Ms) {
        if time > self.now() {
            sleep_until(self.origin + ms(time)).await;
            poll_fn(|cx| self.poll_shuffle(cx)).await;
        }
    }

    pub async fn sleep(&self, duration: Ms) {
        self.sleep_until(self.now() + duration).await;
    }

    pub fn create_timer(&self) -> Timer {
        Timer { origin: self.origin, sleep: Box::pin(sleep_until(self.origin)) }
    }

    /// In a shuffled run, moves the task to the back of the run queue a random number of times.
    pub fn poll_shuffle(&self, cx: &task::Context<'_>) -> Poll<()> {
        if self.shuffle_rng.as_ref().is_some_and(|rng| rng.lock().unwrap().u8(..3) > 0) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    pub fn record_event(&self, id: RpcId, event: Event) {
        self.timelines.lock().unwrap()[id.index][id.hop].0.push((self.now(), event));
    }

    pub fn read_timeline<T>(&self, id: RpcId, read: impl FnOnce(&Timeline) -> T) -> T {
        read(&self.timelines.lock().unwrap()[id.index][id.hop])
    }

    pub fn has_expired(&self, id: RpcId) -> bool {
        self.read_timeline(id, Timeline::find_expiry).is_some_and(|expiry| expiry <= self.now())
    }

    pub fn is_in_shield(&self, id: RpcId) -> bool {
        self.read_timeline(id, Timeline::count_unfinished_shields) > 0
    }

    /// The token is cancelled when [`Event::Disconnected`] is recorded.
    pub fn get_disconnect_token(&self, id: RpcId) -> &CancellationToken {
        &self.disconnect_tokens[id.index][id.hop]
    }

    pub fn record_work(&self, id: RpcId, work: Work) {
        self.reenter_library();
        let is_cancelled = match (self.program, work) {
            (Program::Baseline, Work::RequestItem) => {
                id.hop == 1 && self.is_disconnect_applied(id.with_hop(0))
            }
            (Program::Baseline, _) => self.is_disconnect_applied(id),
            _ => CancelScope::new().peek().is_some(),
        };
        self.record_event(id, Event::Began { work, is_cancelled });
    }

    pub fn record_poll(&self, id: RpcId) {
        if self.get_disconnect_token(id).is_cancelled() {
            self.record_event(id, Event::PolledAfterDisconnect);
        }
    }

    pub fn acquire_resource(self: &Arc<Self>, id: RpcId, resource: Resource) -> ResourceGuard {
        self.record_event(id, Event::Acquired(resource));
        ResourceGuard { context: self.clone(), id, resource }
    }

    pub fn copy_trace(&self) -> Trace {
        let timelines = self.timelines.lock().unwrap().clone();
        Trace { timelines, has_tracked_work: !self.tracker.remaining().is_empty() }
    }

    fn is_disconnect_applied(&self, id: RpcId) -> bool {
        self.scenario.hops[id.hop].applies_deadlines()
            && self.get_disconnect_token(id).is_cancelled()
    }

    /// Deadlocks if user code is polled or dropped under the lock of its scope or its tracker.
    fn reenter_library(&self) {
        if self.program != Program::Baseline {
            CancelScope::new().cancel(Cause::REQUESTED);
            let _ = self.tracker.remaining();
        }
    }
}

/// Records [`Event::Released`] when it is dropped.
pub struct ResourceGuard {
    context: Arc<Context>,
    id: RpcId,
    resource: Resource,
}

impl Drop for ResourceGuard {
    fn drop(&mut self) {
        self.context.reenter_library();
        self.context.record_event(self.id, Event::Released(self.resource));
    }
}

/// A timer whose deadline may change between polls.
pub struct Timer {
    origin: Instant,
    sleep: Pin<Box<Sleep>>,
}

impl Timer {
    pub fn poll_until(&mut self, cx: &mut task::Context<'_>, deadline: Option<Ms>) -> Poll<()> {
        let Some(deadline) = deadline.map(|time| self.origin + ms(time)) else {
            return Poll::Pending;
        };
        if deadline <= Instant::now() {
            return Poll::Ready(());
        }
        if self.sleep.deadline() != deadline {
            self.sleep.as_mut().reset(deadline);
        }
        self.sleep.poll_unpin(cx)
    }
}
