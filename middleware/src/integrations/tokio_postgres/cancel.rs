//! Sends a cancel request, and waits for the server to close the socket, as libpq does.
//!
//! The driver's own `cancel_query` closes the socket at once. Its caller cannot know when the
//! request has arrived, and PgBouncer discards a request whose sender has disconnected.

use std::{
    any::TypeId,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{
    TryFutureExt,
    future::{MapOk, join_all},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, lookup_host},
    time::timeout,
};
use tokio_postgres::{
    CancelToken, Config, NoTls,
    config::Host,
    tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream},
};
use tokio_util::either::Either;

use crate::{BoxError, integrations::postgres::PendingCancels, telemetry::postgres as event};

const DEFAULT_PORT: u16 = 5432;
/// An unreachable address must not prevent the next attempt at the others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends the request to every address of `config`, because the token does not reveal its own.
///
/// A server ignores a request whose secret key it did not issue.
pub(super) async fn send_cancel<T: MakeTlsConnect<CancelStream> + Clone + 'static>(
    config: &Config,
    tls: &T,
    token: &CancelToken,
    cancels: &PendingCancels,
) {
    let (hosts, addresses, ports) =
        (config.get_hosts(), config.get_hostaddrs(), config.get_ports());
    let send_to_host = async |index: usize| -> Result<(), BoxError> {
        let port = ports.get(index).or(ports.first()).copied().unwrap_or(DEFAULT_PORT);
        let name = match hosts.get(index) {
            Some(Host::Tcp(name)) => name.as_str(),
            #[cfg(unix)]
            Some(Host::Unix(directory)) if addresses.is_empty() => {
                let path = directory.join(format!(".s.PGSQL.{port}"));
                let socket = tokio::net::UnixStream::connect(path).await?;
                return send_on(Either::Right(socket), "", tls.clone(), token, cancels).await;
            }
            _ => "",
        };
        let resolved: Vec<_> = match addresses.get(index) {
            Some(address) => vec![(*address, port).into()],
            None => lookup_host((name, port)).await?.collect(),
        };
        let sends = resolved.into_iter().map(async |address| {
            let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
            socket.set_nodelay(true)?;
            send_on(Either::Left(socket), name, tls.clone(), token, cancels).await
        });
        find_success(join_all(sends).await)
    };
    let sends = (0..hosts.len().max(addresses.len())).map(&send_to_host);
    if let Err(error) = find_success(join_all(sends).await) {
        event::cancel_failed(&*error);
    }
}

fn find_success(results: Vec<Result<(), BoxError>>) -> Result<(), BoxError> {
    results.into_iter().reduce(Result::or).unwrap_or_else(|| Err("config has no address".into()))
}

async fn send_on<T: MakeTlsConnect<CancelStream> + 'static>(
    socket: Socket,
    host_name: &str,
    mut tls: T,
    token: &CancelToken,
    cancels: &PendingCancels,
) -> Result<(), BoxError> {
    let (stream, tls) =
        (CancelStream(socket), tls.make_tls_connect(host_name).map_err(Into::into)?);
    if !cancels.try_add() {
        return Ok(());
    }
    // Under `sslmode=prefer`, `NoTls` declines TLS by a method that no wrapper can forward.
    let sent = if TypeId::of::<T>() == TypeId::of::<NoTls>() {
        token.cancel_query_raw(stream, NoTls).await
    } else {
        token.cancel_query_raw(stream, CancelConnector(tls)).await
    };
    cancels.acknowledge();
    Ok(sent?)
}

#[cfg(unix)]
type Socket = Either<TcpStream, tokio::net::UnixStream>;
#[cfg(not(unix))]
type Socket = Either<TcpStream, TcpStream>;

/// The stream that carries a cancel request. It appears only in the bounds of a TLS connector.
///
/// Its shutdown waits for the server's, which is the only acknowledgement in the protocol.
#[derive(Debug)]
pub struct CancelStream<S = Socket>(S);

impl<S: AsyncRead + Unpin> AsyncRead for CancelStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for CancelStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut bytes = [0; 64];
        loop {
            let mut buffer = ReadBuf::new(&mut bytes);
            // A server that closes without TLS's `close_notify` causes an error.
            if ready!(self.as_mut().poll_read(cx, &mut buffer)).is_err()
                || buffer.filled().is_empty()
            {
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl<S: TlsStream + Unpin> TlsStream for CancelStream<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.0.channel_binding()
    }
}

/// Wraps the TLS stream too, whose own shutdown would send `close_notify`.
struct CancelConnector<T>(T);

impl<T: TlsConnect<CancelStream>> TlsConnect<CancelStream> for CancelConnector<T> {
    type Stream = CancelStream<T::Stream>;
    type Error = T::Error;
    type Future = MapOk<T::Future, fn(T::Stream) -> Self::Stream>;

    fn connect(self, stream: CancelStream) -> Self::Future {
        self.0.connect(stream).map_ok(CancelStream)
    }
}
