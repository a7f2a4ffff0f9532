//! The rate limit.

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use super::{DEFAULT_MAX_WAITING, Quota, Refused, wait::wait};
use crate::{Deadline, lock::lock, policies::check_before_start};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A rate limit that knows each caller's turn on arrival. Clones share it.
///
/// A caller whose turn would come too late is refused at once and spends no token. The turn of
/// one that leaves while waiting goes to the next to arrive.
///
/// ```
/// # async fn example() -> Result<(), tower_deadline::admission::Refused> {
/// use tower_deadline::admission::{Quota, RateLimiter};
///
/// let partner_api = RateLimiter::new(Quota::per_second(50.try_into().unwrap()));
/// partner_api.acquire().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RateLimiter {
    turns: Arc<Mutex<Turns>>,
    max_waiting: usize,
}

impl RateLimiter {
    /// A limit of `quota`, whose burst is available at once.
    #[must_use]
    pub fn new(quota: Quota) -> Self {
        let turns = Turns {
            quota,
            full_at: 0,
            start: Instant::now(),
            vacated: BTreeSet::new(),
            waiting: 0,
        };
        Self { turns: Arc::new(Mutex::new(turns)), max_waiting: DEFAULT_MAX_WAITING }
    }

    /// How many calls may wait before the next is refused: 1,024 unless set.
    #[must_use]
    pub fn max_waiting(self, max_waiting: usize) -> Self {
        Self { max_waiting, ..self }
    }

    /// Waits for this caller's turn.
    ///
    /// # Errors
    ///
    /// See [`Refused`].
    ///
    /// # Cancel safety
    ///
    /// Dropping it gives up its turn, which a later caller may take.
    pub async fn acquire(&self) -> Result<(), Refused> {
        self.wait_for_turn().await.inspect_err(Refused::report)
    }

    async fn wait_for_turn(&self) -> Result<(), Refused> {
        check_before_start().await?;
        let Some(at) = lock(&self.turns).book(self.max_waiting)? else { return Ok(()) };
        let mut booking = Booking { turns: &self.turns, unused: Some(at) };
        wait(sleep_until(at)).await?;
        booking.unused = None;
        Ok(())
    }
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waiting = lock(&self.turns).waiting;
        f.debug_struct("RateLimiter").field("waiting", &waiting).finish_non_exhaustive()
    }
}

struct Turns {
    quota: Quota,
    start: Instant,
    /// When every token spent so far will have been replaced, in nanoseconds since `start`.
    full_at: u128,
    /// Turns whose token is spent, but whose caller has left.
    vacated: BTreeSet<Instant>,
    waiting: usize,
}

impl Turns {
    /// Books the earliest turn. `None` if that is now.
    fn book(&mut self, max_waiting: usize) -> Result<Option<Instant>, Refused> {
        let now = Instant::now();
        self.vacated = self.vacated.split_off(&now);
        let turn = self.vacated.first().copied().unwrap_or_else(|| self.next_token(now));
        if turn == now {
            self.take(turn);
            return Ok(None);
        }
        if let Some(deadline) = Deadline::current().filter(|it| it.instant() <= turn) {
            let (remaining, needed) = (deadline.instant() - now, turn - now);
            return Err(Refused::TooLittleTime { remaining, needed });
        }
        if self.waiting >= max_waiting {
            return Err(Refused::QueueFull);
        }
        self.take(turn);
        self.waiting += 1;
        Ok(Some(turn))
    }

    /// The earliest time, from `now` on, at which the bucket holds a token.
    fn next_token(&self, now: Instant) -> Instant {
        let Quota { period, burst } = self.quota;
        let due = self.full_at.saturating_sub(period.as_nanos() * u128::from(burst.get() - 1));
        let wait = due.saturating_sub((now - self.start).as_nanos());
        // A century stands for any longer wait, which an `Instant` might not hold.
        now + u64::try_from(wait).map_or(CENTURY, Duration::from_nanos).min(CENTURY)
    }

    fn take(&mut self, turn: Instant) {
        if !self.vacated.remove(&turn) {
            let from = self.full_at.max((turn - self.start).as_nanos());
            self.full_at = from + self.quota.period.as_nanos();
        }
    }
}

struct Booking<'a> {
    turns: &'a Mutex<Turns>,
    unused: Option<Instant>,
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        let mut turns = lock(self.turns);
        turns.waiting -= 1;
        turns.vacated.extend(self.unused);
    }
}
