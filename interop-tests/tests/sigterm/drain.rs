//! The drain delay, further signals, and endless streams.

use std::time::Duration;

use http::StatusCode;
use tokio::time::{sleep, timeout};
use tower_deadline_interop::ms;

use crate::{callers::http_client, process::Process};

const TEST_TIMEOUT: Duration = ms(20_000);
/// Longer than any test waits.
const LONG_WAIT: Duration = ms(200_000);

/// Uses a new connection each time. `None` if the request fails.
async fn get_readiness(address: &str) -> Option<StatusCode> {
    Some(http_client().get(format!("http://{address}/ready")).send().await.ok()?.status())
}

async fn wait_for_readiness(address: &str, expected: Option<StatusCode>) {
    let probes = async {
        while get_readiness(address).await != expected {
            sleep(ms(10)).await;
        }
    };
    timeout(TEST_TIMEOUT, probes).await.unwrap();
}

#[tokio::test]
async fn by_default_sigterm_has_a_drain_delay_and_sigint_has_none() {
    let process = Process::start_with(&[LONG_WAIT; 2]).await;
    assert!(process.stop("INT").await.1 < ms(3000));

    let process = Process::start_with(&[LONG_WAIT; 2]).await;
    let address = process.http.clone();
    assert_eq!(get_readiness(&address).await, Some(StatusCode::OK));
    let requests = async {
        wait_for_readiness(&address, Some(StatusCode::SERVICE_UNAVAILABLE)).await;
        let send_request = async |index: u32| {
            sleep(ms(100) * index).await;
            let url = format!("http://{address}/commit/{index}");
            http_client().get(url).send().await.unwrap().status()
        };
        futures_util::future::join_all((0..30).map(send_request)).await
    };
    let ((_, elapsed), statuses) = tokio::join!(process.stop("TERM"), requests);
    assert_eq!(statuses, [StatusCode::OK; 30]);
    assert!(elapsed >= ms(4000), "{elapsed:?}");
}

#[tokio::test]
async fn each_further_signal_skips_one_wait() {
    let process = Process::start_with(&[LONG_WAIT; 3]).await;
    let url = format!("http://{}/endless", process.http);
    let _unread_response = http_client().get(url).send().await.unwrap();
    let mut websockets = tokio::task::JoinSet::new();
    crate::callers::websockets(&process.http, &mut websockets).await;

    process.send_signal("INT").await;
    wait_for_readiness(&process.http, Some(StatusCode::SERVICE_UNAVAILABLE)).await;
    process.send_signal("TERM").await;
    wait_for_readiness(&process.http, None).await;
    assert!(timeout(ms(2500), websockets.join_next()).await.is_err(), "it skipped two waits");
    process.send_signal("INT").await;
    timeout(TEST_TIMEOUT, websockets.join_all()).await.unwrap();
    let (printed, _) = process.stop("TERM").await;
    let expected =
        "shutdown cancelled 1 calls, and left no work running; some connections had not closed";
    assert_eq!(printed, [expected]);
}

#[tokio::test]
async fn an_endless_stream_fails_when_the_listener_closes() {
    let process = Process::start(LONG_WAIT, LONG_WAIT).await;
    let url = format!("http://{}/events", process.http);
    let response = http_client().get(url).send().await.unwrap();
    let (_, body) = tokio::join!(process.stop("TERM"), response.bytes());
    assert!(body.is_err(), "a truncated body looked complete");
}
