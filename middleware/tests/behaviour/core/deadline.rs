//! `Deadline`, and which one is current.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tower_deadline::{Deadline, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn remaining_saturates_at_zero() {
    let deadline = Deadline::after(ms(100));
    assert_eq!(deadline, Deadline::from(Instant::now() + ms(100)));
    sleep(ms(99)).await;
    assert_eq!((deadline.remaining(), deadline.has_passed()), (ms(1), false));
    sleep(ms(1)).await;
    assert!(deadline.has_passed());
    sleep(secs(1)).await;
    assert_eq!(deadline.remaining(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn max_duration_saturates() {
    let budget = timeout(Duration::MAX, async {
        sleep(secs(86_400)).await;
        get_remaining_budget()
    });
    assert!(budget.grace(Duration::MAX).await.unwrap().unwrap() > secs(29 * 365 * 86_400));
}

#[tokio::test(start_paused = true)]
async fn deadline_is_per_future() {
    let read_later = || async {
        sleep(ms(10)).await;
        get_remaining_budget()
    };
    let seen =
        tokio::join!(timeout(ms(50), read_later()), timeout(ms(90), read_later()), read_later());
    assert_eq!(seen, (Ok(Some(ms(40))), Ok(Some(ms(80))), None));
    let spawned = timeout(ms(50), async { tokio::spawn(read_later()).await.unwrap() });
    assert_eq!(spawned.await, Ok(None));
}

#[tokio::test(start_paused = true)]
async fn deadline_is_cleared_after_panic() {
    let panicked =
        AssertUnwindSafe(timeout(secs(1), async { panic!("intentional panic") })).catch_unwind();
    assert!(panicked.await.is_err());
    assert_eq!(Deadline::current(), None);
}
