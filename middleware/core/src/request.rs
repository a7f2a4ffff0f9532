//! The state of one request. It is a field of the request's scope, where both layers and the policies find it.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU8, AtomicU32,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use crate::{limit::Limits, phase::Phase, tree::Node};

/// The bit of `concurrent_work` that is set once the request is cancelled.
const CANCELLED: u32 = 1 << 31;

/// What a server layer shares with the code that runs inside a request.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct RequestState {
    /// The limits that would have applied, if the request is only observed. Its scope has none.
    pub observed_limits: Option<Box<Limits>>,
    /// What the server layer has already subtracted from the limits.
    pub reserve: Duration,
    /// The shortest budget that the caller sent.
    pub budget: Option<Duration>,
    /// Whether the handler is dropped at the deadline.
    pub is_enforced: bool,
    /// A hash of the request's path while its handler has not started, and zero otherwise.
    unstarted_path_hash: AtomicU32,
    is_unstarted: AtomicBool,
    has_responded: AtomicBool,
    has_issued_token: AtomicBool,
    is_upload_aborted: AtomicBool,
    /// The phase at the cancellation, as its index in [`Phase::ALL`] plus one.
    phase: AtomicU8,
    queue_wait_count: AtomicU32,
    outbound_call_count: AtomicU32,
    /// The tasks and handles in the request's scope. The count stops falling at the cancellation.
    concurrent_work: AtomicU32,
}

impl RequestState {
    /// Returns the hash of the request's path, unless its handler has started.
    #[must_use]
    #[inline]
    pub fn get_unstarted_path_hash(&self) -> Option<u32> {
        self.is_unstarted.load(Relaxed).then(|| self.unstarted_path_hash.load(Relaxed))
    }

    /// Records that the handler has not started or, with `None`, that it has.
    pub fn set_unstarted_path_hash(&self, path_hash: Option<u32>) {
        self.unstarted_path_hash.store(path_hash.unwrap_or_default(), Relaxed);
        self.is_unstarted.store(path_hash.is_some(), Relaxed);
    }

    /// Whether the handler has returned a response head.
    #[must_use]
    pub fn has_responded(&self) -> bool {
        self.has_responded.load(Relaxed)
    }

    /// Records that the handler has returned a response head.
    #[inline]
    pub fn set_responded(&self) {
        self.has_responded.store(true, Relaxed);
    }

    /// Whether a read of the request's body has shown that the caller has gone.
    #[must_use]
    #[inline]
    pub fn is_upload_aborted(&self) -> bool {
        self.is_upload_aborted.load(Relaxed)
    }

    /// Records that a read of the request's body has shown that the caller has gone.
    pub fn set_upload_aborted(&self) {
        self.is_upload_aborted.store(true, Relaxed);
    }

    /// Fixes and returns the phase of the cancellation. It is `default` unless another is known.
    pub fn resolve_phase(&self, default: Phase) -> Phase {
        let is_active = |phase: &Phase| self.get_counter(*phase).load(Relaxed) > 0;
        let phase = [Phase::Queue, Phase::Outbound].into_iter().find(is_active).unwrap_or(default);
        match self.phase.compare_exchange(0, phase as u8 + 1, Relaxed, Relaxed) {
            Ok(_) => phase,
            Err(resolved) => Phase::ALL[usize::from(resolved) - 1],
        }
    }

    /// Adds `change` to the number of waits in [`Phase::Queue`] or [`Phase::Outbound`].
    pub fn count_wait(&self, phase: Phase, change: i32) {
        self.get_counter(phase).fetch_add(change.cast_unsigned(), Relaxed);
    }

    fn get_counter(&self, phase: Phase) -> &AtomicU32 {
        if phase == Phase::Queue { &self.queue_wait_count } else { &self.outbound_call_count }
    }

    /// Whether a spawned task, inherited work or a [`CancelScope`](crate::CancelScope) was live in
    /// the request's scope when that was cancelled. Any of them may have stopped early.
    #[must_use]
    pub fn had_concurrent_work(&self) -> bool {
        self.concurrent_work.load(Acquire) > CANCELLED
    }

    /// Whether a `CancellationToken` was taken in the request. Nothing shows whether it is still held.
    #[must_use]
    pub fn has_issued_token(&self) -> bool {
        self.has_issued_token.load(Acquire)
    }

    pub(crate) fn record_token(&self) {
        self.has_issued_token.store(true, Release);
    }

    pub(crate) fn freeze_concurrent_work(&self) {
        self.concurrent_work.fetch_or(CANCELLED, AcqRel);
    }
}

/// Counts in [`RequestState::had_concurrent_work`] until it is dropped.
#[derive(Debug)]
pub(crate) struct ConcurrentWork(Arc<Node>);

impl ConcurrentWork {
    /// Returns `None` if `scope` is not part of a request.
    #[inline]
    pub(crate) fn new(scope: &Arc<Node>) -> Option<Self> {
        let (scope, request) = scope.find_request()?;
        request.concurrent_work.fetch_add(1, AcqRel);
        Some(Self(scope.clone()))
    }
}

impl Drop for ConcurrentWork {
    fn drop(&mut self) {
        if let Some((_, request)) = self.0.find_request() {
            let decrement = |count| (count < CANCELLED).then(|| count - 1);
            _ = request.concurrent_work.fetch_update(AcqRel, Acquire, decrement);
        }
    }
}
