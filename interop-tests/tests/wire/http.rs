//! Plain HTTP, on axum and on hyper alone.

use std::{convert::Infallible, future::pending};

use axum::{
    Router,
    body::Body,
    extract::WebSocketUpgrade,
    routing::{any, get},
};
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::sleep,
};
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{
    CancelScope, Cancelled, Cause, Deadline, DeadlineLayer, PropagateDeadlineLayer, Tracker,
    with_deadline,
};
use tower_deadline_interop::{Journal, PATIENCE, Served, hyper_client, ms, serve_axum};

/// Six events, 100 ms apart.
async fn events() -> Body {
    Body::from_stream(stream::iter(0..6).then(|_| async {
        sleep(ms(100)).await;
        Ok::<_, Infallible>("data: tick\n\n")
    }))
}

pub fn routes() -> Router {
    let budget =
        async || Deadline::current().map_or(0, |it| it.remaining().as_millis()).to_string();
    Router::new()
        .route("/budget", any(budget))
        .route("/hang", any(pending::<()>))
        .route(
            "/stall",
            get(async || Body::from_stream(stream::pending::<Result<String, Infallible>>())),
        )
        .route("/events", get(events))
}

fn get_request(server: &Served, path: &str) -> Request<Body> {
    Request::get(server.url(path)).body(Body::empty()).unwrap()
}

#[tokio::test]
async fn a_hyper_client_stamps_and_gets_an_error_that_it_can_recognise() {
    let (layered, stock) =
        (serve_axum(routes().layer(DeadlineLayer)).await, serve_axum(routes()).await);
    let fetch = async |server, path, budget| {
        let client = PropagateDeadlineLayer.layer(hyper_client());
        let response = with_deadline(budget, client.oneshot(get_request(server, path))).await?;
        Ok::<_, tower::BoxError>(response.into_body().collect().await?.to_bytes())
    };
    let budget = fetch(&layered, "/budget", PATIENCE).await.unwrap();
    assert!((1..20_000).contains(&std::str::from_utf8(&budget).unwrap().parse().unwrap()));
    for server in [&layered, &stock] {
        for path in ["/hang", "/stall"] {
            let error = fetch(server, path, ms(200)).await.unwrap_err();
            assert_eq!(
                error.downcast_ref().map(Cancelled::cause),
                Some(Cause::DEADLINE),
                "{error}"
            );
        }
    }
}

#[tokio::test]
async fn plain_hyper_takes_the_layer() {
    let hang = service_fn(|_: Request<hyper::body::Incoming>| {
        pending::<Result<Response<Full<bytes::Bytes>>, Infallible>>()
    });
    let service = TowerToHyperService::new(DeadlineLayer.default_timeout(ms(50)).layer(hang));
    let server = Served::start(|listener| async move {
        let socket = TokioIo::new(listener.accept().await.unwrap().0);
        hyper::server::conn::http1::Builder::new().serve_connection(socket, service).await
    });
    let server = server.await;
    assert_eq!(hyper_client().request(get_request(&server, "/")).await.unwrap().status(), 504);
}

#[tokio::test]
async fn an_event_stream_outlives_the_default_and_is_cut_visibly_by_a_cap() {
    let read = async |layer: DeadlineLayer| {
        let server = serve_axum(routes().layer(layer)).await;
        let response = hyper_client().request(get_request(&server, "/events")).await.unwrap();
        response.into_body().collect().await.map(|body| body.to_bytes().len())
    };
    assert_eq!(read(DeadlineLayer.default_timeout(ms(400))).await.unwrap(), 6 * 12);
    assert!(read(DeadlineLayer.max_timeout(ms(400))).await.is_err());
}

#[tokio::test]
async fn a_websocket_and_its_scope_outlive_the_default() {
    let upgrade = async |scope: CancelScope, upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async move |mut socket| {
            sleep(ms(800)).await;
            socket.send(format!("{:?}", scope.cause()).into()).await.unwrap();
        })
    };
    let router =
        Router::new().route("/", any(upgrade)).layer(DeadlineLayer.default_timeout(ms(400)));
    let server = serve_axum(router).await;
    let request = Request::get(server.url("/"))
        .header("connection", "upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==");
    let response = hyper_client().request(request.body(Body::empty()).unwrap()).await.unwrap();
    let mut frame = [0; 6];
    TokioIo::new(hyper::upgrade::on(response).await.unwrap()).read_exact(&mut frame).await.unwrap();
    assert_eq!(&frame, b"\x81\x04None");
}

#[tokio::test]
async fn a_closed_connection_is_one_cause_and_leaves_nothing() {
    let (journal, tracker) = (Journal::default(), Tracker::new());
    let notes = journal.clone();
    let slow = async move || {
        let _guard = notes.on_cancelled_drop();
        notes.note("began");
        pending::<()>().await;
    };
    let server = serve_axum(
        Router::new().route("/", get(slow)).layer(DeadlineLayer.tracker(tracker.clone())),
    )
    .await;
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    socket.write_all(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
    assert_eq!(journal.next().await, "began");
    drop(socket);
    assert_eq!(journal.next().await, "caller_gone");
    assert_eq!(tracker.drain(PATIENCE).await, Ok(()));
}

#[tokio::test]
async fn a_download_of_declared_length_or_a_head_request_is_no_hang_up() {
    let (scopes, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let download = async move |scope: CancelScope| {
        scopes.send(scope).unwrap();
        ([("content-length", "72")], events().await)
    };
    let tracker = Tracker::new();
    let layer = DeadlineLayer.tracker(tracker.clone());
    let server = serve_axum(Router::new().route("/", get(download)).layer(layer)).await;
    for method in ["GET", "HEAD"] {
        let request = Request::builder().method(method).uri(server.url("/")).body(Body::empty());
        hyper_client().request(request.unwrap()).await.unwrap().collect().await.unwrap();
        assert_eq!(tracker.drain(PATIENCE).await, Ok(()));
        assert_eq!(seen.recv().await.unwrap().cause(), None, "{method}");
    }
}
