//! An in-memory network on tokio's paused clock, with latency, a pause and a slow connect.

use std::{
    collections::VecDeque,
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{self, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::mpsc,
};
use tower::Service;

use crate::{
    context::{Context, Timer},
    scenario::{Ms, Protocol},
    wire::{Side, Tap},
};

const DEFAULT_SOCKET_BUFFER: usize = 1 << 20;
const MAX_WRITE: usize = 1 << 16;

pub type Listener = mpsc::UnboundedReceiver<Socket>;

#[derive(Clone)]
pub struct Connector {
    context: Arc<Context>,
    listener: mpsc::UnboundedSender<Socket>,
}

pub fn create_listener(context: &Arc<Context>) -> (Connector, Listener) {
    let (listener, accepted) = mpsc::unbounded_channel();
    (Connector { context: context.clone(), listener }, accepted)
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Socket>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<TokioIo<Socket>>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let Self { context, listener } = self.clone();
        Box::pin(async move {
            context.sleep(context.scenario.network.connect_duration).await;
            let tap = Tap::new(context.clone());
            let link = Arc::new(Mutex::new(Link { pipes: Default::default(), tap }));
            let [client, server] = [Side::Client, Side::Server].map(|side| Socket {
                context: context.clone(),
                side,
                link: link.clone(),
                timer: context.create_timer(),
            });
            listener.send(server).map_err(|_| io::ErrorKind::ConnectionRefused)?;
            Ok(TokioIo::new(client))
        })
    }
}

pub struct Socket {
    context: Arc<Context>,
    side: Side,
    link: Arc<Mutex<Link>>,
    timer: Timer,
}

struct Link {
    /// Indexed by the side that writes.
    pipes: [Pipe; 2],
    tap: Tap,
}

#[derive(Default)]
struct Pipe {
    /// Each write, with the time at which it arrives. An empty one is the end of the stream.
    writes: VecDeque<(Ms, Bytes)>,
    unread_bytes: usize,
    /// When the writer learns that the reader was dropped.
    broken_at: Option<Ms>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Pipe {
    fn push_bytes(&mut self, arrival: Ms, bytes: Bytes) {
        self.unread_bytes += bytes.len();
        self.writes.push_back((arrival, bytes));
        wake_task(&mut self.reader);
    }
}

fn wake_task(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

impl Socket {
    fn compute_arrival(&self) -> Ms {
        self.context.scenario.network.compute_arrival(self.context.now())
    }

    /// HTTP/2's own windows bound what it has in flight.
    fn get_capacity(&self) -> usize {
        let scenario = &self.context.scenario;
        match scenario.protocol {
            Protocol::Http1 => {
                scenario.network.window.map_or(DEFAULT_SOCKET_BUFFER, |size| size as _)
            }
            Protocol::Grpc | Protocol::Http2 => usize::MAX,
        }
    }

    fn shut_down(&self) {
        // The lock is poisoned only if the tap has panicked, and that is already a failure.
        let Ok(mut link) = self.link.lock() else { return };
        link.tap.record_close(self.side);
        link.pipes[self.side as usize].push_bytes(self.compute_arrival(), Bytes::new());
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { context, side, link, timer } = self.get_mut();
        let pipe = &mut link.lock().unwrap().pipes[1 - *side as usize];
        let Some((arrival, bytes)) = pipe.writes.front_mut() else {
            pipe.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        ready!(timer.poll_until(cx, Some(*arrival)));
        ready!(context.poll_shuffle(cx));

        let len = bytes.len().min(buf.remaining());
        buf.put_slice(&bytes[..len]);
        bytes.advance(len);
        if len > 0 && bytes.is_empty() {
            pipe.writes.pop_front();
        }
        pipe.unread_bytes -= len;
        wake_task(&mut pipe.writer);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Link { pipes, tap } = &mut *self.link.lock().unwrap();
        let pipe = &mut pipes[self.side as usize];
        let bytes = &bytes[..bytes.len().min(MAX_WRITE)];
        match pipe.broken_at {
            Some(at) if at <= self.context.now() => {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            None if pipe.unread_bytes >= self.get_capacity() => {
                pipe.writer = Some(cx.waker().clone());
                tap.record_backpressure(self.side, true);
                return Poll::Pending;
            }
            None if !bytes.is_empty() => {
                pipe.push_bytes(self.compute_arrival(), Bytes::copy_from_slice(bytes))
            }
            _ => {}
        }
        tap.record_backpressure(self.side, false);
        tap.record_write(self.side, bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        self.shut_down();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.shut_down();
        let Ok(mut link) = self.link.lock() else { return };
        let incoming = &mut link.pipes[1 - self.side as usize];
        incoming.broken_at = Some(self.compute_arrival());
        incoming.reader = None;
        wake_task(&mut incoming.writer);
    }
}

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl tonic::transport::server::Connected for Socket {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}
