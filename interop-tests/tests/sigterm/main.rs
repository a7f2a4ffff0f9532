//! A real process that gets a signal under load.

#![cfg(unix)]

mod callers;
mod drain;
mod process;

use std::{collections::BTreeSet, time::Duration};

use tokio::{task::JoinSet, time::timeout};
use tower_deadline_interop::{PATIENCE, ms};

use self::process::Process;

const WAIT_FOR_CALLS: Duration = ms(500);

/// Sends SIGTERM under load, and checks every caller and every commit.
///
/// Returns the shutdown's report, and how long the process took to exit.
async fn terminate_under_load(mut process: Process, has_websockets: bool) -> (String, Duration) {
    let (mut others, mut committers) = (JoinSet::new(), JoinSet::new());
    for _ in 0..8 {
        callers::grpc(&process.grpc, &mut others).await;
    }
    if has_websockets {
        callers::websockets(&process.http, &mut others).await;
    }
    for (caller, timeout) in ["100m", "1H"].into_iter().cycle().take(32).enumerate() {
        committers.spawn(callers::commits(process.http.clone(), caller, timeout));
    }
    // Caller 1 waits for its commits, so the load has run for a commit's whole length by then.
    process.wait_for("began 1-1").await;
    let (mut printed, elapsed) = process.stop("TERM").await;

    timeout(PATIENCE, others.join_all()).await.expect("a caller was left waiting");
    let confirmed = timeout(PATIENCE, committers.join_all()).await.expect("a commit got no answer");
    let ids = |prefix| -> BTreeSet<_> {
        printed.iter().filter_map(|line| line.strip_prefix(prefix)).collect()
    };
    let (began, committed) = (ids("began "), ids("committed "));
    assert_eq!(began, committed);
    assert!(confirmed.iter().flatten().all(|id| committed.contains(id.as_str())));
    assert!(confirmed.concat().contains(&"1-1".into()), "a caller missed its commit's reply");
    println!("{} commits, and an exit after {elapsed:?}", committed.len());
    (printed.pop().unwrap(), elapsed)
}

#[tokio::test]
async fn readers_that_stall_hold_the_process_only_until_its_limit() {
    let wait_for_cleanup = ms(5000);
    let process = Process::start(WAIT_FOR_CALLS, wait_for_cleanup).await;
    let stalled = callers::stalled_readers(&process.grpc, &process.http).await;
    let (report, elapsed) = terminate_under_load(process, true).await;
    assert!(report.ends_with("left no work running; some connections had not closed"), "{report}");
    let limit = WAIT_FOR_CALLS + wait_for_cleanup;
    assert!((limit..limit + ms(3000)).contains(&elapsed), "{elapsed:?}");
    timeout(PATIENCE, stalled).await.unwrap();
}

#[tokio::test]
async fn without_such_readers_it_exits_when_the_last_commit_or_websocket_has_ended() {
    for has_websockets in [false, true] {
        let process = Process::start(WAIT_FOR_CALLS, 10 * PATIENCE).await;
        let (report, _) = terminate_under_load(process, has_websockets).await;
        assert!(report.ends_with("left no work running"), "{report}");
    }
}

#[tokio::test]
async fn an_idle_process_exits_on_either_signal_without_waiting() {
    for signal in ["TERM", "INT"] {
        let (printed, _) = Process::start(10 * PATIENCE, 10 * PATIENCE).await.stop(signal).await;
        assert_eq!(printed, ["shutdown cancelled 0 calls, and left no work running"]);
    }
}
