//! The state behind a `Tracker`: its count of tasks, and its view of the calls in the timer queues.
//!
//! Work is counted by the thread that starts it, so that workers share no lock.

use std::{
    error::Error,
    fmt,
    num::NonZero,
    pin::Pin,
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicIsize, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::{Context, Poll},
    thread,
};

use pin_project_lite::pin_project;
use tokio::{sync::Notify, time::timeout_at};

use crate::{
    deadline::Deadline,
    sync::{lock_std as lock, thread_number},
    timer::{self, Registration},
    tree::Node,
};

pub(crate) struct Registry {
    shards: Box<[Arc<Shard>]>,
    shared: Arc<Shared>,
    is_closed: AtomicBool,
    is_closed_to_endless: AtomicBool,
}

#[derive(Default)]
struct Shared {
    /// The sum of the shards' `handlers`, which every new request reads.
    handler_count: AtomicIsize,
    /// How many drains are waiting. Without one, work that ends notifies nobody.
    drain_count: AtomicUsize,
    /// How many calls and tasks have ended while a drain was waiting.
    removal_count: AtomicUsize,
    removed: Notify,
}

// Aligned so that two shards never share a cache line.
#[repr(align(128))]
struct Shard {
    counts: Mutex<Remaining>,
    shared: Arc<Shared>,
}

impl Default for Registry {
    fn default() -> Self {
        let shared = Arc::<Shared>::default();
        let core_count = thread::available_parallelism().map_or(1, NonZero::get);
        let new_shard = |_| Arc::new(Shard { counts: Mutex::default(), shared: shared.clone() });
        let shards = (0..(4 * core_count).next_power_of_two()).map(new_shard).collect();
        Self { shards, shared, is_closed: false.into(), is_closed_to_endless: false.into() }
    }
}

impl Registry {
    /// Identifies this registry's entries in the timer queues.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub(crate) fn is_closed_to_endless(&self) -> bool {
        self.is_closed_to_endless.load(SeqCst)
    }

    #[inline]
    pub(crate) fn remove_call(&self, call: Registration) {
        drop(call);
        self.notify_removal();
    }

    #[inline]
    pub(crate) fn notify_removal(&self) {
        self.shared.notify_removal();
    }

    pub(crate) fn track(&self, kind: TaskKind) -> TrackedTask {
        let shard = self.shards[thread_number() as usize & (self.shards.len() - 1)].clone();
        shard.count(kind, 1);
        TrackedTask { shard, kind }
    }

    /// Refuses all later calls, and returns the listed scopes.
    pub(crate) fn close(&self) -> impl Iterator<Item = Arc<Node>> {
        self.is_closed.store(true, SeqCst);
        self.list_scopes()
    }

    /// Like [`close`](Self::close), for the calls that are marked as endless.
    pub(crate) fn close_to_endless(&self) -> impl Iterator<Item = Arc<Node>> {
        self.is_closed_to_endless.store(true, SeqCst);
        self.list_scopes().filter(|scope| scope.is_endless())
    }

    fn list_scopes(&self) -> impl Iterator<Item = Arc<Node>> {
        let mut scopes = Vec::new();
        timer::for_each_call(self.id(), |scope, _| scopes.push(scope.clone()));
        scopes.into_iter().filter_map(|scope| scope.upgrade())
    }

    pub(crate) fn reopen(&self) {
        self.is_closed.store(false, SeqCst);
        self.is_closed_to_endless.store(false, SeqCst);
        // Upgraded connections no longer count, so any drain must count again.
        self.shared.removal_count.fetch_add(usize::MAX / 4, SeqCst);
        self.shared.removed.notify_waiters();
    }

    pub(crate) async fn drain(&self, limit: Deadline) -> Result<(), Remaining> {
        let Shared { removal_count, removed, .. } = &*self.shared;
        let _draining = Draining::new(&self.shared);
        let mut is_past_limit = false;
        loop {
            let start_count = removal_count.load(SeqCst);
            let remaining = self.remaining();
            if remaining.is_empty() {
                return Ok(());
            }
            if is_past_limit {
                return Err(remaining);
            }
            // Counting visits every call, so it is repeated only when all that it found may have ended.
            let total = remaining.calls + remaining.upgraded + remaining.handlers + remaining.tasks;
            while !is_past_limit {
                let next_removal = removed.notified();
                if removal_count.load(SeqCst).wrapping_sub(start_count) >= total {
                    break;
                }
                is_past_limit = timeout_at(limit.instant(), next_removal).await.is_err();
            }
        }
    }

    pub(crate) fn remaining(&self) -> Remaining {
        // Calls come first, because a call counts the task that it hands work to before it ends.
        let (mut remaining, is_closed) = (Remaining::default(), self.is_closed());
        timer::for_each_call(self.id(), |_, is_upgrade| match is_upgrade {
            true => remaining.upgraded += usize::from(is_closed),
            false => remaining.calls += 1,
        });
        // All are locked at once, or work that moves to a shard already counted would be missed.
        let shards: Vec<_> = self.shards.iter().map(|shard| lock(&shard.counts)).collect();
        for counts in &shards {
            remaining.handlers += counts.handlers;
            remaining.tasks += counts.tasks;
        }
        remaining
    }

    #[inline]
    pub(crate) fn handler_count(&self) -> usize {
        self.shared.handler_count.load(Relaxed).cast_unsigned()
    }
}

impl Shared {
    #[inline]
    fn notify_removal(&self) {
        if self.drain_count.load(SeqCst) > 0 {
            self.removal_count.fetch_add(1, SeqCst);
            self.removed.notify_waiters();
        }
    }
}

impl Shard {
    fn count(&self, kind: TaskKind, change: isize) {
        // Spawned tasks are common, and this counter is shared by all threads.
        if kind != TaskKind::Spawned {
            IN_BACKGROUND[kind as usize].fetch_add(change, Relaxed);
        }
        let mut counts = lock(&self.counts);
        if kind == TaskKind::Handler {
            self.shared.handler_count.fetch_add(change, Relaxed);
            counts.handlers = counts.handlers.wrapping_add_signed(change);
        } else {
            counts.tasks = counts.tasks.wrapping_add_signed(change);
        }
    }
}

/// Has work that ends notify a drain, until this is dropped.
struct Draining<'a>(&'a Shared);

impl<'a> Draining<'a> {
    fn new(shared: &'a Shared) -> Self {
        shared.drain_count.fetch_add(1, SeqCst);
        Self(shared)
    }
}

impl Drop for Draining<'_> {
    fn drop(&mut self) {
        self.0.drain_count.fetch_sub(1, SeqCst);
    }
}

/// Why a tracked task exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskKind {
    /// It finishes a shielded handler whose caller has been answered or has gone.
    Handler,
    /// It finishes a shield that was dropped.
    Shield,
    /// It was started by [`detach`](crate::detach).
    Detached,
    /// It keeps a cancelled call open for a moment, until its upload has failed.
    Upload,
    /// It was started by [`spawn`](crate::spawn).
    Spawned,
}

static IN_BACKGROUND: [AtomicIsize; 4] = [const { AtomicIsize::new(0) }; 4];

impl TaskKind {
    /// Counts this process's tasks of this kind that no caller is waiting for, in all trackers.
    #[must_use]
    pub fn in_background(self) -> usize {
        IN_BACKGROUND.get(self as usize).map_or(0, |count| count.load(Relaxed).cast_unsigned())
    }
}

/// Counts a task in a [`Tracker`](crate::Tracker) until this is dropped.
#[must_use]
pub(crate) struct TrackedTask {
    shard: Arc<Shard>,
    kind: TaskKind,
}

impl TrackedTask {
    /// Keeps the task counted until `work` has been dropped, whether or not it finished.
    pub(crate) fn until_dropped<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        Tracked { work, task: self }
    }
}

impl Drop for TrackedTask {
    fn drop(&mut self) {
        self.shard.count(self.kind, -1);
        self.shard.shared.notify_removal();
    }
}

impl fmt::Debug for TrackedTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TrackedTask").field(&self.kind).finish()
    }
}

pin_project! {
    // Fields are dropped in order, so the work's destructors run while it is still counted.
    struct Tracked<F> {
        #[pin]
        work: F,
        task: TrackedTask,
    }
}

impl<F: Future> Future for Tracked<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().work.poll(cx)
    }
}

/// The work that a [`Tracker`](crate::Tracker) knows to be running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remaining {
    /// Calls whose reply has not ended.
    pub calls: usize,
    /// Upgraded connections, such as WebSockets, that still hold their request's scope.
    ///
    /// They count only after [`Tracker::shutdown`](crate::Tracker::shutdown), because until then
    /// nothing has asked them to end.
    pub upgraded: usize,
    /// Handlers that are still in a shield or their grace, and whose caller has been answered or has gone.
    pub handlers: usize,
    /// Spawned and detached tasks, dropped or inherited shields, and uploads that are being failed.
    pub tasks: usize,
}

impl Remaining {
    /// Whether nothing is running.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Remaining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { calls, upgraded, handlers, tasks } = self;
        write!(f, "{calls} calls, ")?;
        if *upgraded > 0 {
            write!(f, "{upgraded} upgraded connections, ")?;
        }
        write!(f, "{handlers} handed-off handlers and {tasks} tasks still running")
    }
}

impl Error for Remaining {}
