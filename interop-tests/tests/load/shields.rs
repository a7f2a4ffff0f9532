//! A burst of resets against handlers that cannot be stopped.

use axum::{Router, routing::get};
use http::{Request, StatusCode};
use tokio::{net::TcpStream, sync::mpsc};
use tokio_util::sync::CancellationToken;
use tower_deadline::{DeadlineLayer, Tracker, shield};
use tower_deadline_interop::serve_axum;

use crate::{
    harness::{Baseline, FOREVER, background_gauge, eventually, on_two_workers, size},
    in_process::Tally,
};

/// Calls in flight when their resets are sent. It is below hyper's limit of 200 streams.
const WAVE: usize = 150;

#[test]
fn a_burst_of_resets_stays_under_the_cap_and_cuts_no_shield() {
    on_two_workers(async {
        let (cap, tally, release) =
            (size(1000, 10_000), Tally::default(), CancellationToken::new());
        let (started, mut starts) = mpsc::unbounded_channel();
        let (commits, released) = (tally.clone(), release.clone());
        let commit = async move || {
            let work = async move {
                started.send(()).unwrap();
                released.cancelled().await;
                commits.add("committed");
            };
            shield(FOREVER, work).await.unwrap();
        };
        let layer = DeadlineLayer.max_handed_off(cap);
        let server = serve_axum(Router::new().route("/", get(commit)).layer(layer)).await;
        let socket = TcpStream::connect(server.address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let baseline = Baseline::now();
        let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let mut send = async || {
            std::future::poll_fn(|cx| client.poll_ready(cx)).await.unwrap();
            client.send_request(Request::get(server.url("/")).body(()).unwrap(), true).unwrap()
        };

        let (mut admitted, mut refused) = (0, 0);
        while admitted + refused < 3 * cap {
            let mut wave = Vec::new();
            for _ in 0..WAVE {
                let (mut response, _) = send().await;
                tokio::select! {
                    _ = starts.recv() => wave.push(response),
                    response = &mut response => {
                        assert_eq!(response.unwrap().status(), StatusCode::SERVICE_UNAVAILABLE);
                        refused += 1;
                    }
                }
            }
            admitted += wave.len();
        }
        println!("cap {cap}: {admitted} admitted, {refused} refused");
        assert!((cap..cap + 2 * WAVE).contains(&admitted), "{admitted}");
        eventually(|| match background_gauge() as usize {
            handed_off if handed_off == admitted => Ok(()),
            handed_off => Err(format!("{handed_off} of {admitted} were handed off")),
        })
        .await;

        release.cancel();
        Tracker::global().drain(FOREVER).await.unwrap();
        assert_eq!(tally.all(), [("committed", admitted)]);
        assert_eq!(send().await.0.await.unwrap().status(), StatusCode::OK);
        drop(client);
        baseline.work_returns().await;
    });
}
