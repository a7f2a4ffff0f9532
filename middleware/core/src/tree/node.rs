//! One scope: its data, and how it joins and leaves the tree.

use std::{
    fmt, iter,
    num::NonZero,
    sync::{
        Arc, OnceLock,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
};

use tokio_util::sync::CancellationToken;

use super::{
    cancellation::Cancellation,
    listeners::{Key, Listener, Listeners},
};
use crate::{
    deadline::Deadline,
    limit::{Limit, Limits},
    request::{ConcurrentWork, RequestState},
    settings::Settings,
    sync::{AtomicU8, AtomicU32, Mutex, lock},
    timer::Registration,
};

/// The bits of `Node::flags`. None is ever cleared.
pub(super) mod flag {
    /// The cancellation is stored.
    pub(in crate::tree) const CANCELLED: u8 = 1;
    /// Every task that waits here or below has been woken too.
    pub(in crate::tree) const NOTIFIED: u8 = 1 << 1;
    /// Something in or below the scope was given the cancellation as an error.
    pub(in crate::tree) const OBSERVED: u8 = 1 << 2;
    /// The scope's work ended before any cancellation.
    pub(in crate::tree) const ENDED_IN_TIME: u8 = 1 << 3;
    /// The scope's registration as a call has started a timer.
    pub(in crate::tree) const TIMER_STARTED: u8 = 1 << 4;
    /// That timer is gone, so each wait needs its own.
    pub(in crate::tree) const TIMER_STOPPED: u8 = 1 << 5;
    /// The scope is that of a call which a shutdown does not wait for.
    pub(in crate::tree) const ENDLESS: u8 = 1 << 6;
}

/// The `key` of a node that its parent does not list.
const UNLISTED: u32 = u32::MAX;

/// One scope of the tree.
pub struct Node {
    /// The earliest limits at or above this scope.
    limits: Limits,
    /// Set under the lock, and read without it.
    pub(super) cancellation: OnceLock<Arc<Cancellation>>,
    pub(super) flags: AtomicU8,
    pub(super) parent: Option<Arc<Node>>,
    /// The scope of the enclosing request, unless that is the parent. It saves a long walk.
    request_scope: Option<Arc<Node>>,
    pub(super) request: Option<RequestState>,
    pub(super) link: Link,
    /// Where the parent lists this node.
    pub(super) key: AtomicU32,
    /// Whether a `CancelScope` made this node. Nothing ends such a scope.
    is_handle: bool,
    /// Whether this scope, or one between it and its request, is that of concurrent work.
    is_concurrent: bool,
    concurrent_work: Option<ConcurrentWork>,
    /// How many shields and graces inside are asking not to be dropped. Changed under the lock.
    hold_count: AtomicU32,
    /// How many waits inside have asked for the cancellation as an error.
    explicit_wait_count: AtomicU32,
    pub(super) state: Mutex<State>,
    settings: Option<Arc<Settings>>,
    /// For the scope of a queued job, its deadline as its message stated it.
    unix_deadline_ms: Option<NonZero<u64>>,
}

#[derive(Default)]
pub(super) struct State {
    /// Empty once the scope is cancelled.
    pub(super) listeners: Listeners<Node>,
    pub(super) has_ended: bool,
    /// The entry through which a tracker knows a call, and which is also the scope's timer.
    pub(super) registration: Option<Registration>,
    /// What few scopes need.
    extra: Option<Box<Extra>>,
}

impl State {
    pub(super) fn has_token(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.token.is_some())
    }
}

#[derive(Default)]
struct Extra {
    /// The latest end of any hold. It frees the race from a holder that is never polled again.
    held_until: Option<Deadline>,
    /// The parent of every token given out for this scope.
    token: Option<CancellationToken>,
}

/// How a scope depends on its parent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Link {
    /// It inherits the parent's deadline and cancellation.
    #[default]
    Nested,
    /// It inherits both, and is also cancelled when the parent ends normally.
    Spawned,
    /// It inherits both, and its own expiry cancels the whole request.
    Narrowing,
    /// It inherits neither.
    Shielded,
}

/// What a new scope adds to its parent.
#[derive(Default)]
pub(crate) struct ScopeOptions {
    /// Its own limits. The parent's apply where they are earlier.
    pub(crate) limits: Limits,
    pub(crate) link: Link,
    /// Replaces the parent's settings.
    pub(crate) settings: Option<Arc<Settings>>,
    pub(crate) request: Option<RequestState>,
    pub(crate) is_handle: bool,
    /// Whether its work may run beside the request's handler.
    pub(crate) is_concurrent: bool,
    pub(crate) unix_deadline_ms: Option<NonZero<u64>>,
}

impl ScopeOptions {
    /// Options that add only `limit`.
    #[inline]
    pub(crate) fn limited(limit: impl Into<Option<Limit>>) -> Self {
        Self { limits: Limits::new(limit.into(), None), ..Self::default() }
    }

    /// Makes the scope.
    #[inline(always)]
    pub(crate) fn start(self, parent: Option<Arc<Node>>) -> Arc<Node> {
        let limits = match &parent {
            Some(parent) if self.link != Link::Shielded => parent.limits.narrowed_by(self.limits),
            _ => self.limits,
        };
        let same_request = parent.as_ref().filter(|_| self.request.is_none());
        let node = Arc::new(Node {
            limits,
            cancellation: OnceLock::new(),
            flags: AtomicU8::new(0),
            link: self.link,
            key: AtomicU32::new(UNLISTED),
            is_handle: self.is_handle,
            is_concurrent: self.is_concurrent || same_request.is_some_and(|p| p.is_concurrent),
            concurrent_work: same_request
                .filter(|_| self.is_concurrent)
                .and_then(ConcurrentWork::new),
            hold_count: AtomicU32::new(0),
            explicit_wait_count: AtomicU32::new(0),
            state: Mutex::new(State::default()),
            settings: self.settings.or_else(|| parent.as_ref()?.settings.clone()),
            unix_deadline_ms: self.unix_deadline_ms,
            request_scope: same_request
                .filter(|parent| parent.request.is_none())
                .and_then(|parent| Some(parent.find_request()?.0.clone())),
            request: self.request,
            parent,
        });
        if let Some(parent) = node.cancelling_parent() {
            parent.adopt(&node, self.link == Link::Spawned);
        }
        node
    }
}

impl Node {
    /// Makes a scope with `limits`, which also has the deadline and the cancellation of `parent`.
    #[must_use]
    #[inline]
    pub fn new(parent: Option<Arc<Self>>, limits: Limits) -> Arc<Self> {
        ScopeOptions { limits, ..ScopeOptions::default() }.start(parent)
    }

    /// Makes the scope of a request. `settings` replace those of `parent`.
    #[must_use]
    #[inline(always)]
    pub fn for_request(
        parent: Option<Arc<Self>>,
        limits: Limits,
        settings: Option<Arc<Settings>>,
        request: Option<RequestState>,
    ) -> Arc<Self> {
        ScopeOptions { limits, settings, request, ..ScopeOptions::default() }.start(parent)
    }

    /// Makes a child whose own expiry cancels the whole enclosing request.
    #[must_use]
    pub fn narrow_request(self: Arc<Self>, limits: Limits) -> Arc<Self> {
        ScopeOptions { limits, link: Link::Narrowing, ..ScopeOptions::default() }.start(Some(self))
    }

    /// Makes a child of the current scope for a job whose message stated `unix_deadline_ms`.
    #[must_use]
    pub fn for_job(limit: Option<Limit>, unix_deadline_ms: Option<NonZero<u64>>) -> Arc<Self> {
        ScopeOptions { unix_deadline_ms, ..ScopeOptions::limited(limit) }.start(Self::current())
    }

    /// Returns the deadline of the nearest enclosing job, and what its message stated.
    #[must_use]
    pub fn find_job_deadline(&self) -> Option<(Deadline, NonZero<u64>)> {
        iter::successors(Some(self), |node| node.parent.as_deref())
            .find_map(|node| node.deadline().zip(node.unix_deadline_ms))
    }

    /// Returns the scope and the state of the nearest enclosing request. It looks past shields.
    #[must_use]
    #[inline]
    pub fn find_request(self: &Arc<Self>) -> Option<(&Arc<Self>, &RequestState)> {
        let scope = match self.request {
            Some(_) => self,
            None => self.request_scope.as_ref().or(self.parent.as_ref())?,
        };
        Some((scope, scope.request.as_ref()?))
    }

    /// The earliest limits at or above this scope.
    #[must_use]
    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The deadline that is in force now.
    #[must_use]
    #[inline]
    pub fn deadline(&self) -> Option<Deadline> {
        self.limits.current().map(|limit| limit.deadline)
    }

    /// The settings that this scope was given or inherited.
    #[must_use]
    #[inline]
    pub fn settings(&self) -> &Settings {
        self.settings.as_deref().unwrap_or_else(|| Settings::standard())
    }

    pub(crate) fn custom_settings(&self) -> Option<Arc<Settings>> {
        self.settings.clone()
    }

    /// The scope that this one was started in, even if this one is shielded from it.
    #[inline]
    pub(crate) fn parent(&self) -> Option<&Arc<Node>> {
        self.parent.as_ref()
    }

    /// The parent, if its cancellation reaches this scope.
    #[inline]
    pub(crate) fn cancelling_parent(&self) -> Option<&Arc<Node>> {
        self.parent.as_ref().filter(|_| self.link != Link::Shielded)
    }

    /// Whether this scope may expire at an instant at which its parent would not.
    #[inline]
    pub(crate) fn has_own_deadline(&self) -> bool {
        let inherited = self.cancelling_parent().map(|parent| parent.limits.deadlines());
        self.limits.deadlines() != inherited.unwrap_or_default()
    }

    pub(crate) fn is_handle(&self) -> bool {
        self.is_handle
    }

    #[inline]
    pub(crate) fn is_concurrent(&self) -> bool {
        self.is_concurrent
    }

    /// Lists `listener`, or gives it back if the scope is cancelled.
    #[inline]
    pub(crate) fn listen(&self, listener: Listener<Node>) -> Result<Key, Listener<Node>> {
        let mut state = lock(&self.state);
        if self.is_cancelled() { Err(listener) } else { Ok(state.listeners.insert(listener)) }
    }

    #[inline]
    pub(crate) fn unlisten(&self, key: Key) {
        if !self.is_cancelled() {
            let removed = lock(&self.state).listeners.remove(key);
            drop(removed);
        }
    }

    /// Until when something inside must not be dropped.
    #[inline]
    pub(crate) fn held_until(&self) -> Option<Deadline> {
        let is_held = self.hold_count.load(Acquire) > 0;
        is_held.then(|| lock(&self.state).extra.as_ref()?.held_until)?
    }

    pub(crate) fn add_hold(&self, until: Deadline) {
        let mut state = lock(&self.state);
        let held_until = &mut state.extra.get_or_insert_default().held_until;
        *held_until = Some(until).max(*held_until);
        self.hold_count.fetch_add(1, Release);
    }

    pub(crate) fn remove_hold(&self) {
        let mut state = lock(&self.state);
        if self.hold_count.fetch_sub(1, Release) == 1 {
            state.extra.get_or_insert_default().held_until = None;
        }
    }

    #[inline]
    pub(crate) fn has_explicit_wait(&self) -> bool {
        self.explicit_wait_count.load(Relaxed) > 0
    }

    pub(crate) fn count_explicit_wait(&self, change: i32) {
        self.explicit_wait_count.fetch_add(change.cast_unsigned(), Relaxed);
    }

    pub(crate) fn token(&self) -> Option<CancellationToken> {
        lock(&self.state).extra.as_ref()?.token.clone()
    }

    pub(crate) fn set_token(&self, token: CancellationToken) {
        lock(&self.state).extra.get_or_insert_default().token.get_or_insert(token);
    }

    /// An upgraded connection is tracked for as long as its scope lives.
    #[inline]
    fn remove_registration(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        if let Some(registration) = state.registration.take() {
            self.settings().registry.remove_call(registration);
        }
    }

    /// Leaves the parent's list, and returns the parent.
    #[inline]
    fn unlink(&mut self) -> Option<Arc<Node>> {
        let parent = self.parent.take()?;
        (self.request_scope, self.concurrent_work) = (None, None);
        match self.key.load(Relaxed) {
            UNLISTED => {}
            key => parent.unlisten(Key(key)),
        }
        Some(parent)
    }
}

impl Drop for Node {
    #[inline]
    fn drop(&mut self) {
        self.remove_registration();
        // Ancestors are freed in a loop, because a long chain would overflow the stack.
        let mut parent = self.unlink();
        while let Some(mut unused) = parent.and_then(Arc::into_inner) {
            parent = unused.unlink();
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope")
            .field("deadline", &self.deadline())
            .field("cause", &self.cancellation().map(|cancellation| cancellation.error.cause()))
            .finish()
    }
}
