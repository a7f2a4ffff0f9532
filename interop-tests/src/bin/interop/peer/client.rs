//! Makes the calls that the runner orders.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
    vec,
};

use futures_util::future;
use http::{HeaderMap, Uri};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Extensions, Request, Response, Status, body::Body, codec::CompressionEncoding::Gzip,
    metadata::MetadataMap, transport::Channel,
};
use tower::{ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tower_deadline::{CancelScope, Cause, PropagateDeadlineLayer, with_deadline};
use tower_deadline_proto::probe::{Reply, Task, probe_client::ProbeClient};

use super::{compression, metadata::text};
use crate::protocol::{Call, ECHO_INITIAL, ECHO_TRAILING, Echoes, Event, Messages, Method};

type Connection = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;
type Stub = ProbeClient<Connection>;

/// Keeps one connection to each target.
#[derive(Clone)]
pub struct Client {
    layers: bool,
    connections: Arc<Mutex<HashMap<SocketAddr, Connection>>>,
}

impl Client {
    pub fn new(layers: bool) -> Self {
        Self { layers, connections: Arc::default() }
    }

    pub fn connection(&self, target: SocketAddr) -> Connection {
        let mut connections = self.connections.lock().expect("no holder panics");
        connections.entry(target).or_insert_with(|| self.connect(target)).clone()
    }

    fn connect(&self, target: SocketAddr) -> Connection {
        let endpoint =
            Channel::from_shared(format!("http://{target}")).expect("an address is a URI");
        let channel = endpoint.connect_lazy();
        if self.layers {
            let layered = ServiceBuilder::new().layer(PropagateDeadlineLayer).service(channel);
            Connection::new(
                layered.map_response(|response| response.map(Body::new)).map_err(into_status),
            )
        } else {
            Connection::new(channel.map_err(into_status))
        }
    }

    /// A client with the path and the compression that `call` asks for.
    fn stub(&self, id: &str, target: SocketAddr, call: &Call) -> Stub {
        let mut connection = self.connection(target);
        if let Some(path) = &call.path {
            let path: Uri = path.parse().expect("a scenario's path is a URI");
            connection =
                Connection::new(connection.map_request(move |mut request: http::Request<Body>| {
                    *request.uri_mut() = path.clone();
                    request
                }));
        }
        if call.gzip.is_none() {
            return Stub::new(connection);
        }
        let watch = |messages| {
            let id = id.to_owned();
            move |body: Body| compression::watch(body, id.clone(), messages)
        };
        let (tasks, replies) = (watch(Messages::Tasks), watch(Messages::Replies));
        let watched = connection
            .map_request(move |request: http::Request<Body>| request.map(&tasks))
            .map_response(move |response| response.map(replies));
        Stub::new(Connection::new(watched)).send_compressed(Gzip).accept_compressed(Gzip)
    }

    /// Starts a call, and returns the way to cancel it.
    pub fn start(
        &self,
        id: String,
        target: SocketAddr,
        metadata: HeaderMap,
        call: Call,
    ) -> Box<dyn FnOnce()> {
        let budget = call.budget_ms.map(Duration::from_millis);
        let mut head =
            Request::from_parts(MetadataMap::from_headers(metadata), Extensions::new(), ());
        let stub = self.stub(&id, target, &call);
        if !self.layers {
            budget.inspect(|budget| head.set_timeout(*budget));
            // Dropping a call is the only way to cancel it, so there is no status from tonic.
            let (exchange, handle) = future::abortable(exchange(id.clone(), stub, head, call));
            let dropped = |_| Err(Status::cancelled("dropped by the runner"));
            tokio::spawn(async move { report_status(id, exchange.await.unwrap_or_else(dropped)) });
            return Box::new(move || handle.abort());
        }

        // The work is polled again once cancelled, so the status that it reports is the layer's.
        let exchange = exchange(id.clone(), stub, head, call);
        let scope = CancelScope::new();
        tokio::spawn(scope.run(async move {
            let result = match budget {
                Some(budget) => with_deadline(budget, exchange).await,
                None => exchange.await,
            };
            report_status(id, result);
        }));
        Box::new(move || scope.cancel(Cause::REQUESTED))
    }
}

/// The sending half of a call. Dropping it ends the stream of tasks.
struct Upload {
    call: Call,
    unsent: vec::IntoIter<usize>,
    sender: Option<UnboundedSender<Task>>,
}

impl Upload {
    /// Sends all that may be sent before the next reply.
    fn advance(&mut self) {
        let Some(sender) = &self.sender else { return };
        for size in &mut self.unsent {
            // A failed send shows its status on the next receive.
            sender.send(task(&self.call, size)).ok();
            if self.call.in_turns {
                return;
            }
        }
        if !self.call.hold_open {
            self.sender = None;
        }
    }
}

fn task(call: &Call, size: usize) -> Task {
    Task { wait_ms: call.wait_ms, count: call.count, payload: vec![0; size] }
}

async fn exchange(
    id: String,
    mut stub: Stub,
    head: Request<()>,
    call: Call,
) -> Result<Echoes, Status> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let tasks = UnboundedReceiverStream::new(receiver);
    let mut upload =
        Upload { unsent: call.sizes.clone().into_iter(), call: call.clone(), sender: Some(sender) };
    upload.advance();
    let only_task = |()| task(&call, call.sizes[0]);
    let report =
        |reply: &Reply| Event::Reply { id: id.clone(), size: reply.payload.len() }.report();
    // tonic merges the trailers of a single reply into its initial metadata.
    let single = |response: Response<Reply>| {
        report(response.get_ref());
        echoes(response.metadata(), response.metadata())
    };
    let response = match call.method {
        Method::Unary => return stub.unary(head.map(only_task)).await.map(single),
        Method::Upload => return stub.upload(head.map(|()| tasks)).await.map(single),
        Method::Download => stub.download(head.map(only_task)).await?,
        Method::Chat => stub.chat(head.map(|()| tasks)).await?,
    };
    let (initial, mut replies, _) = response.into_parts();
    while let Some(reply) = replies.message().await? {
        report(&reply);
        upload.advance();
    }
    Ok(echoes(&initial, &replies.trailers().await?.unwrap_or_default()))
}

fn echoes(initial: &MetadataMap, trailing: &MetadataMap) -> Echoes {
    let trailing = trailing.get_bin(ECHO_TRAILING).map(|value| value.as_encoded_bytes());
    Echoes {
        initial: text(initial, ECHO_INITIAL).map(str::to_owned),
        trailing: trailing.map(|base64| String::from_utf8_lossy(base64).into_owned()),
    }
}

fn report_status(id: String, result: Result<Echoes, Status>) {
    let (status, echoes) = match result {
        Ok(echoes) => (Status::ok(""), echoes),
        Err(status) => (status, Echoes::default()),
    };
    let (code, message) = (status.code().into(), status.message().to_owned());
    Event::Status { id, code, message, echoes }.report();
}

/// What tonic's client does with a transport error. rustc cannot prove a call `Send` over a boxed one.
fn into_status(error: impl Into<tower::BoxError>) -> Status {
    Status::from_error(error.into())
}
