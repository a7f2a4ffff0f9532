//! Servers and clients on a free loopback port.

use std::net::SocketAddr;

use axum::serve::ListenerExt;
use bytes::Bytes;
use http::{Request, Response};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{net::TcpListener, task::AbortHandle};
use tonic::{
    body::Body,
    service::Routes,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{BoxError, Layer, Service};
use tower_deadline::{PropagateDeadline, PropagateDeadlineLayer};
use tower_deadline_proto::probe::probe_client::ProbeClient;

/// The README's value for `http2_max_pending_accept_reset_streams`.
const MAX_EARLY_RESETS: usize = 2048;

/// A server, which stops accepting when this is dropped.
#[derive(Debug)]
pub struct Served {
    /// Where it listens.
    pub address: SocketAddr,
    task: AbortHandle,
}

impl Served {
    /// Runs `server` on a new listener.
    pub async fn start<F>(server: impl FnOnce(TcpListener) -> F) -> Self
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (listener, address) = listen().await;
        Self { address, task: tokio::spawn(server(listener)).abort_handle() }
    }

    /// The URL of `path` on it.
    #[must_use]
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Binds a free port.
pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let address = listener.local_addr().expect("a bound socket has an address");
    (listener, address)
}

/// Serves `routes` on a tonic server that is set up as in the README, with `layer`.
pub async fn serve_tonic<L, S, B>(layer: L, routes: impl Into<Routes>) -> Served
where
    L: Layer<Routes, Service = S> + Clone + Send + Sync + 'static,
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError> + Send,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let router = Server::builder()
        .http2_max_pending_accept_reset_streams(Some(MAX_EARLY_RESETS))
        .accept_http1(true)
        .layer(layer)
        .add_routes(routes.into());
    Served::start(|listener| {
        router.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
    })
    .await
}

/// Serves `router` with axum.
pub async fn serve_axum(router: axum::Router) -> Served {
    Served::start(|listener| {
        let listener = listener.tap_io(|socket| socket.set_nodelay(true).expect("a live socket"));
        axum::serve(listener, router).into_future()
    })
    .await
}

/// A stock tonic channel, already connected.
pub async fn channel(server: &Served) -> Channel {
    let endpoint = Channel::from_shared(server.url("")).expect("a valid URL");
    endpoint.connect().await.expect("the server is listening")
}

/// A probe client behind the client layer.
pub async fn layered_client(server: &Served) -> ProbeClient<PropagateDeadline<Channel>> {
    ProbeClient::new(PropagateDeadlineLayer.layer(channel(server).await))
}

/// A stock HTTP/1.1 client.
#[must_use]
pub fn hyper_client() -> Client<HttpConnector, axum::body::Body> {
    Client::builder(TokioExecutor::new()).build_http()
}
