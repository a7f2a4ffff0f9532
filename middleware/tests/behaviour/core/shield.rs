//! `shield` finishes its future, within its limit and the ceiling.

use std::{future::pending, pin::pin};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::sleep;
use tower_deadline::{Cause, Tracker, cancelled, shield, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn replaces_deadline_and_hides_cause() {
    let inside = shield(secs(5), async {
        sleep(secs(2)).await;
        (get_remaining_budget(), Cause::current())
    });
    sleep(secs(60)).await;
    assert_eq!(timeout(secs(1), inside).await, Ok(Ok((Some(secs(3)), None))));
}

#[tokio::test(start_paused = true)]
async fn cleanup_has_own_budget() {
    let log = Log::default();
    let holding_a_lock = timeout(ms(100), async {
        cancelled().await;
        shield(secs(1), log.push_after(ms(50), "unlocked")).await
    });
    let (result, elapsed) = measure_time(holding_a_lock).await;
    assert_eq!((result.is_err(), elapsed), (true, ms(150)));
    assert_eq!(log.entries(), ["unlocked"]);
}

#[tokio::test(start_paused = true)]
async fn own_and_inner_limits_fire() {
    let (result, elapsed) =
        measure_time(timeout(ms(10), shield(ms(100), pending::<()>()).label("own"))).await;
    assert_eq!((result.unwrap().unwrap_err().label(), elapsed), (Some("own"), ms(100)));

    let inner = shield(secs(9), async { timeout(ms(100), pending::<()>()).label("inner").await });
    let (result, elapsed) = measure_time(timeout(ms(10), inner)).await;
    assert_eq!((result.unwrap().unwrap().unwrap_err().label(), elapsed), (Some("inner"), ms(100)));
}

#[tokio::test(start_paused = true)]
async fn siblings_run_until_shield_ends() {
    let log = Log::default();
    let siblings = async {
        let commit = shield(secs(9), log.push_after(ms(200), "committed"));
        tokio::join!(commit, log.push_after(ms(150), "sibling"), log.pend_forever::<()>())
    };
    assert_eq!(measure_time(timeout(ms(100), timeout(secs(9), siblings))).await.1, ms(200));
    assert_eq!(log.entries(), ["sibling", "committed", "dropped: deadline"]);
}

#[tokio::test(start_paused = true)]
async fn race_waits_for_unpolled_shield() {
    let log = Log::default();
    let nested = |delay| timeout(secs(9), shield(secs(9), log.push_after(ms(delay), "committed")));
    let commits: FuturesUnordered<_> = [200, 300].into_iter().map(nested).collect();
    assert_eq!(measure_time(timeout(ms(100), commits.count())).await, (Ok(2), ms(300)));
}

#[tokio::test(start_paused = true)]
async fn dropped_shield_finishes_on_task() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let failure = async {
        sleep(ms(10)).await;
        Err::<(), _>(tower_deadline::Cancelled::new(Cause::SUPERSEDED))
    };
    let both =
        async { tokio::try_join!(shield(secs(9), log.push_after(ms(200), "committed")), failure) };
    assert_eq!(measure_time(tracker.scope().run(both)).await.1, ms(10));
    assert_eq!(tracker.remaining().tasks, 1);
    assert_eq!(measure_time(tracker.drain(secs(60))).await, (Ok(()), ms(190)));
    assert_eq!(log.entries(), ["committed"]);
}

#[tokio::test(start_paused = true)]
async fn unstarted_shield_never_runs() {
    let log = Log::default();
    drop(shield(secs(9), log.push_after(ms(1), "ran")));
    sleep(secs(1)).await;
    assert!(log.entries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn chain_ends_at_ceiling() {
    let chain = timeout(secs(1), async {
        loop {
            let _ = shield(secs(10), sleep(secs(7))).await;
        }
    });
    assert_eq!(measure_time(chain).await.1, secs(31));
    let long = timeout(secs(1), shield(secs(90), async { sleep(secs(60)).await }));
    assert_eq!(measure_time(long).await, (Ok(Ok(())), secs(60)));
}

#[tokio::test(start_paused = true)]
async fn stalled_shield_ends_at_limit() {
    let parked = timeout(secs(1), async {
        let mut shield = pin!(shield(secs(5), pending::<()>()));
        assert!(poll_once(shield.as_mut()).is_pending());
        pending::<()>().await;
    });
    assert_eq!(measure_time(parked).await.1, secs(5));
}

#[tokio::test(start_paused = true)]
async fn panicked_shield_is_not_resumed() {
    let tracker = Tracker::new();
    let task = tokio::spawn(tracker.scope().run(shield(secs(1), async {
        sleep(ms(1)).await;
        panic!("intentional panic")
    })));
    assert!(task.await.unwrap_err().is_panic());
    assert!(tracker.remaining().is_empty());
}
