//! How often a burst of short budgets makes h2 close the connection, with and without the server's limit.

use std::{
    convert::Infallible,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::StreamExt;
use http::{Request, Response};
use tokio::{runtime::Runtime, task::JoinSet, time::sleep};
use tonic::{
    service::interceptor::InterceptedService,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer};
use tower_deadline_benches::{
    rounds::runtime,
    stack::{GRPC_TIMEOUT, Unary, outgoing},
};

const RUNS: usize = 20;
const CALLS: u64 = 300;

/// Starts a server whose handlers never answer. Returns its URL and its count of connections.
fn serve(runtime: &Runtime, is_layered: bool, limit: Option<usize>) -> (String, Arc<AtomicUsize>) {
    let _entered = runtime.enter();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
    let (url, connections) = (format!("http://{}", incoming.local_addr().unwrap()), Arc::default());
    let count: Arc<AtomicUsize> = Arc::clone(&connections);
    let incoming = incoming.inspect(move |_| _ = count.fetch_add(1, SeqCst));
    let server = Server::builder().http2_max_pending_accept_reset_streams(limit);
    let hangs = service_fn(|_| pending::<Result<Response<Unary>, Infallible>>());
    match is_layered {
        true => runtime.spawn(server.serve_with_incoming(DeadlineLayer.layer(hangs), incoming)),
        false => runtime.spawn(server.serve_with_incoming(hangs, incoming)),
    };
    (url, connections)
}

async fn call(channel: Channel, is_layered: bool, budget_ms: u64) {
    let mut request: Request<Unary> = outgoing();
    request.headers_mut().insert(&GRPC_TIMEOUT, format!("{budget_ms}m").parse().unwrap());
    let channel = InterceptedService::new(channel, Ok);
    match is_layered {
        true => drop(PropagateDeadlineLayer.layer(channel).oneshot(request).await),
        false => drop(channel.oneshot(request).await),
    }
}

fn is_connection_closed(is_layered: bool, limit: Option<usize>, pause: Duration) -> bool {
    let (server, client) = (runtime(1), runtime(2));
    let (url, connections) = serve(&server, is_layered, limit);
    client.block_on(async {
        let channel = Channel::from_shared(url).unwrap().connect().await.unwrap();
        // This blocks the server's only worker.
        let paused = server.spawn(async move { std::thread::sleep(pause) });
        let burst = (0..CALLS).map(|index| call(channel.clone(), is_layered, 5 + index % 31));
        burst.collect::<JoinSet<_>>().join_all().await;
        paused.await.unwrap();
        sleep(Duration::from_millis(30)).await;
        // If the connection was closed, this opens another.
        call(channel, is_layered, 30).await;
    });
    connections.load(SeqCst) > 1
}

fn main() {
    println!("| the server pauses for | its limit | stock | layers |\n|--:|--:|--:|--:|");
    for pause in [0, 10, 50].map(Duration::from_millis) {
        for (name, limit) in [("20", None), ("2,048", Some(2048))] {
            let closed = |is_layered| {
                (0..RUNS).filter(|_| is_connection_closed(is_layered, limit, pause)).count()
            };
            println!("| {pause:?} | {name} | {} | {} |", closed(false), closed(true));
        }
    }
}
