//! Races the handler against the request's scope, until there is a response head.

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Response;
use http_body::Body;
use tower_deadline_core::{Origin, raw::Race};

use super::{
    body::ResponseBody,
    call::Call,
    error_response::{answer_dropped, build_failure, get_refusal},
    hand_off,
    late::handle_service_error,
    readiness::Handler,
    response::{continue_response, finish_if_complete, read_response},
};
use crate::BoxError;

/// The future of [`DeadlineService`](super::DeadlineService).
///
/// # Cancel safety
///
/// Dropping it unfinished is a disconnect, which drops the handler. A handler that is in a shield
/// or its grace finishes on a task of its own.
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<B: 'static, E: 'static> {
    state: State<B, E>,
}

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum State<B: 'static, E: 'static> {
    Racing(Racing<B, E>),
    /// A refusal, an observed request or a second layer.
    Other(BoxFuture<'static, Result<Response<ResponseBody>, E>>),
    Done,
}

struct Racing<B, E> {
    handler: Race<Handler<B, E>>,
    call: Call,
    /// Whether the handler has returned or has panicked, so that a drop is no disconnect.
    is_finished: bool,
}

impl<B, E> ResponseFuture<B, E> {
    #[inline(always)]
    pub(super) fn new(handler: Handler<B, E>, call: Call) -> Self {
        let handler = Race::in_scope(call.enforced_scope().clone(), handler);
        Self { state: State::Racing(Racing { handler, call, is_finished: false }) }
    }

    /// Takes over a handler that has been polled already.
    pub(super) fn resume(handler: Handler<B, E>, call: Call) -> Self {
        let handler = Race::in_scope(call.enforced_scope().clone(), handler).mark_as_polled();
        Self { state: State::Racing(Racing { handler, call, is_finished: false }) }
    }

    pub(super) fn from_future(
        future: impl Future<Output = Result<Response<ResponseBody>, E>> + Send + 'static,
    ) -> Self {
        Self { state: State::Other(Box::pin(future)) }
    }
}

impl<B, E> Future for ResponseFuture<B, E>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send,
{
    type Output = Result<Response<ResponseBody>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let state = &mut self.get_mut().state;
        let racing = match state {
            State::Racing(racing) => racing,
            State::Other(future) => return future.as_mut().poll(cx),
            State::Done => panic!("polled after it finished"),
        };
        let had_caller_left = racing.has_caller_left();
        let mut response = match racing.poll_handler(cx) {
            Poll::Ready(Some(Ok(response))) => read_response(&mut racing.call, response, cx),
            Poll::Ready(Some(Err(error))) => {
                return Poll::Ready(handle_service_error(state.take_call(), error));
            }
            Poll::Ready(None) => return Poll::Ready(Ok(answer_dropped(state.take_call()))),
            Poll::Pending if racing.is_answer_due(cx) => {
                let (handler, call) = state.take();
                let response = build_failure(&call, get_refusal(&call));
                hand_off::move_to_task(handler, call);
                return Poll::Ready(Ok(response));
            }
            Poll::Pending => return Poll::Pending,
        };
        Pin::new(&mut racing.handler).leave_scope();
        if finish_if_complete(&mut racing.call, &mut response) {
            *state = State::Done;
        } else {
            response = continue_response(state.take_call(), response, had_caller_left, cx);
        }
        Poll::Ready(Ok(response))
    }
}

impl<B, E> State<B, E> {
    fn take(&mut self) -> (Race<Handler<B, E>>, Call) {
        match mem::replace(self, Self::Done) {
            Self::Racing(Racing { handler, call, .. }) => (handler, call),
            _ => unreachable!("the handler is racing"),
        }
    }

    fn take_call(&mut self) -> Call {
        self.take().1
    }
}

impl<B, E> Racing<B, E> {
    /// Returns `None` if the request is cancelled and its handler must be dropped.
    #[inline(always)]
    fn poll_handler(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Response<B>, E>>> {
        let Self { handler, call, is_finished } = self;
        if !handler.has_been_polled() {
            call.begin();
            if call.enforced_scope().is_cancelled() {
                return Poll::Ready(None);
            }
        }
        *is_finished = true;
        let scope = call.enforced_scope();
        let mut polled = Poll::Pending;
        call.span().in_fallback_span(|| {
            loop {
                let was_cancelled = scope.is_cancelled();
                polled = Pin::new(&mut *handler).poll(cx, call.grace());
                // The clock is read last, or tonic's own timer would answer CANCELLED before we do.
                if polled.is_ready() || was_cancelled || !scope.check_deadline() {
                    return;
                }
            }
        });
        *is_finished = polled.is_ready();
        polled
    }

    #[inline]
    fn has_caller_left(&self) -> bool {
        let cancellation = self.call.enforced_scope().cancellation();
        cancellation.is_some_and(|cancellation| self.call.caller().has_left(cancellation))
    }

    /// Whether the handler is in a shield or its grace, and its caller can wait no longer.
    ///
    /// If the caller can wait, the task is woken when that ends.
    #[inline]
    fn is_answer_due(&mut self, cx: &mut Context<'_>) -> bool {
        let Self { handler, call, .. } = self;
        let scope = call.enforced_scope();
        call.release_upload();
        // A handler that is only yielding stays on this task, where its task-locals are.
        let Some(cancellation) =
            scope.cancellation().filter(|_| handler.is_protected(call.grace()))
        else {
            return false;
        };
        // A second layer's cap is earlier than this scope's deadline, and is the one to answer by.
        let is_servers_limit =
            matches!(cancellation.error.origin(), Some(Origin::Default | Origin::Max));
        let is_due = is_servers_limit || cancellation.is_inferred;
        let deadline = if is_due { Some(cancellation.at) } else { scope.deadline() };
        deadline.is_some_and(|at| !Pin::new(handler).wake_at(cx, at + call.policy().reserve))
    }
}

impl<B, E> Drop for ResponseFuture<B, E> {
    #[inline]
    fn drop(&mut self) {
        if let State::Racing(Racing { is_finished: false, .. }) = self.state {
            let (handler, call) = self.state.take();
            hand_off::handle_disconnect(handler, call);
        }
    }
}

impl<B, E> fmt::Debug for ResponseFuture<B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
