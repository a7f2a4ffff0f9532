//! Which job runs under each key, and how many callers wait for it.
//!
//! Invariants:
//!
//! - A job is listed from its first caller's arrival until it ends or its last caller leaves.
//! - So nobody joins a job that is over or cancelled, and no job is cancelled under a caller.
//! - The callers and the end of one job never touch a later job under the same key.
//! - No job is dropped under the lock.

#[cfg(all(test, tower_deadline_loom))]
mod loom_model;

#[cfg(not(all(test, tower_deadline_loom)))]
use std::sync::{Mutex, MutexGuard};
use std::{
    collections::{HashMap, hash_map},
    hash::Hash,
    sync::{Arc, PoisonError},
};

#[cfg(all(test, tower_deadline_loom))]
use loom::sync::{Mutex, MutexGuard};

/// A table that is mostly empty keeps its memory only up to this many slots.
const KEPT_SLOTS: usize = 64;

pub(super) struct Table<K, J>(Mutex<State<K, J>>);

struct State<K, J> {
    entries: HashMap<K, Entry<J>>,
    last_id: u64,
}

struct Entry<J> {
    id: u64,
    waiters: usize,
    job: J,
}

/// What the caller that starts a job gets: the job's listing, and what `new` made for it.
type Started<K, J, S> = Option<(Listing<K, J>, S)>;

impl<K: Hash + Eq, J> Table<K, J> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(State { entries: HashMap::new(), last_id: 0 }))
    }

    pub(super) fn len(&self) -> usize {
        self.lock().entries.len()
    }

    /// Joins the job under `key`, listing a `new` one if need be, and has it `read`.
    pub(super) fn join<S, R>(
        self: &Arc<Self>,
        key: K,
        new: impl FnOnce() -> (J, S),
        read: impl FnOnce(&J) -> R,
    ) -> (Waiter<K, J>, R, Started<K, J, S>)
    where
        K: Clone,
    {
        let claim = |key, id| Claim { table: self.clone(), key, id };
        let mut state = self.lock();
        let State { entries, last_id } = &mut *state;
        let (entry, started) = match entries.entry(key.clone()) {
            hash_map::Entry::Occupied(entry) => (entry.into_mut(), None),
            hash_map::Entry::Vacant(slot) => {
                *last_id += 1;
                let (key, (job, starter)) = (key.clone(), new());
                let entry = slot.insert(Entry { id: *last_id, waiters: 0, job });
                (entry, Some((Listing(claim(key, *last_id)), starter)))
            }
        };
        entry.waiters += 1;
        (Waiter(claim(key, entry.id)), read(&entry.job), started)
    }

    /// A key's `Hash` or `Clone` may panic under the lock, but never halfway through a change.
    fn lock(&self) -> MutexGuard<'_, State<K, J>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Names one job, rather than whichever runs under its key.
struct Claim<K, J> {
    table: Arc<Table<K, J>>,
    key: K,
    id: u64,
}

impl<K: Hash + Eq, J> Claim<K, J> {
    fn unlist_if(&self, is_over: impl FnOnce(&mut Entry<J>) -> bool) {
        let mut state = self.table.lock();
        let entries = &mut state.entries;
        if entries.get_mut(&self.key).filter(|entry| entry.id == self.id).is_some_and(is_over) {
            let unlisted = entries.remove_entry(&self.key);
            if entries.capacity() > KEPT_SLOTS.max(8 * entries.len()) {
                entries.shrink_to(2 * entries.len());
            }
            drop(state);
            drop(unlisted);
        }
    }
}

/// A caller's interest in a job. The last to be dropped drops the job.
pub(super) struct Waiter<K: Hash + Eq, J>(Claim<K, J>);

impl<K: Hash + Eq + Clone, J> Clone for Waiter<K, J> {
    fn clone(&self) -> Self {
        let claim = Claim { table: self.0.table.clone(), key: self.0.key.clone(), id: self.0.id };
        claim.unlist_if(|entry| {
            entry.waiters += 1;
            false
        });
        Self(claim)
    }
}

impl<K: Hash + Eq, J> Drop for Waiter<K, J> {
    fn drop(&mut self) {
        self.0.unlist_if(|entry| {
            entry.waiters -= 1;
            entry.waiters == 0
        });
    }
}

/// Held by a job until it ends.
pub(super) struct Listing<K: Hash + Eq, J>(Claim<K, J>);

impl<K: Hash + Eq, J> Drop for Listing<K, J> {
    fn drop(&mut self) {
        self.0.unlist_if(|_| true);
    }
}
