//! The threads of one label: who may have one, and which of them are abandoned.

use std::{
    collections::BTreeMap,
    mem,
    panic::Location,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::{Either, select};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until},
};

use super::{error::Error, threads::Threads};
use crate::{
    CancelScope, Cancelled, Deadline,
    policies::{check_before_start, lock},
    request::wait_in_scope,
    telemetry::policy as telemetry,
};

const DEFAULT_LIMIT: usize = 2;
/// Abandoned work usually ends soon. It counts as hung after this long, or after twice the label's
/// longest run if that is more.
const HUNG_AFTER: Duration = Duration::from_secs(5);

/// Labels are static, so there are few of them, and each lasts as long as the process.
static POOLS: Mutex<BTreeMap<&str, Arc<LabelPool>>> = Mutex::new(BTreeMap::new());

pub(super) struct LabelPool {
    label: &'static str,
    permits: Arc<Semaphore>,
    /// Notified when work is abandoned or the limit changes.
    changed: Notify,
    threads: Arc<Threads>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    limit: usize,
    /// How many permits that are in use must not be returned, because the limit was lowered.
    excess: usize,
    /// The longest that any caller has waited for work that finished.
    longest_run: Duration,
    last_id: u64,
    /// Every thread, with its ledger entry if it is abandoned.
    threads: BTreeMap<u64, Option<Entry>>,
}

struct Entry {
    scope: CancelScope,
    call_site: &'static Location<'static>,
    since: Instant,
}

/// An entry of the [`ledger`](super::ledger).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abandoned {
    /// The label given to [`run`](super::run).
    pub label: &'static str,
    /// How long ago its caller left.
    pub age: Duration,
    /// Where [`run`](super::run) was called.
    pub call_site: &'static Location<'static>,
}

/// The abandoned work whose scope `is_wanted`.
pub(super) fn abandoned(is_wanted: impl Fn(&CancelScope) -> bool) -> Vec<Abandoned> {
    let mut found = Vec::new();
    for (&label, pool) in lock(&POOLS).iter() {
        let state = lock(&pool.state);
        let entries = state.threads.values().flatten().filter(|entry| is_wanted(&entry.scope));
        found.extend(entries.map(|entry| Abandoned {
            label,
            age: entry.since.elapsed(),
            call_site: entry.call_site,
        }));
    }
    found
}

impl LabelPool {
    pub(super) fn of(label: &'static str) -> Arc<Self> {
        let new = || Self {
            label,
            permits: Arc::new(Semaphore::new(DEFAULT_LIMIT)),
            changed: Notify::new(),
            threads: Arc::default(),
            state: Mutex::new(State { limit: DEFAULT_LIMIT, ..State::default() }),
        };
        lock(&POOLS).entry(label).or_insert_with(|| Arc::new(new())).clone()
    }

    pub(super) fn set_limit(&self, limit: usize) {
        let mut state = lock(&self.state);
        let issued = mem::replace(&mut state.limit, limit) + state.excess;
        let surplus = issued.saturating_sub(limit);
        state.excess = surplus - self.permits.forget_permits(surplus);
        drop(state);
        self.permits.add_permits(limit.saturating_sub(issued));
        self.changed.notify_waiters();
    }

    /// Waits in turn for the right to use a thread.
    pub(super) async fn acquire(self: Arc<Self>) -> Result<ThreadPermit, Error> {
        let mut turn = pin!(wait_in_scope(self.permits.clone().acquire_owned()));
        let permit = loop {
            let changed = self.changed.notified();
            let wedged_at = self.refuse_if_wedged()?;
            // A caller with a deadline keeps its place. Nothing else would end the wait of one without.
            if Deadline::current().is_some() {
                break turn.await;
            }
            let may_be_wedged = pin!(async {
                match wedged_at {
                    Some(wedged_at) => sleep_until(wedged_at).await,
                    None => changed.await,
                }
            });
            if let Either::Left((permit, _)) = select(&mut turn, may_be_wedged).await {
                break permit;
            }
        };
        let permit = permit.map_err(Cancelled::record_refusal)?.expect("it is never closed");

        let id = {
            let mut state = lock(&self.state);
            state.last_id += 1;
            let id = state.last_id;
            state.threads.insert(id, None);
            id
        };
        let acquired = ThreadPermit { pool: self, id, permit: Some(permit) };
        check_before_start().await?;
        Ok(acquired)
    }

    /// If every thread is abandoned but not yet hung, returns when they will count as hung.
    fn refuse_if_wedged(&self) -> Result<Option<Instant>, Error> {
        let state = lock(&self.state);
        let abandoned = state.threads.values().flatten().map(|entry| entry.since);
        let latest = (abandoned.clone().count() >= state.limit).then(|| abandoned.max()).flatten();
        let wedged_at = latest.map(|since| since + HUNG_AFTER.max(2 * state.longest_run));
        drop(state);
        if wedged_at.is_none_or(|wedged_at| Instant::now() < wedged_at) {
            return Ok(wedged_at);
        }
        telemetry::wedged(self.label);
        Err(Error::Wedged(self.label))
    }
}

/// Held by a thread until its work has ended.
pub(super) struct ThreadPermit {
    pool: Arc<LabelPool>,
    id: u64,
    permit: Option<OwnedSemaphorePermit>,
}

impl ThreadPermit {
    pub(super) fn label(&self) -> &'static str {
        self.pool.label
    }

    pub(super) fn threads(&self) -> Arc<Threads> {
        self.pool.threads.clone()
    }

    pub(super) fn abandon_on_drop(
        &self,
        scope: CancelScope,
        call_site: &'static Location<'static>,
    ) -> AbandonOnDrop {
        AbandonOnDrop {
            pool: self.pool.clone(),
            id: self.id,
            scope: Some(scope),
            call_site,
            started: Instant::now(),
        }
    }
}

impl Drop for ThreadPermit {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        let entry = state.threads.remove(&self.id).flatten();
        if let Some(permit) = self.permit.take_if(|_| state.excess > 0) {
            state.excess -= 1;
            permit.forget();
        }
        drop(state);
        if let Some(Entry { call_site, since, .. }) = entry {
            telemetry::abandoned_completed(self.label(), call_site, since.elapsed());
        }
    }
}

/// Held by the caller while the work runs. Dropping it abandons the work, if that is still running.
pub(super) struct AbandonOnDrop {
    pool: Arc<LabelPool>,
    id: u64,
    /// `None` once it has the result.
    scope: Option<CancelScope>,
    started: Instant,
    call_site: &'static Location<'static>,
}

impl AbandonOnDrop {
    pub(super) fn finish(mut self) {
        self.scope = None;
        let mut state = lock(&self.pool.state);
        state.longest_run = state.longest_run.max(self.started.elapsed());
    }
}

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        let Some(scope) = self.scope.take() else { return };
        let mut state = lock(&self.pool.state);
        let Some(thread) = state.threads.get_mut(&self.id) else { return };
        *thread = Some(Entry { scope, call_site: self.call_site, since: Instant::now() });
        drop(state);
        telemetry::abandoned(self.pool.label, self.call_site);
        self.pool.changed.notify_waiters();
    }
}
