//! Handlers, producers, shields and destructors that panic, on a real connection.

use std::{future::pending, panic::resume_unwind, time::Duration};

use axum::{Router, body::Body, routing::post};
use futures_util::{FutureExt, stream};
use http::{Request, Response, Uri};
use tokio::{
    task::{JoinSet, yield_now},
    time::sleep,
};
use tonic::Code;
use tower::{Layer, ServiceExt};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, Tracker, cancelled, shield, spawn};
use tower_deadline_interop::{PATIENCE, channel, ms, serve_axum};

use crate::{
    harness::{Baseline, FOREVER, on_two_workers, size},
    in_process::{Tally, call, reply},
};

const BUDGET: Duration = ms(200);

/// Panics without printing, which thousands of times over would fill the heap and the log.
fn blow_up<T>(tally: &Tally) -> T {
    tally.add("panicked");
    resume_unwind(Box::new(()))
}

struct Bomb(Tally);

impl Drop for Bomb {
    fn drop(&mut self) {
        blow_up(&self.0)
    }
}

async fn hold<T>(_bomb: Bomb) -> T {
    pending().await
}

/// Calls a handler that panics once for each call, and then a healthy one on the same connection.
fn assert_contained<F>(handler: fn(Tally) -> F)
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    on_two_workers(async {
        let (baseline, tally) = (Baseline::now(), Tally::default());
        let panics = tally.clone();
        let panicking = async move || {
            panics.add("started");
            handler(panics).await
        };
        let router = Router::new()
            .route("/", post(panicking))
            .route("/healthy", post(async || reply(stream::iter([()]))));
        let server = serve_axum(router.layer(DeadlineLayer)).await;
        let channel = channel(&server).await;
        let client = |path| {
            let to_path = move |mut request: Request<_>| {
                *request.uri_mut() = Uri::from_static(path);
                request.map(tonic::body::Body::new)
            };
            PropagateDeadlineLayer.layer(channel.clone()).map_request(to_path)
        };

        // On a stalled machine a whole round can expire unsent.
        while tally.count("started") < size(100, 1000) {
            let callers: JoinSet<_> = (0..100).map(|_| call(client("/"), BUDGET)).collect();
            assert!(callers.join_all().await.iter().all(|&(code, _)| code != Code::Ok));
        }
        assert_eq!(call(client("/healthy"), PATIENCE).await, (Code::Ok, 1));
        Tracker::global().drain(PATIENCE).await.unwrap();
        assert_eq!(tally.count("panicked"), tally.count("started"));
        drop((server, channel));
        baseline.everything_returns().await;
    });
}

#[test]
fn in_a_handler() {
    assert_contained(|tally| yield_now().map(move |()| blow_up(&tally)));
}

#[test]
fn on_a_handlers_error_path() {
    assert_contained(|tally| cancelled().map(move |_| blow_up(&tally)));
}

#[test]
fn in_a_handlers_destructor() {
    assert_contained(|tally| hold(Bomb(tally)));
}

#[test]
fn in_a_streams_producer() {
    assert_contained(|tally| async move {
        let bomb = Bomb(tally);
        reply(yield_now().map(|()| drop(bomb)).into_stream())
    });
}

#[test]
fn in_a_producers_destructor() {
    assert_contained(|tally| async { reply(hold(Bomb(tally)).into_stream()) });
}

#[test]
fn in_a_spawned_tasks_destructor() {
    assert_contained(|tally| spawn(hold::<()>(Bomb(tally))).then(|_| pending()));
}

#[test]
fn in_a_shield_that_was_handed_off() {
    assert_contained(|tally| async move {
        shield(FOREVER, sleep(2 * BUDGET).map(move |()| blow_up(&tally))).await.unwrap()
    });
}
