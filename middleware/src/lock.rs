//! Locking that carries on after a panic elsewhere.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Every lock's state here is left valid by a panic, so a poisoned one is still sound.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
