//! Runs one program through one scenario, on a runtime of its own.

use std::sync::Arc;

use futures_util::{StreamExt, future::join_all};
use http::Request;
use hyper::body::Incoming;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    runtime,
    task::{LocalSet, spawn_local},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Endpoint, Server};
use tower::{ServiceExt, service_fn};
use tower_deadline_proto::probe::probe_server::ProbeServer;

use crate::{
    caller::{Client, URL, make_call},
    context::{Context, Program},
    handler::Application,
    link::{self, Connector, Listener},
    outgoing::Backend,
    scenario::{Hop, Ms, Protocol, Scenario},
    stack::StackBuilder,
    trace::Trace,
};

/// The README's server setting. Every program has it.
const MAX_PENDING_RESETS: usize = 1_000;
/// Long enough after the last call for all work that will ever end to do so.
const DRAIN_DURATION: Ms = 120_000;

pub fn run_program(scenario: &Scenario, program: Program) -> Trace {
    let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    LocalSet::new().block_on(&runtime.unwrap(), async {
        let context = Context::new(scenario, program);
        let backend = (scenario.hops.len() > 1)
            .then(|| Arc::new(Backend::new(&context, start_hop(&context, 1, None))));
        let client = start_hop(&context, 0, backend);
        let callers = scenario.calls.iter().enumerate().map(|(index, call)| {
            let (context, mut client) = (context.clone(), client.clone());
            let keeps_client = call.keeps_client;
            spawn_local(async move {
                make_call(&context, index, &mut client).await;
                keeps_client.then_some(client)
            })
        });
        // The clients stay alive, so that closing a connection cannot mask a missing reset.
        let _kept_clients = join_all(callers).await;
        context.sleep(DRAIN_DURATION).await;
        context.copy_trace()
    })
}

/// Starts the server of `hop`, and returns its client.
fn start_hop(context: &Arc<Context>, hop: usize, backend: Option<Arc<Backend>>) -> Client {
    let (connector, listener) = link::create_listener(context);
    let application = Application { context: context.clone(), backend };
    if context.scenario.protocol == Protocol::Grpc {
        spawn_local(serve_grpc(application, hop, listener));
        create_grpc_client(context, hop, connector)
    } else {
        spawn_local(serve_http(application, hop, listener));
        create_http_client(context, hop, connector)
    }
}

fn create_grpc_client(context: &Arc<Context>, hop: usize, connector: Connector) -> Client {
    let Scenario { hops, network, .. } = &context.scenario;
    let mut endpoint = Endpoint::from_static(URL)
        .initial_stream_window_size(network.window)
        .initial_connection_window_size(network.window);
    if let Some(limit) = hops[hop].client.channel_limit {
        endpoint = endpoint.concurrency_limit(limit);
    }
    let connect = || endpoint.connect_with_connector_lazy(connector.clone());
    Client::Grpc(StackBuilder { context, hop }.build_client(connect))
}

fn create_http_client(context: &Arc<Context>, hop: usize, connector: Connector) -> Client {
    let Scenario { protocol, network, .. } = &context.scenario;
    let mut builder = legacy::Client::builder(TokioExecutor::new());
    builder
        .pool_idle_timeout(None)
        .http2_only(*protocol == Protocol::Http2)
        .http2_initial_stream_window_size(network.window)
        .http2_initial_connection_window_size(network.window);
    let connect = || builder.build::<_, axum::body::Body>(connector.clone());
    Client::Http(StackBuilder { context, hop }.build_client(connect))
}

async fn serve_grpc(application: Application, hop: usize, listener: Listener) {
    let context = &application.context.clone();
    let (Hop { server, .. }, network) = (&context.scenario.hops[hop], &context.scenario.network);
    let mut builder = Server::builder()
        .http2_max_pending_accept_reset_streams(Some(MAX_PENDING_RESETS))
        .max_concurrent_streams(server.max_streams)
        .initial_stream_window_size(network.window)
        .initial_connection_window_size(network.window);
    if let Some(limit) = server.connection_limit {
        builder = builder.concurrency_limit_per_connection(limit);
    }
    let handler = ProbeServer::new(application);
    let service = StackBuilder { context, hop }.build_server::<tonic::body::Body>(handler);
    let incoming = UnboundedReceiverStream::new(listener).map(Ok::<_, std::io::Error>);
    builder.serve_with_incoming(service, incoming).await.unwrap();
}

async fn serve_http(application: Application, hop: usize, mut listener: Listener) {
    let context = &application.context.clone();
    let (Hop { server, .. }, network) = (&context.scenario.hops[hop], &context.scenario.network);
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http2()
        .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
        .max_concurrent_streams(server.max_streams)
        .initial_stream_window_size(network.window)
        .initial_connection_window_size(network.window);
    let handler = service_fn(move |request| application.clone().handle_http(request));
    let service = StackBuilder { context, hop }
        .build_server::<axum::body::Body>(handler)
        .map_request(|request: Request<Incoming>| request.map(axum::body::Body::new));
    while let Some(socket) = listener.recv().await {
        let service = TowerToHyperService::new(service.clone());
        spawn_local(builder.serve_connection(TokioIo::new(socket), service).into_owned());
    }
}
