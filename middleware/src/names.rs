//! Names that last as long as the process, for errors that are `Copy` and for metric labels.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{LazyLock, Mutex},
};

use arc_swap::ArcSwap;

use crate::lock::lock;

/// A name from [`intern`]. Behind this alias, serde does not try to borrow it from its input.
pub(crate) type Name = &'static str;

/// Returns a static copy of `name`. Each distinct name is kept once, so it must come from settings.
pub(crate) fn intern(name: &str) -> &'static str {
    static INTERNED: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut interned = lock(&INTERNED);
    interned.get(name).copied().unwrap_or_else(|| {
        let name = &*String::from(name).leak();
        interned.insert(name);
        name
    })
}

/// The placeholder for a name that is unknown, or that exceeds a limit of [`BoundedNames`].
pub(crate) const OTHER: &str = "other";

const MAX_NAMES: usize = 512;
const MAX_LENGTH: usize = 256;

/// A bounded set of names that come from traffic. Looking one up takes no lock.
pub(crate) struct BoundedNames {
    known: LazyLock<ArcSwap<HashSet<&'static str>>>,
    write_lock: Mutex<()>,
}

impl BoundedNames {
    pub(crate) const fn new() -> Self {
        Self { known: LazyLock::new(ArcSwap::default), write_lock: Mutex::new(()) }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&'static str> {
        self.known.load().get(name).copied()
    }

    /// Returns [`OTHER`] if `name` is new and the set is full or `name` is too long.
    pub(crate) fn get_or_add(&self, name: &str) -> &'static str {
        self.add(name).or_else(|| self.get(name)).unwrap_or(OTHER)
    }

    /// Returns `name` if this call added it.
    pub(crate) fn add(&self, name: &str) -> Option<&'static str> {
        let can_add = || {
            let known = self.known.load();
            !known.contains(name) && known.len() < MAX_NAMES && name.len() <= MAX_LENGTH
        };
        let _guard = can_add().then(|| lock(&self.write_lock)).filter(|_| can_add())?;
        let (mut known, name) = (HashSet::clone(&self.known.load()), intern(name));
        known.insert(name);
        self.known.store(known.into());
        Some(name)
    }
}
