//! An HTTP/2 server that answers each attempt as its script says, in ways that tonic's cannot.

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, OnceLock},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, server::SendResponse};
use http::{HeaderMap, Request, Response};
use serde::Deserialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    sync::mpsc,
    time::{Instant, sleep},
};
use tower_deadline_interop::{Served, ms};

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    status: u16,
    pushback: Option<String>,
    after_ms: u64,
    /// Whether it answers without reading the request.
    unread: bool,
    act: Act,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Act {
    /// A message and trailers for OK, and trailers only for any other status.
    #[default]
    Answer,
    /// A head, and then the status in trailers.
    HeadFirst,
    /// The status is an HTTP one, as from a proxy.
    Http,
    RefuseStream,
    ResetStream,
    CloseConnection,
    /// A GOAWAY that counts this stream as processed.
    GoAwayAfter,
    /// A GOAWAY that does not. It must be the first step.
    GoAwayBefore,
}

/// For each attempt, its count of previous ones and whether its body was the expected one.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<(u32, bool)>>>);

impl Log {
    pub fn attempts(&self) -> Vec<u32> {
        self.0.lock().unwrap().iter().map(|attempt| attempt.0).collect()
    }

    pub fn were_requests_intact(&self) -> bool {
        self.0.lock().unwrap().iter().all(|attempt| attempt.1)
    }

    /// Returns the attempt's place in the script.
    fn add(&self, previous: u32, is_intact: bool) -> usize {
        let mut attempts = self.0.lock().unwrap();
        attempts.push((previous, is_intact));
        attempts.len() - 1
    }
}

/// How the server is unavailable at first.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Outage {
    /// It refuses connections for this long, from when the client says that it starts.
    refuse_ms: u64,
    /// It answers UNAVAILABLE for this long, from the first attempt.
    unavailable_ms: u64,
}

pub struct Server {
    pub address: SocketAddr,
    /// A client connects here just before its first call, because a peer's start-up time varies.
    pub start_signal: Served,
    pub log: Log,
}

struct Script {
    outage: Outage,
    first_attempt: OnceLock<Instant>,
    steps: Vec<Step>,
    request_body: Vec<u8>,
    log: Log,
}

impl Script {
    fn step(&self, index: usize) -> &Step {
        &self.steps[index.min(self.steps.len() - 1)]
    }
}

pub async fn start(steps: Vec<Step>, outage: Outage, request_body: Vec<u8>) -> Server {
    let log = Log::default();
    let mut goes_away = steps[0].act == Act::GoAwayBefore;
    let first_attempt = OnceLock::new();
    let script = Arc::new(Script { outage, first_attempt, steps, request_body, log: log.clone() });
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let start_signal = Served::start(async move |signals| {
        let listener = match outage.refuse_ms {
            0 => socket.listen(128),
            refuse_ms => {
                signals.accept().await.unwrap();
                sleep(ms(refuse_ms)).await;
                socket.listen(128)
            }
        };
        let listener = listener.unwrap();
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            if std::mem::take(&mut goes_away) {
                tokio::spawn(go_away(socket, script.log.clone()));
            } else {
                tokio::spawn(serve(socket, script.clone()));
            }
        }
    });
    Server { address, start_signal: start_signal.await, log }
}

/// h2 counts every stream that it has read as processed, so these frames are written by hand.
async fn go_away(mut socket: TcpStream, log: Log) -> io::Result<u64> {
    const HEADERS: u8 = 1;
    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const GOAWAY_AFTER_NO_STREAM: [u8; 17] = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    socket.write_all(&SETTINGS).await?;
    let (mut preface, mut header) = ([0; 24], [0; 9]);
    socket.read_exact(&mut preface).await?;
    while header[3] != HEADERS {
        socket.read_exact(&mut header).await?;
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        socket.read_exact(&mut vec![0; length as usize]).await?;
    }
    log.add(0, true);
    socket.write_all(&GOAWAY_AFTER_NO_STREAM).await?;
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
}

async fn serve(socket: TcpStream, script: Arc<Script>) -> Result<(), h2::Error> {
    let mut connection = h2::server::handshake(socket).await?;
    let (to_connection, mut acts) = mpsc::unbounded_channel();
    loop {
        tokio::select! {
            accepted = connection.accept() => {
                let Some((request, respond)) = accepted.transpose()? else { return Ok(()) };
                tokio::spawn(answer(request, respond, script.clone(), to_connection.clone()));
            }
            Some(act) = acts.recv() => match act {
                Act::GoAwayAfter => connection.abrupt_shutdown(Reason::INTERNAL_ERROR),
                _ => return Ok(()),
            },
        }
    }
}

async fn answer(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    script: Arc<Script>,
    to_connection: mpsc::UnboundedSender<Act>,
) -> Result<(), h2::Error> {
    let (head, mut body) = request.into_parts();
    let mut received = Vec::new();
    let is_unread = script.step(script.log.attempts().len()).unread;
    while !is_unread && let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        received.extend_from_slice(&chunk);
    }
    let previous = head.headers.get("grpc-previous-rpc-attempts");
    let previous = previous.map_or(0, |value| value.to_str().unwrap().parse().unwrap());
    let index = script.log.add(previous, is_unread || received == script.request_body);
    let is_unavailable =
        script.first_attempt.get_or_init(Instant::now).elapsed() < ms(script.outage.unavailable_ms);
    let unavailable = Step { status: 14, ..Step::default() };
    let step = if is_unavailable { &unavailable } else { script.step(index) };
    sleep(ms(step.after_ms)).await;

    let mut status = HeaderMap::new();
    status.insert("grpc-status", step.status.into());
    if let Some(pushback) = &step.pushback {
        status.insert("grpc-retry-pushback-ms", pushback.parse().unwrap());
    }
    let mut head = Response::builder().header("content-type", "application/grpc").body(()).unwrap();
    match step.act {
        Act::Answer if step.status != 0 => {
            head.headers_mut().extend(status);
            respond.send_response(head, true)?;
        }
        Act::Answer | Act::HeadFirst => {
            let mut stream = respond.send_response(head, false)?;
            if step.status == 0 {
                stream.send_data(Bytes::from_static(&[0; 5]), false)?;
            }
            stream.send_trailers(status)?;
        }
        Act::Http => {
            respond
                .send_response(Response::builder().status(step.status).body(()).unwrap(), true)?;
        }
        Act::RefuseStream => respond.send_reset(Reason::REFUSED_STREAM),
        Act::ResetStream => respond.send_reset(Reason::INTERNAL_ERROR),
        Act::CloseConnection | Act::GoAwayAfter | Act::GoAwayBefore => {
            to_connection.send(step.act).unwrap();
            // Dropping the stream first would reset it.
            poll_fn(|cx| respond.poll_reset(cx)).await?;
        }
    }
    Ok(())
}
