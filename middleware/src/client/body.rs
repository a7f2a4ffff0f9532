//! The response body, under its call's deadline.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_deadline_core::{Cancelled, raw::Node};

use super::{
    call::Call,
    classify_error::{classify_trailers, classify_transport_error},
};
use crate::{
    BoxError,
    body::{BoxedBody, FrameClock, Next, Releasable, errors, is_last_frame},
};

/// HTTP/2's smallest frame limit. A body up to this length cannot fill a window.
const SMALL_LENGTH: u64 = 16 * 1024;

pin_project! {
    /// The body of a [`PropagateDeadline`](super::PropagateDeadline)'s response.
    ///
    /// Once its call is cancelled it fails, and resets the stream.
    pub struct ResponseBody<B> {
        #[pin]
        state: State<B>,
        call: Call,
        clock: FrameClock,
        has_declared_length: bool,
    }
}

pin_project! {
    #[project = Projected]
    enum State<B> {
        Direct { #[pin] body: B },
        Releasable { body: Releasable },
        // The body has been dropped, and its error has yet to be returned.
        Cancelled,
        // The error is kept so that a truncated body never goes on to end cleanly.
        Ended { error: Option<Box<Cancelled>> },
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> ResponseBody<B> {
    /// Takes over what remains of `call`.
    #[inline(always)]
    pub(crate) fn new(body: B, call: &mut Call) -> Self {
        call.record_head();
        if body.is_end_stream() {
            call.end();
        }
        let length = body.size_hint().exact();
        // Outside a request, or in an observed one, nothing keeps a cancelled reader alive.
        let may_block_others = |scope: &&Arc<Node>| {
            scope.find_request().is_some_and(|(_, request)| request.observed_limits.is_none())
                && length.is_none_or(|length| length > SMALL_LENGTH)
        };
        let state = match call.scope().filter(may_block_others) {
            None => State::Direct { body },
            Some(scope) => {
                let body = Releasable::new(BoxedBody::new(body), scope, Node::must_release_bodies);
                body.subscribe();
                State::Releasable { body }
            }
        };
        Self {
            state,
            call: call.take(),
            clock: FrameClock::default(),
            has_declared_length: length.is_some(),
        }
    }
}

impl<B> ResponseBody<B> {
    #[cold]
    fn poll_cancellation(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let mut this = self.as_mut().project();
        this.state.set(State::Cancelled);
        let error = errors::from_cancelled(ready!(this.call.poll_error(cx)), this.call.protocol());
        self.fail(error)
    }

    #[cold]
    fn fail(self: Pin<&mut Self>, error: BoxError) -> Poll<Next> {
        let mut this = self.project();
        // hyper does not reset a stream whose request body is still open.
        this.call.upload().iter().for_each(|upload| upload.abandon());
        this.state.set(State::Ended { error: Cancelled::find(error.as_ref()).map(Box::new) });
        this.call.fail(error.as_ref());
        Poll::Ready(Some(Err(error)))
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        let (state, clock) = (State::Ended { error: None }, FrameClock::default());
        Self { state, call: Call::new(), clock, has_declared_length: false }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let this = self.as_mut().project();
        let (mut state, call) = (this.state, this.call);
        match &*state {
            State::Direct { .. } | State::Releasable { .. } => {}
            State::Cancelled => return self.poll_cancellation(cx),
            State::Ended { error } => {
                let error =
                    error.as_deref().map(|&error| errors::from_cancelled(error, call.protocol()));
                return Poll::Ready(error.map(Err));
            }
        }
        let poll = |cx: &mut Context<'_>| match state.as_mut().project() {
            Projected::Direct { body } => body.poll_frame(cx).map_err(Into::into),
            Projected::Releasable { body } => Pin::new(body).poll_frame(cx),
            Projected::Cancelled | Projected::Ended { .. } => unreachable!("the body is open"),
        };
        let next = match ready!(call.poll(cx, poll)) {
            Some(Some(Err(error))) if !call.is_cancelled() => {
                let error = classify_transport_error(call, error, true);
                return match Cancelled::find(error.as_ref()) {
                    Some(_) => self.fail(error),
                    None => Poll::Ready(Some(Err(error))),
                };
            }
            Some(Some(Err(_))) | None => return self.poll_cancellation(cx),
            Some(next) => next,
        };
        let is_last = is_last_frame(&next, || state.is_end_stream());
        let may_be_last = is_last || call.protocol().ends_in_data();
        // A server without the layer reports a producer that stopped at the deadline as a success.
        // A declared length shows any truncation, so the frame that completes one passes.
        if !(is_last && *this.has_declared_length)
            && call.scope().is_some_and(|scope| this.clock.is_cancelled(scope, may_be_last))
            && call.is_cancelled()
        {
            return self.poll_cancellation(cx);
        }
        if is_last {
            let trailers = next.iter().flatten().find_map(Frame::trailers_ref);
            if let Some(error) = trailers.and_then(|trailers| classify_trailers(call, trailers)) {
                return self.fail(error);
            }
            state.set(State::Ended { error: None });
            call.end();
        }
        Poll::Ready(next)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.state.is_end_stream()
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.state {
            State::Direct { body } => body.size_hint(),
            State::Releasable { body } => body.size_hint(),
            State::Ended { error: None } => SizeHint::with_exact(0),
            State::Cancelled | State::Ended { .. } => SizeHint::default(),
        }
    }
}

impl<B: Body> State<B> {
    #[inline]
    fn is_end_stream(&self) -> bool {
        match self {
            Self::Direct { body } => body.is_end_stream(),
            Self::Releasable { body } => body.is_end_stream(),
            state => matches!(state, Self::Ended { error: None }),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResponseBody").field(&self.call).finish()
    }
}
