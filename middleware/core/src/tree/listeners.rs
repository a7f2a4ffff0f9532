//! The tasks and child scopes that a scope notifies when it is cancelled.

use std::{mem, sync::Weak, task::Waker};

use slab::Slab;

use crate::sync::remove_and_shrink;

/// `N` is the type of a scope.
pub(crate) enum Listener<N> {
    /// Woken when the scope is cancelled, and when it must set its timer again.
    Task(Waker),
    Child(Weak<N>),
    /// A child that is also cancelled when the scope ends normally.
    Spawned(Weak<N>),
    /// Dropped when the scope is cancelled or freed.
    Guard(#[expect(dead_code, reason = "held for its destructor")] Box<dyn Send>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub(super) u32);

/// A request's scope has its own race, and often an outgoing call. Those need no allocation.
const INLINE: usize = 2;

pub(super) struct Listeners<N> {
    inline: [Option<Listener<N>>; INLINE],
    rest: Option<Box<Slab<Listener<N>>>>,
}

impl<N> Default for Listeners<N> {
    fn default() -> Self {
        Self { inline: [const { None }; INLINE], rest: None }
    }
}

impl<N> Listeners<N> {
    #[inline]
    pub(super) fn insert(&mut self, listener: Listener<N>) -> Key {
        if let Some(index) = self.inline.iter().position(Option::is_none) {
            self.inline[index] = Some(listener);
            return Key(index as u32);
        }
        let index = self.rest.get_or_insert_default().insert(listener);
        Key(u32::try_from(index + INLINE).expect("fewer than 2^32 listeners"))
    }

    #[inline]
    pub(super) fn remove(&mut self, Key(key): Key) -> Option<Listener<N>> {
        match self.inline.get_mut(key as usize) {
            Some(slot) => slot.take(),
            None => remove_and_shrink(self.rest.as_mut()?, key as usize - INLINE),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.inline.iter().all(Option::is_none) && self.rest.as_deref().is_none_or(Slab::is_empty)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Listener<N>> {
        let rest = self.rest.iter().flat_map(|rest| rest.iter().map(|(_, listener)| listener));
        self.inline.iter().flatten().chain(rest)
    }

    pub(super) fn take(&mut self) -> impl Iterator<Item = Listener<N>> + use<N> {
        let Self { inline, rest } = mem::take(self);
        let rest = rest.into_iter().flat_map(|rest| rest.into_iter().map(|(_, listener)| listener));
        inline.into_iter().flatten().chain(rest)
    }
}
