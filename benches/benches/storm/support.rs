//! Servers, clients and load.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
    stream::Empty,
};
use tokio::time::{Instant, sleep_until};
use tonic::{
    Request, Response, Status, Streaming,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::Layer;
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, retry::ServiceConfig};
use tower_deadline_proto::probe::{
    Reply, Task,
    probe_client::ProbeClient,
    probe_server::{Probe, ProbeServer},
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A service config with these settings for every method.
pub fn config(settings: &str) -> ServiceConfig {
    let json = format!(r#"{{"methodConfig": [{{"name": [{{}}], {settings}}}]}}"#);
    ServiceConfig::from_json(&json).expect("a valid config")
}

/// A unary method: a handler, or a client's call of one.
#[derive(Clone)]
pub struct Method(Arc<dyn Fn(Task) -> BoxFuture<'static, Result<(), Status>> + Send + Sync>);

impl Method {
    pub fn new<F>(method: impl Fn(Task) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        Self(Arc::new(move |task| method(task).boxed()))
    }

    pub fn call(&self, task: Task) -> BoxFuture<'static, Result<(), Status>> {
        self.0(task)
    }

    /// Serves it on a free loopback port, with or without the server layer, and connects.
    pub async fn serve(self, is_layered: bool) -> Channel {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).expect("a free port");
        let address = incoming.local_addr().expect("a bound socket has an address");
        let (incoming, service) = (incoming.with_nodelay(Some(true)), ProbeServer::new(self));
        // With hyper's limit of 200 streams, the one connection would be the bottleneck.
        let server = Server::builder().max_concurrent_streams(100_000);
        match is_layered {
            true => {
                tokio::spawn(server.layer(DeadlineLayer).serve_with_incoming(service, incoming))
            }
            false => tokio::spawn(server.serve_with_incoming(service, incoming)),
        };
        let endpoint = Channel::from_shared(format!("http://{address}")).expect("a valid URL");
        endpoint.connect().await.expect("the server is listening")
    }

    /// Calls through both client layers.
    pub fn configured(channel: Channel, config: &ServiceConfig) -> Self {
        let client = ProbeClient::new(config.layer(PropagateDeadlineLayer.layer(channel)));
        Self::new(move |task| {
            let mut client = client.clone();
            async move { client.unary(task).await.map(drop) }
        })
    }

    /// Calls with baseline tonic, with a timeout on each call.
    pub fn stock(channel: Channel, timeout: Duration) -> Self {
        Self::new(move |task| {
            let (mut client, mut request) = (ProbeClient::new(channel.clone()), Request::new(task));
            request.set_timeout(timeout);
            async move { client.unary(request).await.map(drop) }
        })
    }
}

type NoReplies = Empty<Result<Reply, Status>>;

#[tonic::async_trait]
impl Probe for Method {
    type DownloadStream = NoReplies;
    type ChatStream = NoReplies;

    async fn unary(&self, request: Request<Task>) -> Result<Response<Reply>, Status> {
        self.call(request.into_inner()).await.map(|()| Response::new(Reply::default()))
    }

    async fn download(&self, _: Request<Task>) -> Result<Response<NoReplies>, Status> {
        Err(Status::unimplemented("only Unary is served"))
    }

    async fn upload(&self, _: Request<Streaming<Task>>) -> Result<Response<Reply>, Status> {
        Err(Status::unimplemented("only Unary is served"))
    }

    async fn chat(&self, _: Request<Streaming<Task>>) -> Result<Response<NoReplies>, Status> {
        Err(Status::unimplemented("only Unary is served"))
    }
}

pub struct Call {
    /// When it was due, from the start of the load.
    pub at: Duration,
    /// From when it was due, if it succeeded.
    pub latency: Option<Duration>,
}

/// Makes `rate` calls a second at random, whatever becomes of earlier ones.
///
/// A task's `count` is when its call was due, in milliseconds from `start`.
pub async fn load(client: &Method, start: Instant, rate: f64, length: Duration) -> Vec<Call> {
    let (mut rng, mut at, mut calls) = (fastrand::Rng::with_seed(1), Duration::ZERO, Vec::new());
    while at < length {
        sleep_until(start + at).await;
        let call = client.call(Task { count: at.as_millis() as u64, ..Task::default() });
        let score = move |result: Result<(), _>| Call {
            at,
            latency: result.ok().map(|()| (start + at).elapsed()),
        };
        calls.push(tokio::spawn(call.map(score)));
        at += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / rate);
    }
    join_all(calls).await.into_iter().map(|call| call.expect("no call panics")).collect()
}
