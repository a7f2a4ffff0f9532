//! The signals that start a shutdown and skip its waits.

use std::time::Duration;

use futures_util::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};

/// Yields the default drain delay of each signal that arrives. It never ends.
pub(super) type Signals = BoxStream<'static, Duration>;

pub(super) fn from_future(signal: impl Future<Output = ()> + Send + 'static) -> Signals {
    signal.map(|()| Duration::ZERO).into_stream().chain(stream::pending()).boxed()
}

#[cfg(all(any(feature = "axum", feature = "tonic"), any(unix, windows)))]
pub(super) fn install_handlers() -> std::io::Result<Signals> {
    use std::task::Poll;

    #[cfg(unix)]
    let mut listeners = {
        use tokio::signal::unix::{SignalKind, signal};
        // With the default waits it makes 29 s, and Kubernetes allows 30.
        const SIGTERM_DRAIN_DELAY: Duration = Duration::from_secs(4);
        [
            (signal(SignalKind::terminate())?, SIGTERM_DRAIN_DELAY),
            (signal(SignalKind::interrupt())?, Duration::ZERO),
        ]
    };
    #[cfg(windows)]
    let mut listeners = [(tokio::signal::windows::ctrl_c()?, Duration::ZERO)];
    let signals = stream::poll_fn(move |cx| {
        let drain_delay = listeners
            .iter_mut()
            .find_map(|(listener, delay)| listener.poll_recv(cx).is_ready().then_some(*delay));
        drain_delay.map_or(Poll::Pending, |delay| Poll::Ready(Some(delay)))
    });
    Ok(signals.boxed())
}
