//! Keeps tokio's paused clock from jumping to a deadline while a quick closure runs.

use std::{convert::Infallible, sync::mpsc, time::Duration};

use tokio::{task::spawn_blocking, time::Instant};

/// In real time. A closure that takes longer counts as hung, and the clock moves on.
const LONGEST_HOLD: Duration = Duration::from_millis(250);

/// Dropping it lets the clock move.
pub(super) struct Hold {
    _is_running: mpsc::Sender<Infallible>,
}

/// Calls `start_work` with a hold, which takes effect only if the clock is paused.
pub(super) fn held_by<T>(start_work: impl FnOnce(Hold) -> T) -> T {
    let (before, (_is_running, ended)) = (Instant::now(), mpsc::channel());
    let thread = start_work(Hold { _is_running });
    // tokio has no way to ask, but a running clock moves while a thread is started or woken.
    if Instant::now() == before {
        // A paused clock waits for the runtime's own blocking tasks.
        spawn_blocking(move || ended.recv_timeout(LONGEST_HOLD));
    }
    thread
}
