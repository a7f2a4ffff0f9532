//! Counts the memory that calls keep for another attempt.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;

/// tonic encodes a call's messages into a block of 8 KiB, which even one byte keeps alive.
const ENCODER_BLOCK: usize = 8 * 1024;
/// A reference count, and the least that a queue allocates.
const CALL_OVERHEAD: usize = 256;
/// A shorter chunk is copied, so that it does not keep a block alive that is mostly unused.
const MIN_SHARED_CHUNK: usize = 4 * 1024;
/// A chunk's slot in a queue that doubles as it grows.
const CHUNK_SLOT: usize = 2 * size_of::<Bytes>();

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) per_call: usize,
    pub(super) per_channel: usize,
}

impl Limits {
    /// The same as in gRPC's Java client.
    pub(super) const DEFAULT: Self = Self { per_call: 1 << 20, per_channel: 16 << 20 };
}

/// The count for one channel.
#[derive(Debug)]
pub(super) struct Buffer {
    limits: Limits,
    used: AtomicUsize,
}

impl Buffer {
    pub(super) fn new(limits: Limits) -> Self {
        Self { limits, used: AtomicUsize::new(0) }
    }
}

/// One call's part of the count, which is given back on drop.
pub(super) struct Reservation {
    buffer: Arc<Buffer>,
    has_policy: bool,
    /// What counts towards `Limits::per_call`.
    chunk_bytes: usize,
    /// What counts towards `Limits::per_channel`.
    bytes: usize,
    holds_encoder_block: bool,
}

impl Reservation {
    pub(super) fn new(buffer: Arc<Buffer>, has_policy: bool) -> Self {
        Self { buffer, has_policy, chunk_bytes: 0, bytes: 0, holds_encoder_block: false }
    }

    /// Reserves room for `chunk`, and copies a short one. False if that would pass either limit.
    pub(super) fn grow(&mut self, chunk: &mut Bytes) -> bool {
        let Buffer { limits, used } = &*self.buffer;
        let (size, is_shared) = (chunk.len() + CHUNK_SLOT, chunk.len() >= MIN_SHARED_CHUNK);
        let more = size
            + if self.bytes == 0 { CALL_OVERHEAD } else { 0 }
            + if is_shared && !self.holds_encoder_block { ENCODER_BLOCK } else { 0 };
        // A call with no policy is kept only for a resend, and must not starve those that have one.
        let limit = if self.has_policy { limits.per_channel } else { limits.per_channel / 2 };
        let add = |used: usize| used.checked_add(more).filter(|&sum| sum <= limit);
        if self.chunk_bytes + size > limits.per_call
            || used.fetch_update(Relaxed, Relaxed, add).is_err()
        {
            return false;
        }
        self.chunk_bytes += size;
        self.bytes += more;
        self.holds_encoder_block |= is_shared;
        if !is_shared {
            *chunk = Bytes::copy_from_slice(chunk);
        }
        true
    }

    pub(super) fn release(&mut self) {
        if self.bytes > 0 {
            self.buffer.used.fetch_sub(std::mem::take(&mut self.bytes), Relaxed);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
