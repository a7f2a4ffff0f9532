//! Stock clients of each kind. Each asserts that it gets a reply or an error that it can see.

use futures_util::{StreamExt, TryStreamExt, future::ready};
use http::{Request, StatusCode};
use http_body_util::Empty;
use hyper::{client::conn::http2, ext::Protocol};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::JoinSet,
};
use tokio_tungstenite::{
    WebSocketStream, client_async,
    tungstenite::{Message, protocol::Role},
};
use tonic::{Code, Status, Streaming, transport::Channel};
use tower_deadline_proto::probe::{Reply, Task, probe_client::ProbeClient};

/// No caller makes more calls than this, even if the server never stops.
const MOST_CALLS: u64 = 5000;

async fn connect(grpc: &str) -> ProbeClient<Channel> {
    ProbeClient::connect(format!("http://{grpc}")).await.unwrap()
}

pub fn http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

async fn endless_download(grpc: &str, wait_ms: u64, bytes: usize) -> Streaming<Reply> {
    let task = Task { wait_ms, count: u64::MAX, payload: vec![0; bytes] };
    connect(grpc).await.download(task).await.unwrap().into_inner()
}

async fn read_to_error(replies: Streaming<Reply>) -> Status {
    replies.try_for_each(|_| ready(Ok(()))).await.expect_err("a cut stream looked complete")
}

/// Starts quick unary calls in a loop, a unary call that never ends, and a stream that is read.
pub async fn grpc(grpc: &str, callers: &mut JoinSet<()>) {
    let mut client = connect(grpc).await;
    let mut stuck = client.clone();
    callers.spawn(async move {
        let status = stuck.unary(Task { wait_ms: 3_600_000, ..Task::default() }).await.unwrap_err();
        assert_eq!(status.code(), Code::Unavailable, "{status}");
        assert!(status.message().contains("shut"), "{status}");
    });
    callers.spawn(async move {
        for count in 0..MOST_CALLS {
            match client.unary(Task { wait_ms: 5, count, ..Task::default() }).await {
                Ok(reply) => assert_eq!(reply.into_inner().count, count),
                Err(status) => return assert!(count > 0, "{status}"),
            }
        }
        panic!("the server never stopped serving");
    });
    let replies = endless_download(grpc, 10, 100).await;
    callers.spawn(async {
        let status = read_to_error(replies).await;
        assert_eq!(status.code(), Code::Unavailable, "{status}");
        assert!(status.message().contains("shut"), "{status}");
    });
}

/// Asks for commits until the server refuses. Returns those that were answered with 200.
///
/// With a `timeout` shorter than a commit, each one outlives its caller.
pub async fn commits(http: String, caller: usize, timeout: &str) -> Vec<String> {
    let (client, mut confirmed) = (http_client(), Vec::new());
    for call in 0..MOST_CALLS {
        let id = format!("{caller}-{call}");
        let request = client.get(format!("http://{http}/commit/{id}"));
        match request.header("grpc-timeout", timeout).send().await.map(|it| it.status()) {
            Ok(StatusCode::OK) => confirmed.push(id),
            Ok(StatusCode::GATEWAY_TIMEOUT) => {}
            Ok(StatusCode::SERVICE_UNAVAILABLE) | Err(_) => return confirmed,
            Ok(status) => panic!("commit {id} got {status}"),
        }
    }
    panic!("the server never stopped serving");
}

/// Opens one WebSocket over HTTP/1.1 and one over HTTP/2.
pub async fn websockets(http: &str, callers: &mut JoinSet<()>) {
    let connect = async || TcpStream::connect(http).await.unwrap();
    let (socket, _) =
        client_async(format!("ws://{http}/websocket"), connect().await).await.unwrap();
    callers.spawn(expect_close_frame(socket));

    let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(connect().await));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let request = Request::connect(format!("http://{http}/websocket"))
        .extension(Protocol::from_static("websocket"))
        .header("sec-websocket-version", "13")
        .body(Empty::<bytes::Bytes>::new());
    let response = sender.send_request(request.unwrap()).await.unwrap();
    let upgraded = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    let socket = WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await;
    callers.spawn(expect_close_frame(socket));
}

async fn expect_close_frame(mut socket: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>) {
    match socket.next().await {
        Some(Ok(Message::Close(Some(frame)))) => assert_eq!(frame.reason, "shutdown"),
        other => panic!("the socket ended with {other:?}"),
    }
}

/// Opens a gRPC stream and an HTTP/1.1 one, and reads neither until the result is awaited.
pub async fn stalled_readers(grpc: &str, http: &str) -> impl Future<Output = ()> + use<> {
    let replies = endless_download(grpc, 0, 1 << 16).await;
    let response = http_client().get(format!("http://{http}/endless")).send().await.unwrap();
    async {
        read_to_error(replies).await;
        assert!(response.bytes().await.is_err(), "a cut body looked complete");
    }
}
