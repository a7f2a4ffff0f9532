//! Runs a graceful shutdown with fixed timeouts.

use std::time::Duration;

use tokio::time::sleep;
use tower_deadline::{
    Tracker,
    shutdown::{Report, Shutdown},
};

use super::*;

/// The signal comes after 1 s. Calls then get 2 s, and cleanup 4 s.
pub fn make_shutdown(tracker: &Tracker) -> Shutdown {
    let shutdown = Shutdown::on(sleep(secs(1))).tracker(tracker.clone());
    shutdown.wait_for_calls(secs(2)).wait_for_cleanup(secs(4))
}

/// Shuts down a server that ends once it has been stopped and `connections` has finished.
pub async fn run_shutdown(tracker: &Tracker, connections: impl Future) -> (Report, Duration) {
    let server = async |stop| Ok::<_, ()>(tokio::join!(stop, connections));
    let (report, elapsed) = measure_time(make_shutdown(tracker).serve(server)).await;
    (report.unwrap(), elapsed)
}
