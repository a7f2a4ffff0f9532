//! Expires scopes on time, with one tokio timer for each thread and runtime.
//!
//! tokio keeps all of a runtime's timers behind one lock, which is most of what a timeout costs on
//! several workers. Most deadlines never pass, so each thread keeps its own in a queue and sets one
//! `Sleep`, for the earliest. That `Sleep` is left alone when its scope ends: at worst it fires
//! early and is set again. Its waker is the queue itself, so no task is involved.
//!
//! A call's entry also names its tracker, so one registration serves both.
//!
//! Invariant: for every armed entry, either the queue's `Sleep` is set no later than its deadline
//! and its wake-up is still to come, or a call to `Queue::drive` is under way that will see the entry.
//! All state is behind one lock. A `Sleep` is only reset and polled outside it, by the call to
//! `drive` that holds it, and no scope is freed under it.

mod entries;

use std::{
    cell::RefCell,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Wake, Waker},
};

use tokio::{
    runtime::{self, Handle, RuntimeFlavor},
    task::coop,
    time::{Instant, Sleep, sleep_until},
};

use self::entries::{Entries, Key, Kind};
use crate::{deadline::Deadline, sync::lock_std as lock, tree::Node};

/// Every queue, for the trackers.
static QUEUES: Mutex<Vec<Weak<Queue>>> = Mutex::new(Vec::new());

/// Visits each call of a registry, with a flag that says whether it is an upgraded connection.
pub(crate) fn for_each_call(registry_id: usize, mut visit: impl FnMut(&Weak<Node>, bool)) {
    let queues: Vec<_> = lock(&QUEUES).iter().filter_map(Weak::upgrade).collect();
    for queue in &queues {
        for entry in lock(&queue.state).entries.iter() {
            let is_upgrade = entry.kind == Kind::Upgrade { registry_id };
            if is_upgrade || entry.kind == (Kind::Call { registry_id }) {
                visit(&entry.scope, is_upgrade);
            }
        }
    }
}

/// A scope's entry in a queue. It expires the scope at its deadline, unless this is dropped first.
pub(crate) struct Registration {
    queue: Arc<Queue>,
    key: Key,
    is_timer: bool,
    is_upgrade: bool,
}

impl Registration {
    /// Returns `None` if the scope has no deadline.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, or in one that has no time driver.
    #[inline]
    pub(crate) fn for_timer(scope: &Arc<Node>) -> Option<Self> {
        let deadline = scope.deadline()?;
        Some(Self::new(scope, Kind::Timer, Some((deadline, Handle::current()))))
    }

    /// Lists the scope for its tracker. Outside a tokio runtime it sets no timer.
    #[inline]
    pub(crate) fn for_call(scope: &Arc<Node>, registry_id: usize) -> Self {
        let timer = scope.deadline().and_then(|at| Some((at, Handle::try_current().ok()?)));
        Self::new(scope, Kind::Call { registry_id }, timer)
    }

    #[inline]
    fn new(scope: &Arc<Node>, kind: Kind, timer: Option<(Deadline, Handle)>) -> Self {
        let queue = Queue::current(timer.as_ref().map(|(_, runtime)| runtime));
        let deadline = timer.map(|(deadline, _)| deadline);
        let mut state = lock(&queue.state);
        let key = state.entries.insert(Arc::downgrade(scope), kind, deadline);
        let uncovered = deadline.filter(|&deadline| !state.is_set_by(deadline));
        drop(state);
        let registration = Self { queue, key, is_timer: deadline.is_some(), is_upgrade: false };
        if let Some(deadline) = uncovered {
            registration.queue.drive(Box::pin(sleep_until(deadline.instant())));
        }
        registration
    }

    /// Whether it has a timer, on a runtime that has not shut down.
    #[inline]
    pub(crate) fn is_timer_running(&self) -> bool {
        self.is_timer && !self.queue.has_stopped.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn is_upgrade(&self) -> bool {
        self.is_upgrade
    }

    /// Makes a call's entry that of an upgraded connection, which has no timer.
    pub(crate) fn convert_to_upgrade(&mut self) {
        (self.is_timer, self.is_upgrade) = (false, true);
        self.queue.update(|entries| {
            entries.disarm(self.key);
            if let Some(entry) = entries.get_mut(self.key)
                && let Kind::Call { registry_id } = entry.kind
            {
                entry.kind = Kind::Upgrade { registry_id };
            }
        });
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.queue.update(|entries| entries.remove(self.key));
    }
}

// Aligned so that two threads' queues never share a cache line.
#[repr(align(128))]
struct Queue {
    /// It is `None` for a queue that has only calls with no deadline.
    runtime: Option<runtime::Id>,
    can_pause: bool,
    has_stopped: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: Entries,
    /// The timer that is set, and for when.
    sleep: Option<(Deadline, Pin<Box<Sleep>>)>,
}

impl State {
    #[inline]
    fn is_set_by(&self, deadline: Deadline) -> bool {
        self.sleep.as_ref().is_some_and(|(fires_at, _)| *fires_at <= deadline)
    }
}

impl Queue {
    /// Returns this thread's queue for `runtime`. For `None`, any queue will do.
    #[inline]
    fn current(runtime: Option<&Handle>) -> Arc<Self> {
        thread_local! {
            static LAST_USED: RefCell<Option<Arc<Queue>>> = const { RefCell::new(None) };
        }
        let id = runtime.map(Handle::id);
        let reuse = |last: &RefCell<Option<Arc<Self>>>| {
            let is_usable = |queue: &&Arc<Self>| id.is_none() || queue.runtime == id;
            let usable = last.borrow().as_ref().filter(is_usable).cloned();
            usable.unwrap_or_else(|| {
                let queue = Self::new(runtime);
                last.replace(Some(queue.clone()));
                queue
            })
        };
        // The thread-local is gone if this thread is ending.
        LAST_USED.try_with(reuse).unwrap_or_else(|_| Self::new(runtime))
    }

    #[cold]
    fn new(runtime: Option<&Handle>) -> Arc<Self> {
        let queue = Arc::new(Self {
            runtime: runtime.map(Handle::id),
            can_pause: runtime.map(Handle::runtime_flavor) == Some(RuntimeFlavor::CurrentThread),
            has_stopped: AtomicBool::new(false),
            state: Mutex::default(),
        });
        let mut queues = lock(&QUEUES);
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        queue
    }

    #[inline]
    fn update(&self, change: impl FnOnce(&mut Entries)) {
        let mut state = lock(&self.state);
        change(&mut state.entries);
        // A paused clock would jump to a timer that is left set.
        if self.can_pause && !state.entries.has_armed_entry() {
            let idle = state.sleep.take();
            drop(state);
            drop(idle);
        }
    }

    /// Expires the scopes that are due, and sets `sleep` for the next, unless an earlier one is set.
    fn drive(self: &Arc<Self>, mut sleep: Pin<Box<Sleep>>) {
        let waker = Waker::from(self.clone());
        loop {
            self.expire_due();
            let Some(next) = lock(&self.state).entries.earliest() else { return };
            sleep.as_mut().reset(next.instant());
            // A runtime that shuts down fires every timer early, and polling one would then panic.
            if !sleep.is_elapsed() {
                let _ =
                    pin!(coop::unconstrained(&mut sleep)).poll(&mut Context::from_waker(&waker));
            }
            let mut state = lock(&self.state);
            // If it fires after this check, `wake` waits for the lock and then finds it stored.
            if !sleep.is_elapsed() {
                let is_needed = !state.is_set_by(next) && state.entries.has_armed_entry();
                let replaced = if is_needed { state.sleep.replace((next, sleep)) } else { None };
                drop(state);
                return drop(replaced);
            }
            drop(state);
            if !next.has_passed() {
                return self.stop();
            }
        }
    }

    fn expire_due(&self) {
        let now = Instant::now();
        let due = lock(&self.state).entries.take_due(Some(now));
        for (key, weak) in due {
            // A scope whose head limit has been cleared may have a later, fixed one.
            let live = weak.upgrade().filter(|scope| !scope.check_deadline_at(now));
            if let Some(deadline) = live.and_then(|scope| scope.deadline()) {
                lock(&self.state).entries.rearm(key, &weak, deadline);
            }
        }
    }

    /// Wakes the waiters that have moved to other runtimes, so that they set new timers there.
    #[cold]
    fn stop(&self) {
        self.has_stopped.store(true, Ordering::Release);
        let due = lock(&self.state).entries.take_due(None);
        for scope in due.iter().filter_map(|(_, scope)| scope.upgrade()) {
            scope.wake_waiters();
        }
    }
}

impl Wake for Queue {
    fn wake(self: Arc<Self>) {
        let fired = lock(&self.state).sleep.take_if(|(_, sleep)| sleep.is_elapsed());
        if let Some((_, sleep)) = fired {
            self.drive(sleep);
        }
    }
}
