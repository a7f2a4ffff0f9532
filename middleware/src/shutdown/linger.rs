//! A lingering close for accepted connections.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::BytesMut;
use futures_util::Stream;
use pin_project_lite::pin_project;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};

/// It is longer than a round trip, and keeps the exit within a second if a client never closes.
const LINGER_TIMEOUT: Duration = Duration::from_millis(500);
/// With this many unread bytes, a lingering connection stops reading and waits for the timeout.
const MAX_UNREAD_BYTES: usize = 64 * 1024;

pin_project! {
    /// Makes a server wait for each client to close its side of a connection, for up to 500 ms.
    ///
    /// hyper closes a connection as soon as its last response is written. If a busy HTTP/2 client
    /// is still writing, its write fails, and it discards the responses and the GOAWAY that it has
    /// yet to read. So calls fail in a graceful shutdown, and some of them have run.
    ///
    /// It wraps tonic's `TcpIncoming`, any other stream of connections, or a listener for axum.
    /// With axum's `ConnectInfo`, call `tap_io` on the result.
    #[derive(Debug)]
    pub struct LingeringListener<L> {
        #[pin]
        inner: L,
    }
}

impl<L> LingeringListener<L> {
    /// Wraps `inner`.
    pub fn new(inner: L) -> Self {
        Self { inner }
    }
}

impl<L: Stream<Item = Result<T, E>>, T, E> Stream for LingeringListener<L> {
    type Item = Result<LingeringStream<T>, E>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.project().inner.poll_next(cx).map_ok(LingeringStream::new)
    }
}

#[cfg(feature = "axum")]
impl<L: axum::serve::Listener> axum::serve::Listener for LingeringListener<L> {
    type Io = LingeringStream<L::Io>;
    type Addr = L::Addr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        let (stream, address) = self.inner.accept().await;
        (LingeringStream::new(stream), address)
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.inner.local_addr()
    }
}

/// A connection of a [`LingeringListener`].
#[derive(Debug)]
pub struct LingeringStream<T> {
    inner: T,
    /// Set once the write side is shut down.
    linger_timer: Option<Pin<Box<Sleep>>>,
    /// What `poll_shutdown` has read. An upgraded connection may still read after a half-close.
    unread: BytesMut,
    read_error: Option<io::Error>,
    /// The waker of a pending `poll_read`, which `poll_shutdown` replaces in `inner`.
    read_waker: Option<Waker>,
}

impl<T> LingeringStream<T> {
    fn new(inner: T) -> Self {
        Self {
            inner,
            linger_timer: None,
            unread: BytesMut::new(),
            read_error: None,
            read_waker: None,
        }
    }

    /// Returns a reference to the inner connection.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }
}

#[cfg(feature = "tonic")]
impl<T: tonic::transport::server::Connected> tonic::transport::server::Connected
    for LingeringStream<T>
{
    type ConnectInfo = T::ConnectInfo;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.inner.connect_info()
    }
}

impl<T: AsyncRead + Unpin> LingeringStream<T> {
    /// Reads into `unread` until the client closes its side or `LINGER_TIMEOUT` elapses.
    fn poll_linger(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let timer = self.linger_timer.get_or_insert_with(|| Box::pin(sleep(LINGER_TIMEOUT)));
        let mut chunk = [0; 4096];
        while timer.as_mut().poll(cx).is_pending() {
            if self.unread.len() >= MAX_UNREAD_BYTES {
                return Poll::Pending;
            }
            let mut buffer = ReadBuf::new(&mut chunk);
            if let Err(error) = ready!(Pin::new(&mut self.inner).poll_read(cx, &mut buffer)) {
                self.read_error = Some(error);
            }
            if buffer.filled().is_empty() {
                break;
            }
            self.unread.extend_from_slice(buffer.filled());
        }
        Poll::Ready(())
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for LingeringStream<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let byte_count = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread.split_to(byte_count));
            return Poll::Ready(Ok(()));
        }
        if let Some(error) = self.read_error.take() {
            return Poll::Ready(Err(error));
        }
        let polled = Pin::new(&mut self.inner).poll_read(cx, buffer);
        if polled.is_pending() {
            self.read_waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        }
        polled
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for LingeringStream<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.linger_timer.is_none() {
            ready!(Pin::new(&mut self.inner).poll_shutdown(cx))?;
        }
        let polled = self.poll_linger(cx);
        // A reader on another task must register with `inner` again, even if nothing was read.
        let has_progress = polled.is_ready() || !self.unread.is_empty();
        let must_wake = |waker: &mut Waker| has_progress || !waker.will_wake(cx.waker());
        if let Some(waker) = self.read_waker.take_if(must_wake) {
            waker.wake();
        }
        polled.map(Ok)
    }
}
