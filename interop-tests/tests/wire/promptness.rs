//! A cancelled call leaves at once, and blocks nothing. Each test runs on the stock stack too.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, body::Body, routing::get, routing::post};
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    runtime::{Builder, Handle},
    task::block_in_place,
    time::{sleep, timeout},
};
use tonic::{
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tower::{Layer, util::MapRequestLayer};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, shield};
use tower_deadline_interop::{
    Served, TestProbe, channel, hyper_client, ms, serve_axum, serve_tonic,
};
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};

use crate::{FOREVER_MS, waiting, within};

/// Far more than any of these steps takes, and far less than the stalls that they guard against.
const PROMPTLY: std::time::Duration = ms(5000);

/// A client layer that changes nothing, for the control.
fn client_layer(is_layered: bool) -> PropagateDeadlineLayer {
    PropagateDeadlineLayer.observe_only(!is_layered)
}

async fn serve(router: Router, is_layered: bool) -> Served {
    serve_axum(if is_layered { router.layer(DeadlineLayer) } else { router }).await
}

#[test]
fn streams_that_block_past_their_deadline_leave_the_workers_free() {
    for is_layered in [false, true] {
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let blocks = async || {
            let block = async { block_in_place(|| Handle::current().block_on(sleep(ms(600)))) };
            let steps = stream::once(sleep(ms(10))).chain(stream::once(block));
            Body::from_stream(steps.map(|()| Ok::<_, Infallible>("step")))
        };
        let router = Router::new().route("/block", get(blocks)).route("/ping", get(async || ()));
        let (sender, pinged) = std::sync::mpsc::channel();
        runtime.spawn(async move {
            let server = serve(router, is_layered).await;
            let get = |path| {
                let request = http::Request::get(server.url(path)).header("grpc-timeout", "200m");
                hyper_client().request(request.body(Body::empty()).unwrap())
            };
            let _streams = join_all([get("/block"), get("/block")]).await;
            sleep(ms(400)).await;
            sender.send(get("/ping").await.is_ok())
        });
        let pinged = pinged.recv_timeout(PROMPTLY);
        runtime.shutdown_background();
        assert_eq!(pinged, Ok(true), "layered: {is_layered}");
    }
}

#[tokio::test]
async fn calls_that_expire_in_the_servers_queue_never_run() {
    for is_layered in [false, true] {
        let runs = Arc::new(AtomicUsize::new(0));
        let count = runs.clone();
        let counted = MapRequestLayer::new(move |request| (count.fetch_add(1, SeqCst), request).1);
        let mut server = Server::builder().concurrency_limit_per_connection(2).layer(counted);
        let router = server.add_routes(Routes::from(TestProbe::default()));
        let server = Served::start(|it| router.serve_with_incoming(TcpIncoming::from(it))).await;
        let client = ProbeClient::new(client_layer(is_layered).layer(channel(&server).await));
        let call = async |delay, budget, wait| {
            sleep(ms(delay)).await;
            client.clone().unary(within(budget, waiting(wait))).await.is_ok()
        };
        let busy = join_all([call(0, 20_000, 900), call(0, 20_000, 900)]);
        let (busy, late) = tokio::join!(busy, join_all((0..15).map(|_| call(100, 100, 0))));
        sleep(ms(100)).await;
        assert!(busy == [true; 2] && !late.contains(&true));
        assert_eq!(runs.load(SeqCst), 2, "layered: {is_layered}");
    }
}

#[tokio::test]
async fn expired_calls_give_their_place_under_the_channels_limit_to_healthy_ones() {
    for is_layered in [false, true] {
        // axum has no timer of its own, so only a reset ends these calls.
        let server = serve_axum(Routes::from(TestProbe::default()).into_axum_router()).await;
        let endpoint = tonic::transport::Channel::from_shared(server.url("")).unwrap();
        let channel = endpoint.concurrency_limit(4).connect().await.unwrap();
        let client = ProbeClient::new(client_layer(is_layered).layer(channel));
        for _ in 0..10 {
            let expire = async |_| client.clone().unary(within(40, waiting(FOREVER_MS))).await;
            assert!(join_all((0..4).map(expire)).await.iter().all(Result::is_err));
            // The server is asked nothing else meanwhile, so no answer can free a place.
        }
        let healthy = timeout(ms(400), client.clone().unary(waiting(0))).await;
        assert!(healthy.is_ok(), "layered: {is_layered}");
    }
}

#[tokio::test]
async fn dropped_uploads_give_the_window_back() {
    for is_layered in [false, true] {
        let never_reads = post(async |_unread: Body| std::future::pending::<()>().await);
        let router = Routes::from(TestProbe::default()).into_axum_router();
        let router =
            Router::new().route("/probe.Probe/Upload", never_reads).fallback_service(router);
        let server = serve_tonic(tower::layer::util::Identity::new(), router).await;
        let mut client = ProbeClient::new(client_layer(is_layered).layer(channel(&server).await));
        let upload = async |_| {
            let large = stream::repeat(Task { payload: vec![7; 1_000_000], ..waiting(0) }).take(4);
            timeout(ms(300), client.clone().upload(large)).await
        };
        assert!(join_all((0..2).map(upload)).await.iter().all(Result::is_err));
        assert!(timeout(PROMPTLY, client.unary(waiting(0))).await.is_ok(), "layered: {is_layered}");
    }
}

#[tokio::test]
async fn a_shielded_handler_does_not_block_its_connection_with_an_unread_upload() {
    let commits = post(async |_unread: Body| shield(ms(30_000), sleep(ms(20_000))).await);
    let router = Router::new().route("/commit", commits).route("/ping", post(async |_: Bytes| ()));
    let server = serve(router, true).await;
    let mut builder =
        hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
    let client = builder.http2_only(true).build_http();
    let send = |path, budget| {
        let request = http::Request::post(server.url(path)).header("grpc-timeout", budget);
        client.request(request.body(Body::from(vec![7; 900_000])).unwrap())
    };
    for _ in 0..3 {
        assert_eq!(send("/commit", "100m").await.unwrap().status(), 504);
    }
    assert_eq!(timeout(PROMPTLY, send("/ping", "20S")).await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn a_malformed_chunk_is_the_clients_error_and_not_a_hang_up() {
    for is_layered in [false, true] {
        let reads = async |body: Body| {
            let read = axum::body::to_bytes(body, usize::MAX).await;
            sleep(ms(10)).await;
            read.map_err(|_| http::StatusCode::BAD_REQUEST)
        };
        let server = serve(Router::new().route("/", post(reads)), is_layered).await;
        let mut socket = TcpStream::connect(server.address).await.unwrap();
        let request =
            "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\nzz\r\n";
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut status = [0; 12];
        socket.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 400", "layered: {is_layered}");
    }
}
