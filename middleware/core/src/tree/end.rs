//! The lifetime of a scope's work: its entry in the tracker, and its normal end.

use std::{
    iter,
    sync::{
        Arc, Weak,
        atomic::Ordering::{AcqRel, SeqCst},
    },
    task::Waker,
};

use super::{
    cancellation::Cancellation,
    listeners::Listener,
    node::{Node, flag},
};
use crate::{cause::Cause, error::Cancelled, sync::lock, timer::Registration};

impl Node {
    /// Counts the scope as a call in its tracker until it ends, and starts its timer.
    ///
    /// Shutdown cancels such a scope. After shutdown this returns false, and counts nothing.
    #[must_use]
    #[inline]
    pub fn track_call(self: &Arc<Self>) -> bool {
        let registry = &*self.settings().registry;
        let registration = Registration::for_call(self, registry.id());
        // The flag is read after the entry is made, so a shutdown at any moment finds one of them.
        if registry.is_closed() {
            registry.remove_call(registration);
            return false;
        }
        self.set_registration(registration);
        true
    }

    /// Starts one timer for the scope and for its children, which runs until the scope ends.
    ///
    /// # Panics
    ///
    /// If the scope has a deadline, outside a tokio runtime with timers enabled.
    pub fn start_timer(self: &Arc<Self>) {
        Registration::for_timer(self).into_iter().for_each(|timer| self.set_registration(timer));
    }

    #[inline]
    fn set_registration(&self, registration: Registration) {
        if registration.is_timer_running() {
            self.flags.fetch_or(flag::TIMER_STARTED, AcqRel);
        }
        lock(&self.state).registration = Some(registration);
    }

    /// Makes `Tracker::shutdown_endless` cancel the nearest tracked call at or above this scope.
    ///
    /// If it has been called already, this cancels the call now.
    #[cold]
    pub fn mark_endless(self: &Arc<Self>) {
        let mut scopes = iter::successors(Some(self), |scope| scope.parent.as_ref());
        let Some(call) = scopes.find(|scope| lock(&scope.state).registration.is_some()) else {
            return;
        };
        call.flags.fetch_or(flag::ENDLESS, SeqCst);
        if call.settings().registry.is_closed_to_endless() {
            call.cancel(Cause::SHUTDOWN);
        }
    }

    pub(crate) fn is_endless(&self) -> bool {
        self.flags.load(SeqCst) & flag::ENDLESS != 0
    }

    /// Stops counting a cancelled call whose work goes on.
    pub fn untrack_call(&self) {
        let registration = lock(&self.state).registration.take();
        registration.into_iter().for_each(|call| self.settings().registry.remove_call(call));
    }

    /// Keeps a tracked call listed, as an upgraded connection, until its scope is freed.
    pub fn track_upgrade(&self) {
        let mut state = lock(&self.state);
        if let Some(registration) = &mut state.registration {
            registration.convert_to_upgrade();
            drop(state);
            self.settings().registry.notify_removal();
            self.wake_waiters();
        }
    }

    /// Marks the normal end of the scope's work, which cancels only the tasks that it spawned.
    pub fn end(self: &Arc<Self>) {
        let in_time = if self.is_cancelled() { 0 } else { flag::ENDED_IN_TIME };
        self.flags.fetch_or(in_time | flag::TIMER_STOPPED, AcqRel);
        let mut state = lock(&self.state);
        state.has_ended = true;
        let call = state.registration.take_if(|registration| !registration.is_upgrade());
        let has_listeners = !state.listeners.is_empty();
        drop(state);
        if has_listeners {
            self.cancel_spawned_tasks(Cancellation::now(Cancelled::new(Cause::SCOPE_ENDED)));
        }
        if let Some(call) = call {
            self.settings().registry.remove_call(call);
            // Waits that outlive the call have relied on its timer.
            if has_listeners {
                self.wake_waiters();
            }
        }
    }

    /// Cancels the tasks that were spawned in this scope, but not the scope itself.
    #[cold]
    pub fn cancel_spawned_tasks(&self, cancellation: Cancellation) {
        let mut spawned: Vec<Weak<Node>> = Vec::new();
        for listener in lock(&self.state).listeners.iter() {
            if let Listener::Spawned(task) = listener {
                spawned.push(task.clone());
            }
        }
        for task in spawned.iter().filter_map(Weak::upgrade) {
            let has_ended = lock(&task.state).has_ended;
            if !has_ended {
                task.cancel_with(cancellation);
            }
        }
    }

    /// Wakes the tasks that wait on this scope or a child, so that they set timers of their own.
    #[cold]
    pub(crate) fn wake_waiters(&self) {
        self.flags.fetch_or(flag::TIMER_STOPPED, AcqRel);
        let (mut wakers, mut children) = (Vec::new(), Vec::new());
        self.collect_listeners(&mut wakers, &mut children);
        for child in children.iter().filter_map(Weak::upgrade) {
            child.collect_listeners(&mut wakers, &mut Vec::new());
        }
        wakers.into_iter().for_each(Waker::wake);
    }

    fn collect_listeners(&self, wakers: &mut Vec<Waker>, children: &mut Vec<Weak<Node>>) {
        for listener in lock(&self.state).listeners.iter() {
            match listener {
                Listener::Task(waker) => wakers.push(waker.clone()),
                Listener::Child(child) | Listener::Spawned(child) => children.push(child.clone()),
                Listener::Guard(_) => {}
            }
        }
    }
}
