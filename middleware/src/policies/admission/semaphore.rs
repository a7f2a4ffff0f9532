//! The concurrency limit.

use std::{
    fmt,
    future::poll_fn,
    hash::{BuildHasher, Hash, RandomState},
    ops::RangeInclusive,
    pin::pin,
    sync::Arc,
    thread,
};

use super::{
    DEFAULT_MAX_WAITING, Refused,
    slots::{Slot, Slots},
};
use crate::policies::{check_before_start, is_cancelled};

/// A concurrency limit that keeps its slots for calls with the time to use them. Clones share it.
///
/// A call that finds a free slot always gets it. Any other waits until its turn or its
/// cancellation, or for ten seconds if it has no deadline. It is refused, on arrival or at its
/// turn, if it has less time left than its route's work usually takes.
///
/// Waiting calls are served in order of arrival. Once there have been waiters for a second, the
/// newest is served first, so that the calls that do run are answered quickly. A new call then
/// displaces the oldest, if that one has used half of its budget, and is itself refused if there is
/// a fresh waiter for every slot already.
///
/// ```
/// # async fn render() {}
/// # async fn example() -> Result<(), tower_deadline::admission::Refused> {
/// let renderers = tower_deadline::admission::Semaphore::new(8);
/// renderers.acquire("thumbnail").await?.during(render()).await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Semaphore {
    slots: Arc<Slots>,
    hasher: RandomState,
    max_waiting: usize,
}

impl Semaphore {
    /// A limit of `slots` calls at once.
    ///
    /// # Panics
    ///
    /// If `slots` is zero.
    #[must_use]
    pub fn new(slots: usize) -> Self {
        Self::adaptive(slots..=slots)
    }

    /// A limit that follows what the work can bear, within `bounds`.
    ///
    /// It stays at the upper bound until runs slow down and fewer finish than begin. It then
    /// settles where they take about a third longer than they do unloaded.
    ///
    /// ```
    /// use tower_deadline::admission::{AdmissionLayer, Semaphore};
    ///
    /// let slots = Semaphore::adaptive(4..=500);
    /// let layer = AdmissionLayer::concurrency(slots.clone());
    /// assert_eq!(slots.limit(), 500);
    /// ```
    ///
    /// # Panics
    ///
    /// If `bounds` is empty or includes zero.
    #[must_use]
    pub fn adaptive(bounds: RangeInclusive<usize>) -> Self {
        let (min, max) = bounds.into_inner();
        assert!(min > 0, "a semaphore needs at least one slot");
        assert!(min <= max, "the lower bound ({min}) is above the upper bound ({max})");
        let slots = Arc::new(Slots::new(min, max));
        Self { slots, hasher: RandomState::new(), max_waiting: DEFAULT_MAX_WAITING }
    }

    /// How many calls may wait at once: 1,024 unless set.
    #[must_use]
    pub fn max_waiting(self, max_waiting: usize) -> Self {
        Self { max_waiting, ..self }
    }

    /// Waits for a slot. `route` names the kind of work, and `()` will do if there is only one.
    ///
    /// # Errors
    ///
    /// See [`Refused`].
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses its place in the queue, and never a slot.
    pub async fn acquire(&self, route: impl Hash) -> Result<Permit, Refused> {
        let route = self.hasher.hash_one(route);
        let slot = match check_before_start().await {
            Ok(()) => self.slots.take(route, self.max_waiting).await,
            Err(cancelled) => Err(cancelled.into()),
        };
        Ok(Permit { slot: slot.inspect_err(Refused::report)?, sees_work: false })
    }

    /// How many calls may run at once, at present.
    #[must_use]
    pub fn limit(&self) -> usize {
        self.slots.limit()
    }

    /// How many slots are free.
    #[must_use]
    pub fn available(&self) -> usize {
        self.slots.free()
    }

    /// How many calls are waiting.
    #[must_use]
    pub fn waiting(&self) -> usize {
        self.slots.waiting()
    }

    pub(super) fn id(&self) -> SemaphoreId {
        Arc::as_ptr(&self.slots).addr()
    }
}

/// Tells live semaphores apart. Clones have the same one.
pub(super) type SemaphoreId = usize;

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore")
            .field("limit", &self.limit())
            .field("available", &self.available())
            .field("waiting", &self.waiting())
            .finish_non_exhaustive()
    }
}

/// A slot of a [`Semaphore`]. Dropping it frees the slot, and records how long the work took.
#[must_use = "the slot is freed when this is dropped"]
pub struct Permit {
    slot: Slot,
    /// Whether [`during`](Self::during) tells the slot how the work ended.
    sees_work: bool,
}

impl Permit {
    /// Holds the slot while `work` runs.
    ///
    /// A bare permit knows when its caller was cancelled. This one also knows when `select!` or
    /// the like dropped the work, and does not mistake that for a quick run.
    ///
    /// # Cancel safety
    ///
    /// It is as cancel safe as `work`.
    pub async fn during<F: IntoFuture>(mut self, work: F) -> F::Output {
        self.sees_work = true;
        let mut work = pin!(work.into_future());
        poll_fn(|cx| self.slot.observe(|| work.as_mut().poll(cx))).await
    }

    pub(super) fn semaphore(&self) -> SemaphoreId {
        Arc::as_ptr(&self.slot.slots).addr()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.sees_work {
            self.slot.is_finished = !thread::panicking() && !is_cancelled();
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
