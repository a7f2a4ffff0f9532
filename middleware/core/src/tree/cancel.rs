//! Passes a cancellation down the tree.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::Ordering::{AcqRel, Relaxed},
    },
};

use tokio::time::Instant;

use super::{
    cancellation::Cancellation,
    listeners::Listener,
    node::{Link, Node, flag},
};
use crate::{cause::Cause, error::Cancelled, sync::lock};

impl Node {
    /// Lists a new child. If this scope is already cancelled or has ended, the child learns it now.
    #[inline]
    pub(super) fn adopt(&self, child: &Arc<Node>, is_spawned: bool) {
        let listener = if is_spawned { Listener::Spawned } else { Listener::Child };
        let mut state = lock(&self.state);
        if let Some(cancellation) = self.cancellation.get() {
            drop(state);
            return child.cancel_subtree(cancellation.clone());
        }
        child.key.store(state.listeners.insert(listener(Arc::downgrade(child))).0, Relaxed);
        if is_spawned && state.has_ended {
            drop(state);
            child.cancel(Cause::SCOPE_ENDED);
        }
    }

    /// Reads the clock, cancels the scope if its deadline has passed, and says if it is cancelled.
    #[inline]
    pub fn check_deadline(self: &Arc<Self>) -> bool {
        self.is_cancelled() || (self.deadline().is_some() && self.check_deadline_at(Instant::now()))
    }

    /// Like [`Self::check_deadline`], for a caller that has just read the clock.
    #[inline]
    pub fn check_deadline_at(self: &Arc<Self>, now: Instant) -> bool {
        if self.deadline().is_some_and(|deadline| deadline.instant() <= now) {
            self.expire(now);
        }
        self.is_cancelled()
    }

    /// Cancels the highest scope that has this deadline, so that all who share it expire together.
    #[cold]
    fn expire(self: &Arc<Self>, now: Instant) {
        // The limit is read again, because it may have been cleared since it was found to be due.
        let due = self.limits().current().filter(|limit| limit.deadline.instant() <= now);
        let Some(limit) = due.filter(|_| !self.is_cancelled()) else { return };
        let mut owner = self;
        while let Some(parent) = owner.cancelling_parent()
            && owner.limits().shares(parent.limits(), limit.deadline)
        {
            owner = parent;
        }
        if let (Link::Narrowing, Some((request_scope, _))) = (owner.link, owner.find_request()) {
            owner = request_scope;
        }
        owner.cancel_subtree(Arc::new(Cancellation::expiry(limit)));
        // Another thread may have cancelled the owner first, and not have reached this scope yet.
        if !self.is_cancelled() {
            self.cancel_subtree(owner.cancellation.get().expect("it was just cancelled").clone());
        }
    }

    /// Cancels the scope, unless its deadline or another cause came first.
    pub fn cancel(self: &Arc<Self>, cause: Cause) {
        if !self.is_cancelled() {
            self.cancel_with(Cancellation::now(Cancelled::new(cause)));
        }
    }

    /// Like [`Self::cancel`], with all the details of the cancellation.
    pub fn cancel_with(self: &Arc<Self>, cancellation: Cancellation) {
        if !self.check_deadline_at(cancellation.at.instant()) {
            self.cancel_subtree(Arc::new(cancellation));
        }
    }

    /// Stores the cancellation in the whole subtree, and only then wakes anyone.
    fn cancel_subtree(self: &Arc<Self>, cancellation: Arc<Cancellation>) {
        let mut pending = Pending::default();
        if !self.store(cancellation, &mut pending) {
            return;
        }
        let mut cancelled = Vec::with_capacity(pending.children.len());
        // Children are woken from the front, as timers are, so that they leave a shared queue in order.
        while let Some(child) = pending.children.pop_front() {
            let inherited = child.parent().and_then(|parent| parent.cancellation.get());
            if child.store(inherited.expect("its parent is cancelled").clone(), &mut pending) {
                cancelled.push(child);
            }
        }
        for listener in pending.first_listener.into_iter().chain(pending.other_listeners) {
            // A waker that panics must not keep the others asleep, or unwind into tokio's timer.
            // The panic hook has already reported it.
            drop(catch_unwind(AssertUnwindSafe(|| {
                if let Listener::Task(waker) = listener {
                    waker.wake();
                }
            })));
        }
        for node in cancelled.iter().rev().chain([self]) {
            node.flags.fetch_or(flag::NOTIFIED, AcqRel);
        }
    }

    /// Stores the cancellation in this node alone. Returns false if it already has one.
    fn store(&self, cancellation: Arc<Cancellation>, pending: &mut Pending) -> bool {
        let cancellation = match self.limits().current() {
            // This scope's own deadline passed earlier, and nobody had noticed.
            Some(limit) if limit.deadline < cancellation.at => {
                Arc::new(Cancellation::expiry(limit))
            }
            _ => cancellation,
        };
        let mut state = lock(&self.state);
        if self.cancellation.set(cancellation).is_err() {
            return false;
        }
        if let Some(request) = &self.request {
            request.freeze_concurrent_work();
        }
        self.flags.fetch_or(flag::CANCELLED, AcqRel);
        let (listeners, has_token) = (state.listeners.take(), state.has_token());
        drop(state);
        // Whoever has a token may stop its work early as soon as any token above it is cancelled.
        if has_token {
            self.observe();
        }

        for listener in listeners {
            match listener {
                Listener::Child(child) | Listener::Spawned(child) => {
                    pending.children.extend(child.upgrade());
                }
                _ if pending.first_listener.is_none() => pending.first_listener = Some(listener),
                _ => pending.other_listeners.push(listener),
            }
        }
        true
    }
}

/// What a cancellation has still to visit. For a scope with one listener it allocates nothing.
#[derive(Default)]
struct Pending {
    children: VecDeque<Arc<Node>>,
    first_listener: Option<Listener<Node>>,
    other_listeners: Vec<Listener<Node>>,
}
