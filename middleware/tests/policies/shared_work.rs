//! A shared job belongs to none of its callers, and ends when the last has left.

use std::future::pending;

use futures_util::{FutureExt, future::join_all};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};
use tower_deadline::{
    CancelScope, Cancelled, Cause, Deadline, Tracker, shared::SharedWork, shield, timeout,
    until_cancelled, with_deadline,
};

use crate::support::{Log, ms};

type Caller = (CancelScope, JoinHandle<Result<Result<u32, Cancelled>, Cancelled>>);

struct Fixture {
    jobs: SharedWork<&'static str, u32>,
    tracker: Tracker,
    log: Log,
}

impl Fixture {
    fn new() -> Self {
        Self { jobs: SharedWork::new(ms(1000)), tracker: Tracker::new(), log: Log::new() }
    }

    /// Ten callers, 1 ms apart, of a job that takes 100 ms.
    async fn ten_callers(&self) -> Vec<Caller> {
        let mut callers = Vec::new();
        for _ in 0..10 {
            let (jobs, log, scope) = (self.jobs.clone(), self.log.clone(), self.tracker.scope());
            let job = || async move {
                let slept = until_cancelled(sleep(ms(100))).await;
                log.push(slept.map_or_else(|error| error.cause().as_str(), |()| "finished"));
                42
            };
            let task = tokio::spawn(scope.run(async move { jobs.run("key", job).await }));
            callers.push((scope, task));
            sleep(ms(1)).await;
        }
        callers
    }

    async fn assert_ended_with(&self, ending: &str) {
        self.tracker.drain(ms(1)).await.unwrap();
        assert_eq!((self.log.entries(), self.jobs.running()), (vec![ending], 0));
    }
}

/// Half are cancelled, and half dropped.
async fn leave(callers: Vec<Caller>) {
    for (n, (scope, task)) in callers.into_iter().enumerate() {
        if n % 2 == 0 {
            scope.cancel(Cause::CALLER_GONE)
        } else {
            task.abort()
        }
        assert!(!matches!(task.await, Ok(Ok(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn any_nine_of_ten_may_leave() {
    for stays in 0..10 {
        let fixture = Fixture::new();
        let mut callers = fixture.ten_callers().await;
        let (_, last) = callers.remove(stays);
        leave(callers).await;
        assert_eq!(last.await.unwrap(), Ok(Ok(42)));
        fixture.assert_ended_with("finished").await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_leaving_of_the_tenth_cancels_the_job() {
    for last in 0..10 {
        let fixture = Fixture::new();
        let mut callers = fixture.ten_callers().await;
        callers.swap(last, 9);
        leave(callers).await;
        fixture.assert_ended_with("caller_gone").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_reaches_every_caller_and_the_key_works_again() {
    let jobs = SharedWork::new(ms(1000));
    let job = || sleep(ms(10)).map(|()| panic!("in the job"));
    let callers = vec![jobs.clone(); 10].into_iter();
    let callers = callers.map(|jobs| tokio::spawn(async move { jobs.run("key", job).await }));
    for caller in join_all(callers).await {
        assert_eq!(*caller.unwrap_err().into_panic().downcast::<String>().unwrap(), "in the job");
    }
    assert_eq!(jobs.run("key", || async { 1 }).await, Ok(1));
}

#[tokio::test(start_paused = true)]
async fn the_job_has_its_own_limit_and_not_its_callers() {
    let (jobs, start) = (SharedWork::new(ms(1000)), Instant::now());
    let seen = jobs.run("key", || std::future::ready(Deadline::current()));
    assert_eq!(with_deadline(ms(10), seen).await, Ok(Some(Deadline::after(ms(1000)))));

    assert_eq!(jobs.run("key", pending).await.unwrap_err().cause(), Cause::DEADLINE);
    assert_eq!((start.elapsed(), jobs.running()), (ms(1000), 0));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_job_that_is_still_winding_down_is_not_joined() {
    let jobs = SharedWork::new(ms(1000));
    let old = jobs.run("key", || shield(ms(100), sleep(ms(50))).map(|_| "old"));
    assert!(timeout(ms(10), old).await.is_err());
    assert_eq!(jobs.run("key", || sleep(ms(80)).map(|()| "new")).await, Ok("new"));
}

#[tokio::test(start_paused = true)]
async fn no_job_starts_for_a_caller_that_is_cancelled_or_already_gone() {
    let Fixture { jobs, tracker, log } = Fixture::new();
    let job = |log: Log| {
        move || {
            log.push("started");
            pending()
        }
    };

    let spent = with_deadline(ms(0), jobs.run("key", job(log.clone()))).await;
    assert!(spent.unwrap_err().never_started());
    assert!(tracker.scope().run(jobs.run("key", job(log.clone()))).now_or_never().is_none());
    tracker.drain(ms(1)).await.unwrap();
    assert!(log.entries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn keys_do_not_share_and_results_are_not_cached() {
    let jobs = SharedWork::new(ms(1000));
    let both = tokio::join!(jobs.run("a", || async { 1 }), jobs.run("b", || async { 2 }));
    assert_eq!(both, (Ok(1), Ok(2)));
    assert_eq!(jobs.run("a", || async { 3 }).await, Ok(3));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_runs_to_completion_serves_callers_that_each_wait_less_than_it_takes() {
    let tries = async |jobs: SharedWork<_, _>| {
        let (log, mut results) = (Log::new(), Vec::new());
        for _ in 0..2 {
            let log = log.clone();
            let fill = move || {
                log.push("started");
                sleep(ms(3000)).map(|()| 42)
            };
            results.push(with_deadline(ms(2000), jobs.run("key", fill)).await.ok());
        }
        (results, log.entries().len(), jobs.running())
    };
    assert_eq!(tries(SharedWork::new(ms(5000))).await, (vec![None, None], 2, 0));
    let patient = SharedWork::new(ms(5000)).run_to_completion();
    assert_eq!(tries(patient).await, (vec![None, Some(42)], 1, 0));
}

#[tokio::test(start_paused = true)]
async fn with_no_caller_left_it_ends_by_itself_or_at_its_limit() {
    let mut fixture = Fixture::new();
    fixture.jobs = fixture.jobs.run_to_completion();
    leave(fixture.ten_callers().await).await;
    assert_eq!(fixture.jobs.running(), 1);
    sleep(ms(100)).await;
    fixture.assert_ended_with("finished").await;

    assert!(timeout(ms(10), fixture.jobs.run("key", pending)).await.is_err());
    sleep(ms(980)).await;
    assert_eq!(fixture.jobs.running(), 1);
    sleep(ms(20)).await;
    assert_eq!(fixture.jobs.running(), 0);
}
