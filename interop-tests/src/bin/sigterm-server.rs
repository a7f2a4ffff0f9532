//! The process that the `sigterm` test stops: a tonic server and an axum server.
//!
//! It prints their addresses, then a line for each event, and at last the shutdown's report.

use std::convert::Infallible;

use axum::{
    Router,
    body::Body,
    extract::{
        Path, WebSocketUpgrade,
        ws::{CloseFrame, Message, close_code},
    },
    http::StatusCode,
    response::Response,
    routing::{any, get},
};
use bytes::Bytes;
use clap::Parser;
use futures_util::{TryFutureExt, future::try_join, stream};
use tokio::time::sleep;
use tonic::transport::{Server, server::TcpIncoming};
use tower::BoxError;
use tower_deadline::{
    CancelScope, Cancelled, DeadlineLayer, shield,
    shutdown::{LingeringListener, Shutdown},
};
use tower_deadline_interop::{PATIENCE, TestProbe, listen, ms};

#[derive(Parser)]
struct Arguments {
    wait_for_calls_ms: u64,
    wait_for_cleanup_ms: u64,
    drain_delay_ms: Option<u64>,
}

async fn commit(Path(id): Path<String>) -> Result<(), Cancelled> {
    let work = async move {
        println!("began {id}");
        sleep(ms(2000)).await;
        println!("committed {id}");
    };
    shield(PATIENCE, work).await
}

async fn endless() -> Body {
    Body::from_stream(stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![0; 1 << 16]))))
}

async fn stream_events() -> Body {
    Body::from_stream(stream::pending::<Result<Bytes, Infallible>>())
}

async fn websocket(scope: CancelScope, upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async move |mut socket| {
        let cause = scope.cancelled().await.cause();
        // This outlasts every commit, so the frame is sent only if the socket itself is waited for.
        sleep(ms(2200)).await;
        let frame = CloseFrame { code: close_code::AWAY, reason: cause.as_str().into() };
        socket.send(Message::Close(Some(frame))).await.expect("the client is connected");
    })
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), BoxError> {
    let arguments = Arguments::parse();
    let mut shutdown = Shutdown::on_signal()?
        .wait_for_calls(ms(arguments.wait_for_calls_ms))
        .wait_for_cleanup(ms(arguments.wait_for_cleanup_ms));
    if let Some(delay) = arguments.drain_delay_ms {
        shutdown = shutdown.drain_delay(ms(delay));
    }
    let readiness = shutdown.readiness();
    let check_readiness = async move || match readiness.is_draining() {
        true => StatusCode::SERVICE_UNAVAILABLE,
        false => StatusCode::OK,
    };
    let ((grpc_listener, grpc), (http_listener, http)) = (listen().await, listen().await);
    println!("{grpc}\n{http}");

    let grpc = Server::builder().layer(DeadlineLayer).add_routes(TestProbe::default().into());
    let router = Router::new()
        .route("/commit/{id}", get(commit))
        .route("/endless", get(endless))
        .route("/events", get(stream_events))
        .route("/ready", get(check_readiness))
        .route("/websocket", any(websocket))
        .layer(DeadlineLayer.route("/events", DeadlineLayer.endless(true)));
    let report = shutdown.serve(|stop| {
        let incoming = TcpIncoming::from(grpc_listener).with_nodelay(Some(true));
        let grpc =
            grpc.serve_with_incoming_shutdown(LingeringListener::new(incoming), stop.clone());
        let http =
            axum::serve(LingeringListener::new(http_listener), router).with_graceful_shutdown(stop);
        try_join(grpc.err_into::<BoxError>(), http.into_future().err_into())
    });
    println!("{}", report.await?);
    Ok(())
}
