//! Second layers, shields beside other work, and aborted uploads. Each asserts its control before the case itself.

use std::{
    convert::Infallible,
    future::{pending, poll_fn, ready},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::Poll,
};

use axum::{Router, body::Body, routing::post};
use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::{self, BoxStream},
};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    sync::Semaphore,
    task::coop,
    time::{sleep, timeout},
};
use tonic::{Code, Status, Streaming, service::Routes};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_deadline::{
    CancelScope, DeadlineLayer, PropagateDeadlineLayer, Tracker, check, config::Mode, inherit,
    shield, until_cancelled,
};
use tower_deadline_interop::{Journal, Served, TestProbe, channel, ms, serve_axum, serve_tonic};
use tower_deadline_proto::probe::{
    Reply, Task,
    probe_client::ProbeClient,
    probe_server::{Probe, ProbeServer},
};

type Replies = BoxStream<'static, Result<Reply, Status>>;
type RpcResult<T> = Result<tonic::Response<T>, Status>;

const MESSAGE_COUNT: usize = 5;

/// A service whose `download` method is the given function.
struct Download(fn() -> BoxFuture<'static, Replies>);

#[tonic::async_trait]
impl Probe for Download {
    type DownloadStream = Replies;
    type ChatStream = Replies;

    async fn download(&self, _: tonic::Request<Task>) -> RpcResult<Replies> {
        Ok(tonic::Response::new(self.0().await))
    }

    async fn unary(&self, _: tonic::Request<Task>) -> RpcResult<Reply> {
        Err(Status::unimplemented("unary"))
    }

    async fn upload(&self, _: tonic::Request<Streaming<Task>>) -> RpcResult<Reply> {
        Err(Status::unimplemented("upload"))
    }

    async fn chat(&self, _: tonic::Request<Streaming<Task>>) -> RpcResult<Replies> {
        Err(Status::unimplemented("chat"))
    }
}

fn build_routes(handler: fn() -> BoxFuture<'static, Replies>) -> Routes {
    Routes::new(ProbeServer::new(Download(handler)))
}

/// Returns the number of messages that a stock client receives, and the final status.
async fn read_download(server: Served) -> (usize, Code) {
    let mut client = ProbeClient::new(channel(&server).await);
    let mut replies = match client.download(Task::default()).await {
        Ok(response) => response.into_inner(),
        Err(status) => return (0, status.code()),
    };
    let mut message_count = 0;
    loop {
        match replies.message().await {
            Ok(Some(_)) => message_count += 1,
            Ok(None) => return (message_count, Code::Ok),
            Err(status) => return (message_count, status.code()),
        }
    }
}

/// Makes a stream that calls `is_live` after each message, and ends if that returns false.
fn build_checked_stream(is_live: impl Fn() -> bool + Send + 'static) -> Replies {
    stream::iter(0..MESSAGE_COUNT)
        .take_while(move |&index| ready(index == 0 || is_live()))
        .map(|_| Ok(Reply::default()))
        .boxed()
}

async fn return_late_stream() -> Replies {
    _ = until_cancelled(pending::<()>()).await;
    build_checked_stream(|| check().is_ok())
}

fn build_ok_response() -> Result<Response<Body>, Infallible> {
    Ok(Response::new(Body::empty()))
}

#[tokio::test]
async fn late_truncated_stream_fails_behind_second_layer() {
    let build = || build_routes(|| return_late_stream().boxed());
    let outer = DeadlineLayer.max_timeout(ms(100));
    let control = read_download(serve_tonic(outer.clone(), build()).await).await;
    assert_eq!(control.1, Code::DeadlineExceeded, "control: one layer");

    let layers = ServiceBuilder::new().layer(outer).layer(DeadlineLayer);
    let actual = read_download(serve_tonic(layers, build()).await).await;
    assert_eq!(actual, control, "1 of {MESSAGE_COUNT} messages must not end with OK");
}

#[tokio::test]
async fn late_truncated_stream_fails_when_it_checks_a_cancel_scope() {
    let routes = build_routes(|| {
        Box::pin(async {
            _ = until_cancelled(pending::<()>()).await;
            let scope = CancelScope::new();
            build_checked_stream(move || scope.check().is_ok())
        })
    });
    let actual = read_download(serve_tonic(DeadlineLayer.max_timeout(ms(100)), routes).await).await;
    assert_eq!(actual.1, Code::DeadlineExceeded, "{} of {MESSAGE_COUNT} messages", actual.0);
}

#[tokio::test]
async fn truncated_stream_fails_when_second_layer_signals() {
    let build = || {
        build_routes(|| {
            let rest = stream::repeat(()).take(MESSAGE_COUNT - 1).then(|()| sleep(ms(5000)));
            let replies = stream::once(ready(())).chain(rest).map(|()| Ok(Reply::default()));
            ready(replies.take_until(tower_deadline::cancelled()).boxed()).boxed()
        })
    };
    let outer = DeadlineLayer.mode(Mode::Signal);
    let control = serve_tonic(outer.clone().max_timeout(ms(200)), build()).await;
    let control = read_download(control).await;
    assert_eq!(control, (1, Code::DeadlineExceeded), "control: one layer");

    let layers = ServiceBuilder::new().layer(outer).layer(DeadlineLayer.max_timeout(ms(200)));
    let actual = read_download(serve_tonic(layers, build()).await).await;
    assert_eq!(actual, control, "1 of {MESSAGE_COUNT} messages must not end with OK");
}

/// Shuts down during a shielded commit. Returns the status and the number of commits.
async fn shut_down_during_commit(mode: Mode) -> (StatusCode, usize) {
    let (tracker, commit_count) = (Tracker::new(), Arc::new(AtomicUsize::new(0)));
    let counter = commit_count.clone();
    let handler = service_fn(move |_: Request<Body>| {
        let counter = counter.clone();
        let commit = sleep(ms(100)).map(move |()| counter.fetch_add(1, SeqCst));
        shield(ms(1000), commit).map(|_| build_ok_response())
    });
    let service = DeadlineLayer.mode(mode).tracker(tracker.clone()).layer(handler);
    let response = tokio::spawn(service.oneshot(Request::new(Body::empty())));
    sleep(ms(50)).await;
    tracker.shutdown();
    let status = response.await.unwrap().unwrap().status();
    tracker.drain(ms(5000)).await.unwrap();
    (status, commit_count.load(SeqCst))
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_shield_in_observe_mode() {
    for mode in [Mode::Enforce, Mode::Signal, Mode::Observe] {
        assert_eq!(shut_down_during_commit(mode).await, (StatusCode::OK, 1), "mode {mode:?}");
    }
}

/// Starts a request, and drops its response future after 50 ms.
async fn disconnect_from(service: impl Service<Request<Body>>) {
    assert!(timeout(ms(50), service.oneshot(Request::new(Body::empty()))).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn disconnect_cancels_nothing_in_observe_mode_behind_second_layer() {
    let journal = Journal::default();
    let notes = journal.clone();
    let handler = service_fn(move |_: Request<Body>| {
        let notes = notes.clone();
        async move {
            tokio::spawn(inherit(async move {
                let result = until_cancelled(sleep(ms(100))).await;
                notes.note(format!("{:?}", result.map_err(|error| error.cause())));
            }));
            pending::<()>().await;
            build_ok_response()
        }
    });
    let outer = DeadlineLayer.mode(Mode::Observe);
    disconnect_from(outer.layer(handler.clone())).await;
    assert_eq!(journal.next().await, "Ok(())", "control: one layer");

    disconnect_from(outer.layer(DeadlineLayer.layer(handler))).await;
    assert_eq!(journal.next().await, "Ok(())", "two layers");
}

#[tokio::test(start_paused = true)]
async fn disconnect_releases_permit_that_sibling_shield_needs() {
    let (pool, has_committed) = (Arc::new(Semaphore::new(1)), Arc::new(AtomicBool::new(false)));
    let state = (pool.clone(), has_committed.clone());
    let handler = service_fn(move |_: Request<Body>| {
        let (pool, has_committed) = state.clone();
        async move {
            let backend =
                service_fn(|_: Request<Body>| sleep(ms(200)).map(|()| build_ok_response()));
            let fetch = pool.clone().acquire_owned().then(|permit| async move {
                let client = PropagateDeadlineLayer.layer(backend);
                let is_ok = client.oneshot(Request::new(Body::empty())).await.is_ok();
                drop(permit);
                is_ok
            });
            let commit = shield(ms(5000), async move {
                let _permit = pool.acquire().await;
                has_committed.store(true, SeqCst);
            });
            _ = futures_util::future::join(fetch, commit).await;
            build_ok_response()
        }
    });
    let service = DeadlineLayer.layer(handler);
    service.clone().oneshot(Request::new(Body::empty())).await.unwrap();
    assert!(has_committed.swap(false, SeqCst), "control: no disconnect");

    disconnect_from(service).await;
    sleep(ms(1000)).await;
    let permit_count = pool.available_permits();
    sleep(ms(10_000)).await;
    assert_eq!((permit_count, has_committed.load(SeqCst)), (1, true), "(permits at 1 s, commit)");
}

/// Closes an HTTP/1.1 connection during its upload. Returns what the handler recorded.
async fn abort_upload(layer: Option<DeadlineLayer>) -> Vec<String> {
    let journal = Journal::default();
    let notes = journal.clone();
    let handler = async move |request: Request<Body>| {
        notes.note("started");
        if request.into_body().collect().await.is_err() {
            notes.note("upload failed");
            sleep(ms(10)).await;
            notes.note("partial file removed");
        }
    };
    let mut router = Router::new().route("/", post(handler));
    if let Some(layer) = layer {
        router = router.layer(layer);
    }
    let server = serve_axum(router).await;
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    socket.write_all(b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nabc").await.unwrap();
    assert_eq!(journal.next().await, "started");
    drop(socket);
    sleep(ms(1000)).await;
    journal.take_all().await
}

#[tokio::test]
async fn aborted_http1_upload_runs_its_error_path() {
    let baseline = abort_upload(None).await;
    assert_eq!(baseline, ["upload failed", "partial file removed"], "control: no layer");
    assert_eq!(abort_upload(Some(DeadlineLayer)).await, baseline);
}

/// Stores an unread outgoing response, and replies after `delay_ms`.
///
/// Returns whether the response's transport has been dropped 900 ms after the deadline.
async fn is_unread_response_released(delay_ms: u64) -> bool {
    let (transport, stored) = (Arc::new(()), Arc::new(Mutex::new(None)));
    let state = (Arc::downgrade(&transport), stored.clone());
    let handler = service_fn(move |_: Request<Body>| {
        let (transport, stored) = state.clone();
        let backend = service_fn(move |_: Request<Body>| {
            let transport = transport.upgrade();
            let chunks = stream::pending::<Result<Bytes, Infallible>>();
            let body = Body::from_stream(chunks.inspect(move |_| drop(transport.clone())));
            ready(Ok::<_, Infallible>(Response::new(body)))
        });
        async move {
            let client = PropagateDeadlineLayer.layer(backend);
            let response = client.oneshot(Request::new(Body::empty())).await.unwrap();
            *stored.lock().unwrap() = Some(response);
            sleep(ms(delay_ms)).await;
            build_ok_response()
        }
    });
    let service = DeadlineLayer.max_timeout(ms(100)).layer(handler);
    service.oneshot(Request::new(Body::empty())).await.unwrap();
    sleep(ms(1000)).await;
    Arc::strong_count(&transport) == 1
}

#[tokio::test(start_paused = true)]
async fn unread_response_is_released_at_deadline_after_request_ends() {
    assert!(is_unread_response_released(500).await, "control: the request is still running");
    assert!(is_unread_response_released(10).await, "the request ended before its deadline");
}

/// Shuts down between the head and the body of a unary reply. Returns its `grpc-status`.
async fn shut_down_after_unary_head(spends_budget: bool) -> String {
    let handler = service_fn(move |request: Request<tonic::body::Body>| async move {
        let response = ProbeServer::new(TestProbe::default()).call(request).await;
        poll_fn(|cx| {
            while spends_budget && coop::has_budget_remaining() {
                std::task::ready!(coop::poll_proceed(cx)).made_progress();
            }
            Poll::Ready(())
        })
        .await;
        response
    });
    let name = <ProbeServer<TestProbe> as tonic::server::NamedService>::NAME;
    let request = Request::post(format!("/{name}/Unary"))
        .header("content-type", "application/grpc")
        .body(tonic::body::Body::new(Body::from(vec![0; 5])))
        .unwrap();
    let tracker = Tracker::new();
    let service = DeadlineLayer.tracker(tracker.clone()).layer(handler);
    let response = service.oneshot(request).await.unwrap();
    tracker.shutdown();
    let body = response.into_body().collect().await.unwrap();
    body.trailers().unwrap()["grpc-status"].to_str().unwrap().to_owned()
}

#[tokio::test]
async fn unary_success_does_not_depend_on_cooperative_budget() {
    assert_eq!(shut_down_after_unary_head(false).await, "0", "control: budget remains");
    assert_eq!(shut_down_after_unary_head(true).await, "0", "the budget is spent");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn concurrent_expiry_disconnect_and_shutdown_leave_nothing() {
    let handler = service_fn(|request: Request<Body>| async move {
        match request.uri().path() {
            "/0" => pending().await,
            "/1" => drop(shield(ms(1000), sleep(ms(8))).await),
            "/2" => drop(tower_deadline::spawn(pending::<()>()).await),
            "/3" => {
                let chunks = stream::pending::<Result<Bytes, Infallible>>();
                return Ok(Response::new(Body::from_stream(chunks)));
            }
            _ => tokio::task::yield_now().await,
        }
        build_ok_response()
    });
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..60 {
        let tracker = Tracker::new();
        let outer = DeadlineLayer.tracker(tracker.clone()).default_timeout(ms(3));
        let inner = DeadlineLayer.max_timeout(ms(random.u64(4..12)));
        let service = outer.layer(inner.layer(handler));
        let tasks: Vec<_> = (0..1500)
            .map(|_| {
                let mut request = Request::post(format!("/{}", random.u8(0..5)));
                if random.bool() {
                    request = request.header("grpc-timeout", format!("{}u", random.u32(1..9000)));
                }
                let call = service.clone().oneshot(request.body(Body::empty()).unwrap());
                let call = call.then(|response| response.unwrap().into_body().collect());
                let disconnect_ms = if random.u8(0..4) == 0 { random.u64(0..5) } else { 600_000 };
                tokio::spawn(timeout(ms(disconnect_ms), call).map(drop))
            })
            .collect();
        if round % 2 == 0 {
            tracker.shutdown();
        }
        let (results, drained) = tokio::join!(
            timeout(ms(10_000), join_all(tasks)),
            timeout(ms(10_000), tracker.drain(ms(60_000)))
        );
        results.expect("every call ends").into_iter().for_each(|result| result.unwrap());
        assert_eq!(drained, Ok(Ok(())), "round {round}");
        assert_eq!(tracker.drain(ms(5000)).await, Ok(()), "round {round}");
    }
}
