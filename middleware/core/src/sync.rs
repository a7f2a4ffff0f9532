//! The primitives under the scope tree, in one place so that loom can replace them.

#[cfg(all(test, tower_deadline_loom))]
pub(crate) use loom::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU8, AtomicU32},
};
#[cfg(not(all(test, tower_deadline_loom)))]
pub(crate) use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU8, AtomicU32},
};

/// No code that can panic runs while a lock's state is invalid, so a poisoned lock is still sound.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Like [`lock`], for the state that the loom models leave out.
#[inline]
pub(crate) fn lock_std<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A small number that no other thread of this process has. It is never zero.
#[inline]
pub(crate) fn thread_number() -> u32 {
    use std::sync::atomic::{AtomicU32, Ordering};

    static NEXT: AtomicU32 = AtomicU32::new(1);
    thread_local! {
        static NUMBER: u32 = NEXT.fetch_add(1, Ordering::Relaxed).max(1);
    }
    NUMBER.with(|&number| number)
}

/// Removes an entry, and frees the memory of a burst once the slab is empty.
#[inline]
pub(crate) fn remove_and_shrink<T>(slab: &mut slab::Slab<T>, index: usize) -> Option<T> {
    const KEPT_SLOTS: usize = 256;
    let removed = slab.try_remove(index);
    if slab.is_empty() && slab.capacity() > KEPT_SLOTS {
        *slab = slab::Slab::new();
    }
    removed
}
