//! What a pool's round trips and logins take, and whether its callers have that much time.

use std::{sync::Mutex, time::Duration};

use crate::{Deadline, lock::lock};

/// TCP, TLS and SCRAM, until a login has been measured.
const LOGIN_ROUND_TRIPS: u32 = 5;
/// With the decay, this lets a call that had no deadline be forgotten.
const MAX_RECORDED_BUDGET: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Latency(Mutex<Measurements>);

#[derive(Default)]
struct Measurements {
    round_trip: Option<Duration>,
    login: Option<Duration>,
    /// The longest recent budget.
    max_budget: Duration,
}

impl Latency {
    /// Records a wait that included at least one round trip.
    pub(super) fn record_round_trip(&self, duration: Duration) {
        let round_trip = &mut lock(&self.0).round_trip;
        *round_trip = Some(round_trip.map_or(duration, |shortest| shortest.min(duration)));
    }

    pub(super) fn record_login(&self, duration: Duration) {
        lock(&self.0).login = Some(duration);
    }

    pub(super) fn record_current_budget(&self) {
        let budget = Deadline::current().map_or(Duration::MAX, |deadline| deadline.remaining());
        let max_budget = &mut lock(&self.0).max_budget;
        *max_budget = budget.min(MAX_RECORDED_BUDGET).max(*max_budget * 15 / 16);
    }

    pub(super) fn get_round_trip(&self) -> Duration {
        lock(&self.0).round_trip.unwrap_or_default()
    }

    pub(super) fn get_login_time(&self) -> Duration {
        let login = lock(&self.0).login;
        login.unwrap_or_else(|| LOGIN_ROUND_TRIPS * self.get_round_trip())
    }

    /// Whether some caller has the time to replace a closed connection. sqlx logs in on its time.
    pub(super) fn can_afford_login(&self) -> bool {
        let login = LOGIN_ROUND_TRIPS * self.get_round_trip();
        lock(&self.0).max_budget > login
    }
}
