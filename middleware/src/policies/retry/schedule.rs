//! Decides whether there is a next attempt, and when.

use std::{
    future::poll_fn,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    task::coop,
    time::{sleep_until, timeout_at},
};

use super::{Throttle, attempts::Verdict};
use crate::{
    Cancelled, Deadline,
    policies::is_cancelled,
    policies::{coming_expiry, may_start},
    request::wait_in_scope,
    telemetry::retry as telemetry,
};

/// gRPC's cap on the attempts of one call. It also bounds how many hedges run at once.
pub(super) const MAX_ATTEMPTS: u32 = 5;

/// One tick of tokio's timer, and the least that a header in milliseconds can carry.
pub(super) const MIN_ATTEMPT: Duration = Duration::from_millis(1);

const EXHAUSTED: &str = "exhausted";

/// An attempt that is about to be made.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    /// How many attempts were made before it, resent ones included.
    pub(super) index: usize,
    /// How many attempts that count were made before it.
    #[cfg_attr(not(feature = "tonic"), allow(dead_code, reason = "only gRPC sends it"))]
    pub(super) previous: u32,
    /// `None` for the first attempt and a resent one, which wait for nothing.
    backoff: Option<Backoff>,
}

#[derive(Clone, Copy)]
struct Backoff {
    pause: Duration,
    ends: Deadline,
    is_pushback: bool,
}

impl Backoff {
    fn new(pause: Duration, is_pushback: bool) -> Self {
        Self { pause, ends: Deadline::after(pause), is_pushback }
    }
}

pub(super) struct Schedule<'a> {
    is_hedged: bool,
    min_attempt: Duration,
    throttle: Option<&'a Throttle>,
    made: usize,
    counted: u32,
    resends: u32,
    /// How many retries the throttle has allowed.
    acquired_retries: u32,
    /// The wait for the next attempt that counts, if one is planned.
    backoff: Option<Backoff>,
    /// Why none will be planned.
    ended_by: Option<&'static str>,
}

impl<'a> Schedule<'a> {
    pub(super) fn new(
        is_hedged: bool,
        min_attempt: Duration,
        throttle: Option<&'a Throttle>,
    ) -> Self {
        Self {
            is_hedged,
            min_attempt,
            throttle,
            made: 0,
            counted: 0,
            resends: 0,
            acquired_retries: 0,
            backoff: None,
            ended_by: None,
        }
    }

    pub(super) fn is_hedged(&self) -> bool {
        self.is_hedged
    }

    /// Refuses a call whose first attempt cannot fit.
    pub(super) fn may_begin(&self) -> Result<(), Cancelled> {
        may_start()?;
        if self.fits(Duration::ZERO, None) { Ok(()) } else { coming_expiry().map_or(Ok(()), Err) }
    }

    pub(super) fn first_turn(&self) -> Turn {
        Turn { index: 0, previous: 0, backoff: None }
    }

    /// Records that `turn` has begun. A hedge's pause counts from now.
    pub(super) fn started(&mut self, turn: Turn, pause: impl FnOnce() -> Option<Duration>) {
        telemetry::attempt(turn.index, turn.backoff.map_or(Duration::ZERO, |it| it.pause));
        self.made = self.made.saturating_add(1);
        if turn.index > 0 && turn.backoff.is_none() {
            self.resends -= 1;
            // Otherwise a call that waited for a connection would send its next hedge at once.
            if let Some(hedge) = self.backoff.as_mut().filter(|hedge| !hedge.is_pushback) {
                *hedge = Backoff::new(hedge.pause, false);
            }
            return;
        }
        self.counted = self.counted.saturating_add(1);
        self.backoff = None;
        if self.is_hedged {
            self.plan(pause().filter(|_| self.counted < MAX_ATTEMPTS), false);
        }
    }

    /// Tells the throttle of a verdict. A refusal or a cancellation is not the dependency's failure.
    pub(super) fn count(&self, verdict: Verdict, is_real: bool) {
        match (verdict, self.throttle) {
            (Verdict::Succeeded, Some(throttle)) => throttle.record_success(),
            (Verdict::Retry { .. } | Verdict::Stop { .. }, Some(throttle)) if is_real => {
                throttle.record_failure();
            }
            _ => {}
        }
    }

    /// Plans a retry or, for a hedged call, brings the next hedge forward.
    pub(super) fn failed(
        &mut self,
        pushback: Option<Duration>,
        pause: impl FnOnce() -> Option<Duration>,
    ) {
        if !self.is_hedged {
            return self.plan(pause(), pushback.is_some());
        }
        let new = Backoff::new(pushback.unwrap_or_default(), pushback.is_some());
        // One attempt's failure does not shorten the pushback that another was given.
        self.backoff =
            self.backoff.map(|old| if old.is_pushback && old.ends > new.ends { old } else { new });
    }

    fn plan(&mut self, pause: Option<Duration>, is_pushback: bool) {
        match pause {
            Some(pause) => self.backoff = Some(Backoff::new(pause, is_pushback)),
            None => self.ended_by = Some(EXHAUSTED),
        }
    }

    pub(super) fn resend(&mut self) {
        self.resends += 1;
    }

    /// No more attempts start.
    pub(super) fn abandon(&mut self, reason: &'static str) {
        (self.backoff, self.resends, self.ended_by) = (None, 0, Some(reason));
    }

    /// The attempt to wait for, if any.
    ///
    /// While none is in flight, the caller is waiting only for this one, so it is given up at once
    /// if it could not start. A hedge is not judged until it is due: a failure may bring it forward.
    pub(super) fn next_turn(&mut self, is_idle: bool, deadline: Option<Deadline>) -> Option<Turn> {
        let turn = match self.resends {
            0 => Turn { index: self.made, previous: self.counted, backoff: Some(self.backoff?) },
            _ => Turn { index: self.made, previous: self.counted - 1, backoff: None },
        };
        if is_idle { self.allow(turn, deadline, true) } else { Some(turn) }
    }

    /// Waits out `turn`'s backoff, and then for readiness. `None` if it must not start after all.
    pub(super) async fn wait_for(
        &mut self,
        turn: Turn,
        deadline: Option<Deadline>,
        poll_ready: impl FnMut(&mut Context<'_>) -> Poll<bool>,
    ) -> Option<Turn> {
        let wait = async {
            match turn.backoff.filter(|backoff| !backoff.pause.is_zero()) {
                Some(backoff) => sleep_until(backoff.ends.instant()).await,
                // Attempts that fail at once, with no pause, must still let other tasks run.
                None => coop::consume_budget().await,
            }
            match deadline {
                Some(deadline) => timeout_at(deadline.instant(), poll_fn(poll_ready)).await.ok(),
                None => Some(poll_fn(poll_ready).await),
            }
        };
        let reason = match wait_in_scope(wait).await {
            // gRPC asks the throttle about a retry before its backoff, and about a hedge after.
            Ok(Some(true)) => return self.allow(turn, deadline, self.is_hedged),
            Ok(Some(false)) => "not_ready",
            Ok(None) => "too_little_time",
            Err(_) => "cancelled",
        };
        self.abandon(reason);
        None
    }

    fn allow(
        &mut self,
        turn: Turn,
        deadline: Option<Deadline>,
        may_throttle: bool,
    ) -> Option<Turn> {
        let wait = turn.backoff.map(|backoff| backoff.ends.remaining());
        let reason = if is_cancelled() {
            "cancelled"
        } else if !self.fits(wait.unwrap_or_default(), deadline) {
            "too_little_time"
        } else if may_throttle && turn.backoff.is_some() && !self.try_acquire_retry(turn) {
            "throttled"
        } else {
            return Some(turn);
        };
        self.abandon(reason);
        None
    }

    fn try_acquire_retry(&mut self, turn: Turn) -> bool {
        // A hedge is checked twice if no attempt is in flight: before its pause and after it.
        let is_acquired = self.acquired_retries == turn.previous;
        let is_allowed =
            self.throttle.is_none_or(|throttle| throttle.try_acquire_retry(is_acquired));
        if is_allowed {
            self.acquired_retries = turn.previous;
        }
        is_allowed
    }

    fn fits(&self, wait: Duration, deadline: Option<Deadline>) -> bool {
        let needed = wait.saturating_add(self.min_attempt);
        Deadline::current().into_iter().chain(deadline).all(|it| it.remaining() >= needed)
    }

    /// Tells the throttle that the call ended with a response that is not retried.
    pub(super) fn report_response(&self) {
        if let Some(throttle) = self.throttle.filter(|_| self.acquired_retries > 0) {
            throttle.record_recovery(self.acquired_retries);
        }
    }

    pub(super) fn report_giving_up(&self) {
        let reason = self.ended_by.unwrap_or(EXHAUSTED);
        if let Some(throttle) = self.throttle.filter(|_| reason == EXHAUSTED) {
            throttle.record_exhaustion();
        }
        telemetry::gave_up(self.made, reason);
    }
}
