//! `try_timeout` reports only the expiry of its own limit.

use std::{future::pending, time::Duration};

use tokio::time::{advance, sleep};
use tower_deadline::{CancelScope, Cause, cancelled, shield, timeout, try_timeout, with_deadline};

use crate::support::*;

type Outcome = Result<(), &'static str>;

async fn return_after(delay: u64, outcome: Outcome) -> Outcome {
    sleep(ms(delay)).await;
    outcome
}

async fn return_when_cancelled(outcome: Outcome) -> Outcome {
    cancelled().await;
    outcome
}

fn run_with_limit(work: impl Future<Output = Outcome>) -> impl Future<Output = Outcome> {
    try_timeout(ms(100), "timed out", work)
}

#[tokio::test(start_paused = true)]
async fn result_in_time_is_kept() {
    for delay in [50, 100] {
        assert_eq!(run_with_limit(return_after(delay, Ok(()))).await, Ok(()));
        assert_eq!(run_with_limit(return_after(delay, Err("own"))).await, Err("own"));
    }
    assert_eq!(
        measure_time(run_with_limit(return_after(101, Ok(())))).await,
        (Err("timed out"), ms(100))
    );
}

#[tokio::test(start_paused = true)]
async fn late_ok_is_kept_and_error_replaced() {
    assert_eq!(run_with_limit(return_when_cancelled(Ok(()))).await, Ok(()));
    assert_eq!(run_with_limit(return_when_cancelled(Err("own"))).await, Err("timed out"));
    let overran = run_with_limit(async {
        advance(ms(500)).await;
        Err("own")
    });
    assert_eq!(overran.await, Err("timed out"));
    let graced = try_timeout(ms(100), "timed out", return_after(120, Ok(()))).grace(ms(50));
    assert_eq!(graced.await, Ok(()));
    assert_eq!(
        try_timeout(Duration::ZERO, "timed out", return_after(1, Ok(()))).await,
        Err("timed out")
    );
}

#[tokio::test(start_paused = true)]
async fn outer_cancellation_keeps_result() {
    for outer in [50, 100] {
        assert_eq!(
            with_deadline(ms(outer), run_with_limit(return_when_cancelled(Err("own")))).await,
            Err("own")
        );
    }
    assert_eq!(
        with_deadline(ms(50), run_with_limit(return_after(80, Err("own")))).await,
        Err("own")
    );

    let scope = CancelScope::new();
    scope.cancel(Cause::SHUTDOWN);
    let mut seen = None;
    let _ = scope
        .run(async { seen = Some(run_with_limit(return_when_cancelled(Err("own"))).await) })
        .await;
    assert_eq!(seen, Some(Err("own")));
}

#[tokio::test(start_paused = true)]
async fn pending_work_times_out() {
    assert_eq!(
        measure_time(with_deadline(ms(50), run_with_limit(pending()))).await,
        (Err("timed out"), ms(100))
    );
    let shielded =
        run_with_limit(async { shield(secs(9), return_after(150, Err("own"))).await.unwrap() });
    assert_eq!(measure_time(with_deadline(ms(50), shielded)).await, (Err("timed out"), ms(150)));
}

#[tokio::test(start_paused = true)]
async fn outer_race_is_not_delayed() {
    let (result, elapsed) = measure_time(timeout(ms(50), run_with_limit(pending()))).await;
    assert_eq!((result.unwrap_err().cause(), elapsed), (Cause::DEADLINE, ms(50)));
}
