//! Calls that fail for want of a connection.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::watch,
    task::JoinSet,
};
use tonic::{
    Code,
    body::Body,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{ServiceExt, service_fn};
use tower_deadline::{
    DeadlineLayer, Layer, PropagateDeadlineLayer, retry::ServiceConfig, shutdown::LingeringListener,
};
use tower_deadline_interop::{TestProbe, ms, serve_tonic};
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient, probe_server::ProbeServer};

const CONFIG: &str = r#"{"methodConfig": [{"name": [{}], "timeout": "60s", "retryPolicy": {
    "maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1,
    "retryableStatusCodes": ["UNAVAILABLE"]}}]}"#;

#[tokio::test]
async fn each_attempt_dials_again() {
    let server = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    for (refusals, expected) in [(2, Ok(true)), (3, Err(Code::Unavailable))] {
        let (address, mut dials) = (server.address, 0..);
        let connector = service_fn(move |_| {
            let is_refused = dials.next() < Some(refusals);
            async move {
                if is_refused {
                    return Err(io::Error::from(io::ErrorKind::ConnectionRefused));
                }
                TcpStream::connect(address).await.map(TokioIo::new)
            }
        });
        let endpoint = Channel::from_shared(server.url("")).unwrap();
        let channel = PropagateDeadlineLayer.layer(endpoint.connect_with_connector_lazy(connector));
        let mut client = ProbeClient::new(ServiceConfig::from_json(CONFIG).unwrap().layer(channel));

        let reply = client.unary(Task::default()).await.map_err(|status| status.code());
        assert_eq!(reply.map(|reply| reply.into_inner().budget_us.is_some()), expected);
    }
}

const WAIT_FOR_READY: &str =
    r#"{"methodConfig": [{"name": [{}], "timeout": "20s", "waitForReady": true}]}"#;

#[tokio::test]
async fn wait_for_ready_outlasts_the_connect_timeout_of_a_custom_connector() {
    let server = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    let (address, mut dials) = (server.address, 0..);
    let connector = service_fn(move |_| {
        let hangs = dials.next() < Some(2);
        async move {
            if hangs {
                std::future::pending::<()>().await;
            }
            TcpStream::connect(address).await.map(TokioIo::new)
        }
    });
    let endpoint = Channel::from_shared(server.url("")).unwrap().connect_timeout(ms(100));
    let channel = PropagateDeadlineLayer.layer(endpoint.connect_with_connector_lazy(connector));
    let config = ServiceConfig::from_json(WAIT_FOR_READY).unwrap();
    ProbeClient::new(config.layer(channel)).unary(Task::default()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn wait_for_ready_sends_each_call_once_while_a_busy_server_restarts() {
    const CALLER_COUNT: u32 = 16;
    const CALLS_PER_CALLER: u32 = 200;
    // It keeps the port from other tests while no server listens.
    let reservation = TcpSocket::new_v4().unwrap();
    reservation.set_reuseaddr(true).unwrap();
    reservation.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = reservation.local_addr().unwrap();

    let (run_count, mut observed_count) = watch::channel(0);
    let counter = run_count.clone();
    // A unary handler runs once its message has arrived. hyper can abandon a stream before that.
    let count_messages = move |body: Body| {
        let counter = counter.clone();
        Body::new(body.inspect_frame(move |frame| {
            let is_message = frame.data_ref().is_some_and(|data| !data.is_empty());
            counter.send_modify(|count| *count += u32::from(is_message));
        }))
    };
    let service = ProbeServer::new(TestProbe::default())
        .map_request(move |request: http::Request<Body>| request.map(&count_messages));
    let servers = tokio::spawn(async move {
        loop {
            let restart_at = *observed_count.borrow() + 100;
            let stop = observed_count.wait_for(|&count| count >= restart_at).map(drop);
            let incoming = TcpIncoming::bind(address).unwrap().with_nodelay(Some(true));
            let (server, incoming) = (Server::builder(), LingeringListener::new(incoming));
            server.serve_with_incoming_shutdown(service.clone(), incoming, stop).await.unwrap();
        }
    });

    let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    let config = ServiceConfig::from_json(WAIT_FOR_READY).unwrap();
    let client = ProbeClient::new(config.layer(PropagateDeadlineLayer.layer(channel)));
    let mut callers = JoinSet::new();
    for mut client in vec![client; CALLER_COUNT as usize] {
        callers.spawn(async move {
            for _ in 0..CALLS_PER_CALLER {
                client.unary(Task::default()).await.unwrap();
            }
        });
    }
    callers.join_all().await;
    servers.abort();
    assert_eq!(*run_count.borrow(), CALLER_COUNT * CALLS_PER_CALLER);
}

#[tokio::test]
async fn a_call_whose_connection_closed_before_it_left_is_resent_with_no_policy() {
    let calls = Arc::new(AtomicU32::new(0));
    let counter = calls.clone();
    let closed = service_fn(move |request: http::Request<Body>| {
        counter.fetch_add(1, Relaxed);
        async {
            let (socket, _peer) = tokio::io::duplex(1024);
            let (mut sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
            let response = sender.send_request(request);
            drop(connection);
            response.await
        }
    });
    let channel = ServiceConfig::from_json("{}").unwrap().layer(closed);
    channel.oneshot(http::Request::new(Body::empty())).await.unwrap_err();
    assert_eq!(calls.load(Relaxed), 1 + 5);
}
