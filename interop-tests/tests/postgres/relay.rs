//! Stands between a pool and the server, to count messages and to stage races.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    time::{Instant, sleep, sleep_until},
};
use tower_deadline_interop::ms;

const READY_FOR_QUERY: &[u8] = b"Z\0\0\0\x05";

#[derive(Default)]
pub struct Relay {
    traps: Mutex<Vec<(&'static str, oneshot::Sender<Held>)>>,
    replacements: Mutex<Vec<(&'static str, &'static str)>>,
    connect_ms: AtomicU64,
    reply_ms: AtomicU64,
    round_trip_ms: AtomicU64,
    connections: AtomicUsize,
    round_trips: AtomicUsize,
}

/// A message on its way to the server.
#[derive(Debug)]
pub struct Held(oneshot::Sender<Fate>);

#[derive(Debug, PartialEq)]
pub enum Fate {
    Delivered,
    /// It is delivered, but the connection breaks in place of the answer.
    Unanswered,
}

impl Held {
    pub fn release(self, fate: Fate) {
        self.0.send(fate).unwrap();
    }
}

impl Relay {
    /// Returns the relay and its port. It ends with the test's runtime.
    pub async fn start(server: (String, u16)) -> (Arc<Self>, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let relay = Arc::new(Self::default());
        let accepting = relay.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                accepting.connections.fetch_add(1, SeqCst);
                tokio::spawn(accepting.clone().forward(client, server.clone()));
            }
        });
        (relay, port)
    }

    /// From this call on, stops the first message that contains `text`.
    pub fn hold(&self, text: &'static str) -> impl Future<Output = Held> + use<> {
        let (trap, caught) = oneshot::channel();
        self.traps.lock().unwrap().push((text, trap));
        async { caught.await.unwrap() }
    }

    /// Adds `millis` to each round trip of a new connection, and makes its login take five.
    pub fn set_round_trip(&self, millis: u64) {
        self.round_trip_ms.store(millis, SeqCst);
        // The startup message and the password take two.
        self.delay_connections(3 * millis);
    }

    pub fn delay_connections(&self, millis: u64) {
        self.connect_ms.store(millis, SeqCst);
    }

    pub fn delay_replies(&self, millis: u64) {
        self.reply_ms.store(millis, SeqCst);
    }

    /// Changes `text` in each message to the server. `with` must be as long.
    pub fn replace(&self, text: &'static str, with: &'static str) {
        self.replacements.lock().unwrap().push((text, with));
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    pub fn round_trips(&self) -> usize {
        self.round_trips.load(SeqCst)
    }

    async fn forward(
        self: Arc<Self>,
        mut client: TcpStream,
        server: (String, u16),
    ) -> io::Result<()> {
        delay(&self.connect_ms).await;
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        if let millis @ 1.. = self.round_trip_ms.load(SeqCst) {
            return forward_with_latency(client, server, ms(millis)).await;
        }
        let (mut request, mut reply) = (vec![0; 1 << 16], vec![0; 1 << 16]);
        loop {
            tokio::select! {
                read = client.read(&mut request) => {
                    let request = &mut request[..read.unwrap_or(0)];
                    self.rewrite(request);
                    let fate = self.fate_of(request).await;
                    server.write_all(request).await?;
                    if fate == Fate::Unanswered {
                        return server.read(&mut reply).await.map(drop);
                    }
                    if request.is_empty() {
                        return Ok(());
                    }
                }
                read = server.read(&mut reply) => {
                    let reply = &reply[..read?];
                    delay(&self.reply_ms).await;
                    self.round_trips.fetch_add(occurrences(READY_FOR_QUERY, reply), SeqCst);
                    client.write_all(reply).await?;
                    if reply.is_empty() {
                        return Ok(());
                    }
                }
            }
        }
    }

    fn rewrite(&self, request: &mut [u8]) {
        for (text, with) in self.replacements.lock().unwrap().iter() {
            if let Some(at) = request.windows(text.len()).position(|it| it == text.as_bytes()) {
                request[at..][..text.len()].copy_from_slice(with.as_bytes());
            }
        }
    }

    async fn fate_of(&self, request: &[u8]) -> Fate {
        let is_in_request = |text: &str| occurrences(text.as_bytes(), request) > 0;
        let sprung = self.traps.lock().unwrap().extract_if(.., |it| is_in_request(it.0)).next();
        let Some((_, trap)) = sprung else { return Fate::Delivered };
        let (decide, fate) = oneshot::channel();
        trap.send(Held(decide)).unwrap();
        fate.await.unwrap_or(Fate::Delivered)
    }
}

/// Delays each reply without blocking the next, so that pipelining works as on a network.
async fn forward_with_latency(
    mut client: TcpStream,
    mut server: TcpStream,
    latency: Duration,
) -> io::Result<()> {
    let ((mut client_reader, mut client_writer), (mut server_reader, mut server_writer)) =
        (client.split(), server.split());
    let (sender, mut replies) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 1 << 13];
        while let Ok(length @ 1..) = server_reader.read(&mut buffer).await {
            _ = sender.send((Instant::now() + latency, buffer[..length].to_vec()));
        }
        sleep(latency).await;
    };
    let write = async {
        while let Some((due_at, reply)) = replies.recv().await {
            sleep_until(due_at).await;
            client_writer.write_all(&reply).await?;
        }
        Ok(())
    };
    tokio::select! {
        copied = tokio::io::copy(&mut client_reader, &mut server_writer) => copied.map(drop),
        ((), written) = async { tokio::join!(read, write) } => written,
    }
}

async fn delay(millis: &AtomicU64) {
    match millis.load(SeqCst) {
        0 => {}
        millis => sleep(ms(millis)).await,
    }
}

fn occurrences(needle: &[u8], bytes: &[u8]) -> usize {
    bytes.windows(needle.len()).filter(|window| *window == needle).count()
}
