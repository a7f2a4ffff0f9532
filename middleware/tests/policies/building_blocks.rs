//! The parts of `CancelScope` that exist for writing policies.

use std::future::pending;

use tokio::time::{Instant, sleep};
use tower_deadline::{CancelScope, Cause, timeout};

use crate::support::ms;

#[tokio::test(start_paused = true)]
async fn a_peek_sees_the_expiry_and_keeps_the_late_value() {
    let peeked = timeout(ms(0), async { CancelScope::new().peek().map(|it| it.cause()) });
    assert_eq!(peeked.await, Ok(Some(Cause::DEADLINE)));
    assert!(timeout(ms(0), async { CancelScope::new().check() }).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn outer_races_wait_for_the_grace_of_a_run() {
    let work = async { CancelScope::new().run(sleep(ms(30))).grace(ms(50)).await };
    assert_eq!(timeout(ms(10), work).await, Ok(Ok(())));
}

#[tokio::test(start_paused = true)]
async fn a_shielded_child_ends_only_at_its_own_limit() {
    let (start, parent) = (Instant::now(), CancelScope::root().child_until(ms(5)));
    parent.cancel(Cause::REQUESTED);
    let child = parent.shielded_child(ms(60_000));

    assert!(parent.contains(&child));
    assert_eq!(child.run(pending::<()>()).await.unwrap_err().cause(), Cause::DEADLINE);
    assert_eq!(start.elapsed(), ms(60_000));
}
