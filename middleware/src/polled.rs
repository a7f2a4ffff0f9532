//! Moves a Tower service out of its owner after `poll_ready`.

use std::mem;

/// Takes the service that was polled, which may hold a permit or a place in a queue, and leaves a clone.
pub(crate) fn take_polled<S: Clone>(service: &mut S) -> S {
    let fresh = service.clone();
    mem::replace(service, fresh)
}
