//! One job for many callers, which belongs to none of them.
//!
//! If the first caller of a cache fill runs it, its deadline or its hang-up fails everyone who
//! joined. Here the job has a task and a limit of its own, and each caller leaves on its own.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! use std::time::Duration;
//! use tower_deadline::{shared::SharedWork, timeout};
//!
//! async fn fetch_price() -> u32 {
//!     tokio::time::sleep(Duration::from_secs(1)).await;
//!     42
//! }
//!
//! let fills = SharedWork::new(Duration::from_secs(5));
//! let hasty = timeout(Duration::from_millis(10), fills.run("tea", fetch_price));
//! let (hasty, patient) = tokio::join!(hasty, fills.run("tea", fetch_price));
//! assert!(hasty.is_err());
//! assert_eq!(patient, Ok(42));
//! # }
//! ```

mod table;

use std::{
    convert::Infallible,
    fmt,
    hash::Hash,
    panic::{AssertUnwindSafe, resume_unwind},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{Either, select},
};
use tokio::sync::{oneshot, watch};

use self::table::{Listing, Table};
use super::{check_before_start, panic_message};
use crate::{
    CancelScope, Cancelled, Cause, detach, request::wait_in_scope, telemetry::policy as telemetry,
};

/// The jobs that are running, by key. Clones share them.
///
/// It is not a cache: a job is forgotten as it ends. For work that can fail, make `V` a `Result`
/// whose error can be cloned.
pub struct SharedWork<K, V> {
    table: Arc<Table<K, Job<V>>>,
    limit: Duration,
    runs_to_completion: bool,
}

/// A job's result, or the message of its panic.
type Ending<V> = Result<Result<V, Cancelled>, String>;

/// What the table keeps of a job. Dropping it cancels the job.
struct Job<V> {
    ending: watch::Receiver<Option<Ending<V>>>,
    _is_wanted: oneshot::Sender<Infallible>,
}

impl<K, V> SharedWork<K, V>
where
    K: Hash + Eq + Clone + Send + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Each job may run for `limit`, whatever the deadlines of its callers.
    #[must_use]
    pub fn new(limit: Duration) -> Self {
        Self { table: Arc::new(Table::new()), limit, runs_to_completion: false }
    }

    /// Lets a job go on after its last caller has left, until it ends or its limit passes.
    ///
    /// Use it for a job that is worth finishing anyway, such as a cache fill that takes longer
    /// than any one caller will wait. A later caller joins the job that is still running. Callers
    /// that leave then no longer bound the number of jobs, which is one for each key in use.
    #[must_use]
    pub fn run_to_completion(self) -> Self {
        Self { runs_to_completion: true, ..self }
    }

    /// Waits for the job that is running under `key`, or starts `job` if there is none.
    ///
    /// `job` is called on a [detached](detach) task, in the first caller's trace. When the last
    /// caller leaves it is cancelled with [`Cause::CALLER_GONE`], and the key is free at once,
    /// even if the old job still has a shield to finish. To let it go on, see
    /// [`run_to_completion`](Self::run_to_completion).
    ///
    /// # Errors
    ///
    /// This caller's cancellation, or the expiry of the job's limit.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime. If the job panics, so does every caller, with the same message.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe: dropping it is leaving, which affects no other caller.
    pub async fn run<F>(
        &self,
        key: K,
        job: impl FnOnce() -> F + Send + 'static,
    ) -> Result<V, Cancelled>
    where
        F: Future<Output = V> + Send + 'static,
    {
        check_before_start().await?;
        let new = || {
            let ((publish, ending), (_is_wanted, deserted)) =
                (watch::channel(None), oneshot::channel());
            (Job { ending, _is_wanted }, (publish, deserted))
        };
        let (waiter, mut ending, started) = self.table.join(key, new, |job| job.ending.clone());
        telemetry::shared_job_joined(started.is_some());
        match started {
            Some((listing, (publish, deserted))) => {
                // A job that waits for itself never loses its last waiter.
                let own_waiter = self.runs_to_completion.then(|| waiter.clone());
                let job = drive(job, listing, deserted, publish).map(|()| drop(own_waiter));
                drop(detach(self.limit, job));
            }
            None => drop(job),
        }

        let ended = async { ending.wait_for(Option::is_some).await.ok()?.clone() };
        match wait_in_scope(ended).await? {
            Some(Ok(result)) => result,
            Some(Err(message)) => resume_unwind(Box::new(message)),
            // The job's runtime has ended.
            None => Err(Cancelled::new(Cause::SHUTDOWN)),
        }
    }

    /// How many jobs are running that a new caller would join.
    #[must_use]
    pub fn running(&self) -> usize {
        self.table.len()
    }
}

async fn drive<K: Hash + Eq, V, F: Future<Output = V>>(
    job: impl FnOnce() -> F,
    listing: Listing<K, Job<V>>,
    deserted: oneshot::Receiver<Infallible>,
    publish: watch::Sender<Option<Ending<V>>>,
) {
    let scope = CancelScope::new();
    let work = scope.run(async {
        check_before_start().await?;
        Ok(job().await)
    });
    let work = pin!(AssertUnwindSafe(work).catch_unwind());
    let ending = match select(deserted, work).await {
        Either::Left((_, work)) => {
            telemetry::shared_job_deserted();
            scope.cancel(Cause::CALLER_GONE);
            work.await
        }
        Either::Right((ending, _)) => ending,
    };
    // First, so that a caller who has heard the ending can never hear it again.
    drop(listing);
    let ending = ending.map(|raced| raced?).map_err(|panic| panic_message(&panic).to_owned());
    publish.send_replace(Some(ending));
}

impl<K, V> Clone for SharedWork<K, V> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), ..*self }
    }
}

impl<K, V> fmt::Debug for SharedWork<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedWork").field("limit", &self.limit).finish_non_exhaustive()
    }
}
