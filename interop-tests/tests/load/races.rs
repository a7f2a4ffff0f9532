//! Completion, expiry and cancellation, all aimed at the same moment, on two workers.

use std::{io, time::Duration};

use fastrand::Rng;
use futures_util::{future::try_join_all, stream};
use tokio::{
    sync::mpsc,
    task::yield_now,
    time::{Instant, sleep},
};
use tonic::Code;
use tower_deadline::{CancelScope, Cause, check, scope, spawn, timeout, until_cancelled};
use tower_deadline_interop::PATIENCE;

use crate::{
    harness::{Baseline, metric, on_two_workers, size},
    in_process::{Tally, call, layered, reply},
};

/// Few enough that a timer fires close to its time.
const AT_ONCE: usize = 50;

/// A wait that ends on a timer's tick, as an expiry does, or between two ticks.
#[derive(Clone, Copy)]
struct Delay {
    span: Duration,
    is_on_a_tick: bool,
}

impl Delay {
    fn new(rng: &mut Rng) -> Self {
        Self { span: Duration::from_micros(rng.u64(..1500)), is_on_a_tick: rng.u8(..4) > 0 }
    }

    async fn pass(self) {
        let start = Instant::now();
        if self.is_on_a_tick {
            sleep(self.span).await;
        }
        while start.elapsed() < self.span {
            yield_now().await;
        }
    }
}

/// Runs `race` for each seed, and counts the outcomes that it names.
async fn run_races<F>(race: fn(Rng) -> F, must_occur: &[&str]) -> Tally
where
    F: Future<Output = &'static str> + Send + 'static,
{
    let (races, outcomes) = (size(10_000, 1_000_000), Tally::default());
    let (baseline, start) = (Baseline::now(), Instant::now());
    let lanes = (0..AT_ONCE).map(|lane| {
        let outcomes = outcomes.clone();
        tokio::spawn(async move {
            for seed in (lane..races).step_by(AT_ONCE) {
                let race = tokio::time::timeout(PATIENCE, race(Rng::with_seed(seed as u64)));
                outcomes.add(race.await.unwrap_or_else(|_| panic!("race {seed} never ended")));
            }
        })
    });
    try_join_all(lanes).await.unwrap();
    println!("{races} races in {:.1?}: {:?}", start.elapsed(), outcomes.all());
    assert!(must_occur.iter().all(|outcome| outcomes.count(outcome) > 0), "{:?}", outcomes.all());
    baseline.everything_returns().await;
    outcomes
}

async fn race_a_timeout(mut rng: Rng) -> &'static str {
    let [finish, limit, cancel] = [(); 3].map(|()| Delay::new(&mut rng));
    let (outer, drops, finalizers) = (CancelScope::root(), Tally::default(), Tally::default());
    let (guard, finalized, is_aware) = (drops.on_drop(), finalizers.clone(), rng.bool());
    let (finished, mut has_finalized) = mpsc::channel::<()>(1);

    let canceller = outer.clone();
    let canceller = tokio::spawn(async move {
        cancel.pass().await;
        canceller.cancel(Cause::SUPERSEDED);
    });
    let (mut inner, opened) = (None, Tally::default());
    let work = async {
        let _guard = guard;
        inner = Some(CancelScope::new());
        let (opened, finish, is_aware) = (opened.clone(), finish, is_aware);
        let result = scope::run(move |scope| async move {
            opened.add("finalizer");
            scope.defer("release", async move |_| {
                yield_now().await;
                finalized.add("finalizer");
                drop(finished);
                Ok(())
            });
            match is_aware {
                true => until_cancelled(finish.pass()).await?,
                false => finish.pass().await,
            }
            Ok::<_, io::Error>(())
        });
        result.await.is_ok()
    };
    let raced = outer.child_until(limit.span);
    let result = raced.run(timeout(PATIENCE, work)).await.and_then(|inner| inner);
    canceller.await.unwrap();
    has_finalized.recv().await;

    assert_eq!(finalizers.all(), opened.all());
    let [(seen_on_drop, 1)] = drops.all()[..] else { panic!("dropped as {:?}", drops.all()) };
    match result {
        Ok(is_whole) => {
            assert!(is_whole, "a cancellation hid in an Ok");
            "finished"
        }
        Err(cancelled) => {
            let cause = cancelled.cause();
            assert_eq!(seen_on_drop, cause.as_str());
            assert_eq!(inner.expect("the work is polled at least once").cause(), Some(cause));
            cause.as_str()
        }
    }
}

#[test]
fn a_timeout_has_one_result_one_cause_and_one_cleanup() {
    on_two_workers(async {
        run_races(race_a_timeout, &["finished", "deadline", "superseded"]).await;
    });
}

/// A stream whose producer, on another task, stops quietly when it is cancelled.
async fn race_a_stream(mut rng: Rng) -> &'static str {
    const MESSAGES: usize = 2;
    let [last_message, budget, hang_up] = [(); 3].map(|()| Delay::new(&mut rng));
    let handler = async move || {
        let (sender, mut receiver) = mpsc::channel(MESSAGES);
        spawn(async move {
            let _ = sender.try_send(());
            last_message.pass().await;
            let _ = check().map(|()| sender.try_send(()));
        });
        reply(stream::poll_fn(move |cx| receiver.poll_recv(cx)))
    };
    tokio::select! {
        biased;
        ending = call(layered(handler), budget.span) => match ending {
            (Code::Ok, MESSAGES) => "finished",
            (Code::DeadlineExceeded, _) => "expired",
            wrong => panic!("the call ended as {wrong:?}"),
        },
        () = hang_up.pass() => "hung up",
    }
}

#[test]
fn a_stream_is_whole_or_fails_and_its_cancellation_is_counted_once() {
    on_two_workers(async {
        let before = metric("deadline.cancellations");
        let outcomes = run_races(race_a_stream, &["finished", "expired", "hung up"]).await;
        let counted = (metric("deadline.cancellations") - before) as usize;
        let failed = outcomes.count("expired") + outcomes.count("hung up");
        // A deadline can also pass between a whole reply's last check and its report.
        let ties = 5 + outcomes.count("finished") / 20;
        assert!((failed..=failed + ties).contains(&counted), "{counted} for {failed}");
    });
}
