//! The scopes that one thread has registered, and their deadlines.

use std::{collections::BTreeMap, sync::Weak};

use slab::Slab;
use tokio::time::Instant;

use crate::{deadline::Deadline, sync::remove_and_shrink, tree::Node};

/// Few enough to scan whenever the timer fires, which is at most once a millisecond.
const MAX_UNSORTED: usize = 256;

/// Most deadlines are removed long before they pass, so only those beyond a few are kept in order.
#[derive(Default)]
pub(super) struct Entries {
    unsorted: Slab<Entry>,
    overflow: Slab<Entry>,
    /// The armed entries of `overflow`.
    sorted: BTreeMap<Rank, Key>,
    armed_count: usize,
    next_serial: u64,
}

/// It stays, disarmed, after its deadline has fired, until its owner removes it.
pub(super) struct Entry {
    pub(super) scope: Weak<Node>,
    pub(super) kind: Kind,
    rank: Option<Rank>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Timer,
    Call { registry_id: usize },
    Upgrade { registry_id: usize },
}

/// A deadline, and a serial number that keeps equal ones in the order in which they were set.
type Rank = (Deadline, u64);

/// An index of `unsorted` or, from `MAX_UNSORTED` up, of `overflow`.
#[derive(Clone, Copy)]
pub(super) struct Key(usize);

impl Entries {
    #[inline]
    pub(super) fn insert(&mut self, scope: Weak<Node>, kind: Kind, at: Option<Deadline>) -> Key {
        let rank = at.map(|deadline| self.count_armed(deadline));
        let entry = Entry { scope, kind, rank };
        if self.unsorted.len() < MAX_UNSORTED {
            return Key(self.unsorted.insert(entry));
        }
        let key = Key(MAX_UNSORTED + self.overflow.insert(entry));
        self.sorted.extend(rank.map(|rank| (rank, key)));
        key
    }

    #[inline]
    fn count_armed(&mut self, deadline: Deadline) -> Rank {
        self.armed_count += 1;
        self.next_serial += 1;
        (deadline, self.next_serial)
    }

    #[inline]
    pub(super) fn remove(&mut self, key: Key) {
        match key.0.checked_sub(MAX_UNSORTED) {
            None => self.armed_count -= usize::from(self.unsorted.remove(key.0).rank.is_some()),
            Some(index) => {
                self.disarm(key);
                remove_and_shrink(&mut self.overflow, index);
            }
        }
    }

    #[inline]
    pub(super) fn get_mut(&mut self, key: Key) -> Option<&mut Entry> {
        match key.0.checked_sub(MAX_UNSORTED) {
            None => self.unsorted.get_mut(key.0),
            Some(index) => self.overflow.get_mut(index),
        }
    }

    #[inline]
    pub(super) fn disarm(&mut self, key: Key) {
        let Some(rank) = self.get_mut(key).and_then(|entry| entry.rank.take()) else { return };
        self.armed_count -= 1;
        if key.0 >= MAX_UNSORTED {
            self.sorted.remove(&rank);
        }
    }

    /// Arms an entry that has fired for `scope`, unless its owner has removed it meanwhile.
    pub(super) fn rearm(&mut self, key: Key, scope: &Weak<Node>, deadline: Deadline) {
        let is_same = |entry: &mut Entry| entry.scope.ptr_eq(scope) && entry.rank.is_none();
        if self.get_mut(key).is_some_and(is_same) {
            let rank = self.count_armed(deadline);
            self.get_mut(key).expect("it was just found").rank = Some(rank);
            self.sorted.extend((key.0 >= MAX_UNSORTED).then_some((rank, key)));
        }
    }

    #[inline]
    pub(super) fn has_armed_entry(&self) -> bool {
        self.armed_count > 0
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.unsorted.iter().chain(&self.overflow).map(|(_, entry)| entry)
    }

    pub(super) fn earliest(&self) -> Option<Deadline> {
        let unsorted = self.unsorted.iter().filter_map(|(_, entry)| entry.rank);
        unsorted.chain(self.sorted.keys().next().copied()).map(|(deadline, _)| deadline).min()
    }

    /// Disarms and returns the entries that are due at `now`, or all of them if it is `None`.
    ///
    /// They come in order, as tokio's timers fire. So calls that share a queue leave it from the
    /// front, and each frees its slot before the one behind it is cancelled.
    pub(super) fn take_due(&mut self, now: Option<Instant>) -> Vec<(Key, Weak<Node>)> {
        let is_due =
            |((deadline, _), _): &(Rank, Key)| now.is_none_or(|now| deadline.instant() <= now);
        let unsorted =
            self.unsorted.iter().filter_map(|(index, entry)| Some((entry.rank?, Key(index))));
        let sorted = self.sorted.iter().map(|(&rank, &key)| (rank, key));
        let mut due: Vec<_> = unsorted.filter(is_due).chain(sorted.take_while(is_due)).collect();
        due.sort_by_key(|&(rank, _)| rank);
        let take = |(_, key)| {
            self.disarm(key);
            Some((key, self.get_mut(key)?.scope.clone()))
        };
        due.into_iter().filter_map(take).collect()
    }
}
