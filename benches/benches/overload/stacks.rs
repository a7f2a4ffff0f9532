//! The servers under test: one tonic service, behind each kind of limit.

use std::{
    hint::spin_loop,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use clap::ValueEnum;
use futures_util::{FutureExt, stream::BoxStream};
use little_loadshedder::{LoadShedLayer, LoadShedResponse};
use tokio::runtime::Runtime;
use tonic::{
    Request, Response, Status, Streaming,
    body::Body,
    transport::{Endpoint, server::TcpIncoming},
};
use tower::{BoxError, Service, ServiceBuilder};
use tower_acc::{ConcurrencyLimitLayer, Vegas};
use tower_deadline::{
    DeadlineLayer,
    admission::{AdmissionLayer, Semaphore},
};
use tower_deadline_benches::rounds::runtime;
use tower_deadline_proto::probe::{
    Reply, Task,
    probe_client::ProbeClient,
    probe_server::{Probe, ProbeServer},
};

use crate::{
    cases::{Case, Handler},
    load::Client,
};

const CONNECTIONS: usize = 16;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Stack {
    Adaptive,
    /// `Semaphore::new`, with the limit that suits the case.
    Fixed,
    Stock,
    /// tower's `LoadShed`, with the limit that suits the case.
    LoadShed,
    /// The same around a `Buffer` that holds half a budget's worth of work.
    Buffer,
    /// Vegas with its defaults, behind `LoadShed`.
    TowerAcc,
    /// With the case's latency bound as its target.
    LittleLoadshedder,
}

impl Stack {
    pub fn name(self) -> &'static str {
        match self {
            Self::Adaptive => "adaptive",
            Self::Fixed => "fixed semaphore",
            Self::Stock => "baseline tonic",
            Self::LoadShed => "LoadShed",
            Self::Buffer => "Buffer",
            Self::TowerAcc => "tower-acc",
            Self::LittleLoadshedder => "little-loadshedder",
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Adaptive | Self::Fixed)
    }

    /// Starts a server on a runtime of its own.
    pub fn start(self, case: Case, workers: usize) -> Server {
        let runtime = runtime(workers);
        let _entered = runtime.enter();
        let service = ProbeServer::new(Handler::start(case, spin));
        let (stack, limit) = (ServiceBuilder::new(), suitable_limit(&case, workers));
        let ours = |admission| stack.clone().layer(DeadlineLayer).layer(admission);
        let overloaded = || Status::unavailable("overloaded");
        let shedding = stack.clone().map_err(move |_: BoxError| overloaded()).load_shed();
        let address = match self {
            Self::Adaptive => serve(ours(AdmissionLayer::adaptive()).service(service)),
            Self::Fixed => {
                serve(ours(AdmissionLayer::concurrency(Semaphore::new(limit))).service(service))
            }
            Self::Stock => serve(service),
            Self::LoadShed => serve(shedding.concurrency_limit(limit).service(service)),
            Self::Buffer => {
                let rounds = (case.mean_budget() / 2).div_duration_f64(case.work(case.wait.mean()));
                let size = (rounds * case.slots(workers) as f64).ceil() as usize;
                serve(shedding.buffer(size).concurrency_limit(limit).service(service))
            }
            Self::TowerAcc => {
                serve(shedding.layer(ConcurrencyLimitLayer::new(Vegas::default())).service(service))
            }
            Self::LittleLoadshedder => {
                let shedder = LoadShedLayer::new(0.01, case.latency_bound());
                let answer = move |response| match response {
                    LoadShedResponse::Inner(response) => response,
                    LoadShedResponse::Overload => overloaded().into_http(),
                };
                serve(stack.map_response(answer).layer(shedder).service(service))
            }
        };
        Server { address, _runtime: runtime }
    }
}

/// The limit that someone who knew the work would set.
fn suitable_limit(case: &Case, workers: usize) -> usize {
    if case.is_cpu_bound() {
        workers * (2 + case.wait.mean().div_duration_f64(case.compute) as usize)
    } else if case.has_bottleneck() {
        case.slots(workers)
    } else {
        8 * case.slots(workers)
    }
}

fn serve<S, B>(service: S) -> SocketAddr
where
    S: Service<http::Request<Body>, Response = http::Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError> + Send,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let address = incoming.local_addr().expect("it is bound");
    // Otherwise h2 closes the connections of a server that falls behind its callers' resets.
    let server = tonic::transport::Server::builder()
        .http2_max_pending_accept_reset_streams(Some(usize::MAX))
        .serve_with_incoming(service, incoming.with_nodelay(Some(true)));
    tokio::spawn(server);
    address
}

/// Dropping it stops the server.
pub struct Server {
    address: SocketAddr,
    _runtime: Runtime,
}

impl Server {
    pub async fn connect(&self) -> Client {
        let endpoint = Endpoint::try_from(format!("http://{}", self.address)).expect("a valid URI");
        let mut clients = Vec::new();
        for _ in 0..CONNECTIONS {
            clients.push(ProbeClient::new(endpoint.connect().await.expect("the server is up")));
        }
        let calls = AtomicUsize::new(0);
        Arc::new(move |call| {
            let mut client = clients[calls.fetch_add(1, Ordering::Relaxed) % CONNECTIONS].clone();
            let task = Task { count: call.wait.as_micros() as u64, ..Task::default() };
            let mut request = Request::new(task);
            request.set_timeout(call.budget);
            async move { client.unary(request).await.is_ok() }.boxed()
        })
    }
}

fn spin(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        spin_loop();
    }
}

type Replies = BoxStream<'static, Result<Reply, Status>>;

fn unused<T>() -> Result<T, Status> {
    Err(Status::unimplemented("only unary calls are measured"))
}

#[tonic::async_trait]
impl Probe for Handler {
    type DownloadStream = Replies;
    type ChatStream = Replies;

    /// The task's `count` is its wait in microseconds.
    async fn unary(&self, request: Request<Task>) -> Result<Response<Reply>, Status> {
        self.run(Duration::from_micros(request.get_ref().count)).await;
        Ok(Response::new(Reply::default()))
    }

    async fn download(&self, _: Request<Task>) -> Result<Response<Replies>, Status> {
        unused()
    }

    async fn upload(&self, _: Request<Streaming<Task>>) -> Result<Response<Reply>, Status> {
        unused()
    }

    async fn chat(&self, _: Request<Streaming<Task>>) -> Result<Response<Replies>, Status> {
        unused()
    }
}
