//! Cases in which the layers must behave as the same program does without them.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::Body;
use futures_util::{Stream, StreamExt, stream};
use http::{Request, Response, header::CONTENT_TYPE};
use http_body_util::BodyExt;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, config::Mode, inherit, spawn};

const SECOND: Duration = Duration::from_secs(1);
const EMPTY_MESSAGE: &[u8] = &[0; 5];

fn create_request() -> Request<Body> {
    Request::new(Body::empty())
}

fn create_response() -> Result<Response<Body>, Infallible> {
    Ok(Response::new(Body::empty()))
}

fn create_stream_response(
    items: impl Stream<Item = &'static [u8]> + Send + 'static,
) -> Result<Response<Body>, Infallible> {
    Ok(Response::new(Body::from_stream(items.map(Ok::<_, Infallible>))))
}

/// Responds with an endless stream, and counts the items that are taken from it.
fn create_counting_service(
    item_count: &Arc<AtomicUsize>,
) -> BoxCloneService<Request<Body>, Response<Body>, Infallible> {
    let item_count = item_count.clone();
    BoxCloneService::new(service_fn(move |_| {
        let item_count = item_count.clone();
        let items =
            stream::repeat(EMPTY_MESSAGE).inspect(move |_| _ = item_count.fetch_add(1, Relaxed));
        async { create_stream_response(items) }
    }))
}

/// Makes an outgoing call that takes two seconds, and sends whether it succeeded.
async fn call_slow_backend(results: mpsc::UnboundedSender<bool>) {
    let backend = service_fn(|_: Request<Body>| async {
        sleep(2 * SECOND).await;
        create_response()
    });
    let result = PropagateDeadlineLayer.layer(backend).oneshot(create_request()).await;
    results.send(result.is_ok()).unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_observed_disconnect_drops_a_spawned_task_without_an_error() {
    let (sender, mut results) = mpsc::unbounded_channel();
    let handler = service_fn(move |_: Request<Body>| {
        let task = spawn(call_slow_backend(sender.clone()));
        async {
            let _ = task.await;
            create_response()
        }
    });
    let response = DeadlineLayer.mode(Mode::Observe).layer(handler).oneshot(create_request());
    assert!(timeout(SECOND, response).await.is_err());
    assert_eq!(results.recv().await, None);
}

#[tokio::test(start_paused = true)]
async fn an_observed_disconnect_does_not_cancel_inherited_work_behind_a_second_layer() {
    let (sender, mut results) = mpsc::unbounded_channel();
    let handler = service_fn(move |_: Request<Body>| {
        let task = tokio::spawn(inherit(call_slow_backend(sender.clone())));
        async {
            task.await.unwrap();
            create_response()
        }
    });
    let service = DeadlineLayer.mode(Mode::Observe).layer(DeadlineLayer.layer(handler));
    assert!(timeout(SECOND, service.oneshot(create_request())).await.is_err());
    assert_eq!(results.recv().await, Some(true));
}

#[tokio::test(start_paused = true)]
async fn an_observed_grpc_stream_is_not_read_before_the_transport_polls_it() {
    let item_count = Arc::new(AtomicUsize::new(0));
    let request = Request::post("/").header(CONTENT_TYPE, "application/grpc").body(Body::empty());
    let service = DeadlineLayer.mode(Mode::Observe).layer(create_counting_service(&item_count));
    let _unread = service.oneshot(request.unwrap()).await.unwrap();
    assert_eq!(item_count.load(Relaxed), 0);
}

/// Returns whether the `max_timeout` of a call has dropped its unread response body.
async fn is_unread_response_dropped() -> bool {
    let marker = Arc::new(());
    let backend_marker = Arc::downgrade(&marker);
    let backend = service_fn(move |_: Request<Body>| {
        let marker = backend_marker.upgrade();
        async { create_stream_response(stream::pending().inspect(move |_| _ = marker.as_ref())) }
    });
    let client = PropagateDeadlineLayer.max_timeout(SECOND).layer(backend);
    let _unread = client.oneshot(create_request()).await.unwrap();
    sleep(2 * SECOND).await;
    Arc::strong_count(&marker) == 1
}

#[tokio::test(start_paused = true)]
async fn an_unread_response_is_treated_alike_in_an_observed_request_and_outside_one() {
    let expected = is_unread_response_dropped().await;
    let handler = service_fn(move |_: Request<Body>| async move {
        assert_eq!(is_unread_response_dropped().await, expected);
        create_response()
    });
    DeadlineLayer.mode(Mode::Observe).layer(handler).oneshot(create_request()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_a_second_layers_signal_truncates_does_not_end_cleanly() {
    for (first_mode, second_mode) in [(Mode::Signal, Mode::Enforce), (Mode::Enforce, Mode::Signal)]
    {
        let handler = service_fn(|_: Request<Body>| async {
            let (sender, mut receiver) = mpsc::unbounded_channel();
            spawn(async move {
                sleep(2 * SECOND).await;
                sender.send(EMPTY_MESSAGE)
            });
            create_stream_response(stream::poll_fn(move |cx| receiver.poll_recv(cx)))
        });
        let second = DeadlineLayer.mode(second_mode).max_timeout(SECOND).layer(handler);
        let service = DeadlineLayer.mode(first_mode).layer(second);
        let body = service.oneshot(create_request()).await.unwrap().into_body();
        assert!(body.collect().await.is_err(), "{first_mode:?} around {second_mode:?}");
    }
}

/// An early read would release HTTP/2 window, and change which of a connection's calls get it.
#[tokio::test(start_paused = true)]
async fn a_plain_http_stream_is_not_read_before_its_caller_polls_it() {
    let item_count = Arc::new(AtomicUsize::new(0));
    let client =
        PropagateDeadlineLayer.max_timeout(SECOND).layer(create_counting_service(&item_count));
    let _unread = client.oneshot(create_request()).await.unwrap();
    assert_eq!(item_count.load(Relaxed), 0);
}
