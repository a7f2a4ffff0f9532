//! Reading a scope's cancellation changes no result.

use tokio::time::sleep;
use tower_deadline::{inherit_fn, shield, spawn, timeout, with_deadline};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn getter_keeps_late_value() {
    for (name, is_cancelled) in GETTERS {
        let result = timeout(ms(100), async {
            shield(secs(9), sleep(ms(200))).await.unwrap();
            is_cancelled()
        });
        assert_eq!(result.await, Ok(true), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn getter_on_other_thread_keeps_late_value() {
    for (name, is_cancelled) in GETTERS {
        let result = timeout(ms(100), async {
            let read_cause = inherit_fn(is_cancelled);
            shield(secs(9), sleep(ms(200))).await.unwrap();
            std::thread::spawn(read_cause).join().unwrap()
        });
        assert_eq!(result.await, Ok(true), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn getter_in_spawned_task_keeps_late_value() {
    for (name, is_cancelled) in GETTERS {
        let commit = async move {
            shield(secs(9), sleep(ms(200))).await.unwrap();
            is_cancelled()
        };
        let result = with_deadline(ms(100), async { spawn(commit).await.unwrap() });
        assert_eq!(result.await, Ok(true), "{name}");
    }
}
