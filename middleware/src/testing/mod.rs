//! Finds the waits at which a handler is not safe to cancel.
//!
//! This handler loses money if it is cancelled between its two steps:
//!
//! ```
//! use std::sync::{Arc, atomic::{AtomicI32, Ordering::Relaxed}};
//! use tower_deadline::testing::cancel_at_every_await;
//!
//! async fn add(unrecorded: &AtomicI32, amount: i32) {
//!     tokio::task::yield_now().await;
//!     unrecorded.fetch_add(amount, Relaxed);
//! }
//!
//! let sweep = cancel_at_every_await(|| {
//!     let unrecorded = Arc::new(AtomicI32::new(0));
//!     let seen = unrecorded.clone();
//!     let handler = async move {
//!         add(&unrecorded, 5).await; // Charge.
//!         add(&unrecorded, -5).await; // Record.
//!     };
//!     (handler, async move { assert_eq!(seen.load(Relaxed), 0) })
//! });
//! assert_eq!(sweep.run().unwrap_err().wait(), Some(2));
//! ```

mod failure;
mod panics;
mod request;
mod trial;
mod waits;

use std::{fmt, time::Duration};

pub use self::failure::Failure;
use self::{trial::Trial, waits::Waits};

/// Work with more waits than this is taken to be endless, unless [`Sweep::max_waits`] is set.
const MAX_WAITS: usize = 1000;

/// Runs some work once for each of its waits and each [`Ending`], and checks an invariant each time.
///
/// `build` makes fresh state, and returns two futures: the work, and the check. The work is a
/// handler, or a call such as `app.oneshot(request)`. It runs behind a real `DeadlineLayer`, with a
/// budget of ten minutes. The check is polled once cleanup has ended, and fails by panicking.
///
/// Each run has a runtime of its own, with a paused clock, in which `build` is called. So use a
/// plain `#[test]`, and mocks in place of sockets. A mock must sleep or yield: one that is ready
/// at once is not a wait.
///
/// The waits of tasks that have the work's scope count too, such as those of
/// [`inherit`](crate::inherit) and [`spawn`](crate::spawn).
///
/// # Task-locals
///
/// A shielded handler can move to another task, and leave behind the task-locals of the middleware
/// outside its `DeadlineLayer`. To test for that, give this a call to the whole stack, with that
/// layer in its place. For a bare future, add [`Ending::Drop`].
pub fn cancel_at_every_await<B, W, C>(build: B) -> Sweep<B>
where
    B: FnMut() -> (W, C),
    W: Future + Send + 'static,
    C: Future<Output = ()>,
{
    Sweep {
        build,
        endings: vec![Ending::Expiry, Ending::HangUp, Ending::Shutdown],
        only_wait: None,
        max_waits: None,
        real_time_limit: Duration::from_secs(30),
    }
}

/// A way in which work is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The request is cancelled as its deadline would cancel it. The clock does not jump.
    Expiry,
    /// The caller disconnects.
    HangUp,
    /// The server shuts down.
    Shutdown,
    /// The work is dropped with no cancellation, as by `select!`. It is not tried by default.
    Drop,
}

/// The runs that [`cancel_at_every_await`] is to make.
#[must_use = "a sweep does nothing until it is run"]
pub struct Sweep<B> {
    build: B,
    endings: Vec<Ending>,
    only_wait: Option<usize>,
    max_waits: Option<usize>,
    real_time_limit: Duration,
}

impl<B, W, C> Sweep<B>
where
    B: FnMut() -> (W, C),
    W: Future + Send + 'static,
    C: Future<Output = ()>,
{
    /// Tries `ending` at each wait too.
    pub fn also(mut self, ending: Ending) -> Self {
        self.endings.push(ending);
        self
    }

    /// Makes only the run that a [`Failure`] names. Waits count from 1.
    pub fn replay(self, wait: usize, ending: Ending) -> Self {
        Self { only_wait: Some(wait), endings: vec![ending], ..self }
    }

    /// Tries only the first `waits` waits, for work that never ends.
    ///
    /// Without this, work that waits more than 1,000 times is a failure.
    pub fn max_waits(self, waits: usize) -> Self {
        Self { max_waits: Some(waits), ..self }
    }

    /// Sets how much real time one run may take. The default is 30 s.
    ///
    /// A task that yields in a loop keeps a paused clock from moving, so no other limit ends it.
    pub fn real_time_limit(self, limit: Duration) -> Self {
        Self { real_time_limit: limit, ..self }
    }

    /// Makes the runs, starting with one that is not stopped. Returns how many waits were tried.
    ///
    /// Meanwhile this thread's `tracing` subscriber is replaced by one that follows the spans.
    ///
    /// # Errors
    ///
    /// The first run in which the check or any task panics, or whose cleanup does not end. Work
    /// that never waits is a failure too, because no cancellation of it has been tested.
    ///
    /// # Panics
    ///
    /// Inside a tokio runtime.
    pub fn run(mut self) -> Result<usize, Failure> {
        assert!(
            tokio::runtime::Handle::try_current().is_err(),
            "a sweep makes its own runtimes: run it from a `#[test]`, not a `#[tokio::test]`"
        );
        Waits::follow(|waits| {
            let trial = Trial { waits, real_time_limit: self.real_time_limit };
            let to_try = match (self.only_wait, self.max_waits) {
                (Some(wait), _) => wait..=wait,
                (None, Some(max)) => 1..=trial.count_waits(&mut self.build, max)?.unwrap_or(max),
                (None, None) => {
                    let counted = trial.count_waits(&mut self.build, MAX_WAITS)?;
                    1..=counted.ok_or_else(|| Failure::endless(MAX_WAITS))?
                }
            };
            let mut tried = 0;
            for wait in to_try {
                let mut was_reached = false;
                for &ending in &self.endings {
                    was_reached |= trial.stop_at(&mut self.build, wait, ending)?;
                }
                tried += usize::from(was_reached);
            }
            match self.only_wait {
                Some(wait) if tried == 0 => Err(Failure::unreached(wait)),
                None if tried == 0 => Err(Failure::no_waits()),
                _ => Ok(tried),
            }
        })
    }
}

impl<B> fmt::Debug for Sweep<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sweep").field("endings", &self.endings).finish_non_exhaustive()
    }
}
