//! Under any nesting, a future sees the earliest enclosing deadline, and ends by it.

use std::{
    future::pending,
    sync::{Arc, Mutex},
};

use futures_util::{FutureExt, future::BoxFuture};
use proptest::prelude::*;
use tokio::time::{Instant, sleep};
use tower_deadline::{CancelScope, Deadline, spawn, timeout, try_timeout, with_deadline};

use crate::support::*;

/// The current deadline and the expected minimum at each level.
type Seen = Arc<Mutex<Vec<(Option<Deadline>, Deadline)>>>;

fn nest_scopes(
    mut levels: Vec<(u8, u64, u64)>,
    minimum: Deadline,
    seen: Seen,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        seen.lock().unwrap().push((Deadline::current(), minimum));
        let Some((kind, budget, pause)) = levels.pop() else { return pending().await };
        sleep(ms(pause)).await;
        let limit = Deadline::after(ms(budget));
        let inner = nest_scopes(levels, if kind == 4 { minimum } else { minimum.min(limit) }, seen);
        match kind {
            0 => drop(timeout(limit, inner).await),
            1 => drop(try_timeout(limit, (), inner.map(Ok)).await),
            2 => with_deadline(limit, inner).await,
            3 => drop(CancelScope::new().child_until(limit).run(inner).await),
            _ => drop(spawn(inner).await),
        }
    })
}

proptest! {
    #![proptest_config(make_seeded_config(300))]

    #[test]
    fn current_deadline_is_minimum(
        levels in prop::collection::vec((0..5_u8, 0..2000_u64, 0..20_u64), 0..12),
    ) {
        let seen = Seen::default();
        block_on_paused(async {
            let limit = Deadline::after(secs(1));
            let _ = timeout(limit, nest_scopes(levels, limit, seen.clone())).await;
            assert!(Instant::now() <= limit.instant());
        });
        for (current, minimum) in seen.lock().unwrap().iter() {
            prop_assert_eq!(*current, Some(*minimum));
        }
    }
}
