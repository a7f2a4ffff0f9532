//! A request body that fails when its call is cancelled, so that it never looks complete.
//!
//! Dropping a call resets its stream with CANCEL, and a tonic server without the layer reads that as the clean
//! end of the upload. A body that fails makes hyper reset the stream with another code. So a
//! call that is abandoned while hyper waits for its body is kept for a moment, until that has failed.
//!
//! hyper does not poll a body while the peer's window is full. Such a call is dropped at once:
//! other calls need that window, and a response head that came meanwhile would prevent the reset.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use http_body::{Body, SizeHint};
use tokio::{runtime::Handle, time::timeout};
use tower_deadline_core::{
    Cancelled, Cause,
    raw::{Node, Settings, TaskKind, Waiter},
};

use crate::{
    BoxError,
    body::{FrameClock, Next, errors, is_last_frame},
    wire::Protocol,
};

/// How long a reset may wait for the transport's task to run, and so to see the body fail.
const MAX_RESET_DELAY: Duration = Duration::from_millis(10);

/// What a call and its request body share.
#[derive(Debug, Default)]
pub(super) struct UploadState {
    /// Whether the transport is waiting for the body's next frame.
    is_awaited: AtomicBool,
    /// Whether the caller has abandoned the call.
    is_abandoned: AtomicBool,
    body_waker: AtomicWaker,
    call_waker: AtomicWaker,
}

impl UploadState {
    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        self.is_awaited.load(Acquire)
    }

    #[inline]
    pub(super) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Acquire)
    }

    /// Makes the body fail at its next poll.
    pub(super) fn abandon(&self) {
        self.is_abandoned.store(true, Release);
        self.body_waker.wake();
    }

    /// Abandons the call. If its body is awaited, its future is dropped once that has failed.
    ///
    /// Any other call is dropped at once, so one that has not been sent never is.
    pub(super) fn abandon_and_drop<F: Send + 'static>(self: Arc<Self>, future: Pin<Box<F>>) {
        self.abandon();
        let Some(runtime) = self.is_awaited().then(Handle::try_current).and_then(Result::ok) else {
            return;
        };
        let scope = Node::current();
        let settings = scope.as_deref().map_or(Settings::standard(), Node::settings);
        let has_failed = poll_fn(move |cx| {
            self.call_waker.register(cx.waker());
            if self.is_awaited() { Poll::Pending } else { Poll::Ready(()) }
        });
        runtime.spawn(settings.track(TaskKind::Upload, async move {
            let _ = timeout(MAX_RESET_DELAY, has_failed).await;
            drop(future);
        }));
    }
}

pub(super) struct Upload<B> {
    body: B,
    state: Arc<UploadState>,
    /// It is `None` for a call that has no scope.
    waiter: Option<Waiter>,
    clock: FrameClock,
    has_waited: bool,
    protocol: Protocol,
}

impl<B> Upload<B> {
    #[inline]
    pub(super) fn new(
        body: B,
        state: Arc<UploadState>,
        scope: Option<Arc<Node>>,
        protocol: Protocol,
    ) -> Self {
        Self {
            body,
            state,
            waiter: scope.map(Waiter::new),
            clock: FrameClock::default(),
            has_waited: false,
            protocol,
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Upload<B> {
    #[inline]
    fn is_cancelled(&self) -> bool {
        self.state.is_abandoned()
            || self.waiter.as_ref().is_some_and(|waiter| waiter.scope().must_release_bodies())
    }

    /// Whether the frame that the body has just yielded must be replaced by the cancellation.
    ///
    /// A producer that was dropped together with its call ends the body as if it had finished.
    #[inline]
    fn is_truncated(&mut self, is_last: bool) -> bool {
        let scope = self.waiter.as_ref().map(Waiter::scope);
        let is_scope_cancelled = scope.is_some_and(|scope| self.clock.is_cancelled(scope, is_last));
        self.is_cancelled() || (is_scope_cancelled && is_last && self.has_waited)
    }

    /// The caller hears of the cancellation from the call, so this does not mark it as observed.
    #[cold]
    fn fail_as_cancelled(&self) -> Poll<Next> {
        let cancellation = self.waiter.as_ref().and_then(|waiter| waiter.scope().cancellation());
        let cancelled = cancellation.map_or(Cancelled::new(Cause::REQUESTED), |found| found.error);
        let error = errors::from_cancelled(cancelled, self.protocol);
        Poll::Ready(Some(Err(errors::to_upload_error(error, self.protocol))))
    }

    #[cold]
    fn fail_with(&self, error: BoxError) -> Poll<Next> {
        // tonic's own cancellation handle works by failing the body.
        if errors::is_cancelled_status(&error) {
            self.state.abandon();
        }
        Poll::Ready(Some(Err(errors::to_upload_error(error, self.protocol))))
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for Upload<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let this = self.get_mut();
        this.state.is_awaited.store(true, Release);
        if this.is_cancelled() {
            return this.fail_as_cancelled();
        }
        let mut poll = |cx: &mut Context<'_>| Pin::new(&mut this.body).poll_frame(cx);
        let polled = match &mut this.waiter {
            Some(waiter) => waiter.in_scope(|| poll(cx)),
            None => poll(cx),
        };
        let Poll::Ready(next) = &polled else {
            this.has_waited = true;
            this.state.body_waker.register(cx.waker());
            this.waiter.iter_mut().for_each(|waiter| waiter.register(cx.waker()));
            return if this.is_cancelled() { this.fail_as_cancelled() } else { Poll::Pending };
        };
        if this.is_truncated(is_last_frame(next, || this.body.is_end_stream())) {
            return this.fail_as_cancelled();
        }
        match polled {
            Poll::Ready(Some(Err(error))) => this.fail_with(error.into()),
            polled => {
                this.state.is_awaited.store(false, Release);
                polled.map_err(Into::into)
            }
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && !self.is_cancelled()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B> Drop for Upload<B> {
    #[inline]
    fn drop(&mut self) {
        self.state.is_awaited.store(false, Release);
        if self.state.is_abandoned() {
            self.state.call_waker.wake();
        }
    }
}
