//! A request whose deadline is only reported on.
//!
//! Its scope has no limits, and a disconnect does not cancel it. Only a shutdown does.

use std::{
    cell::OnceCell,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::Response;
use http_body::Body;
use tower_deadline_core::{
    Outcome, Phase,
    raw::{Cancellation, Limits, Node, Waiter},
};

use super::{
    body::ResponseBody,
    call::Call,
    future::ResponseFuture,
    late::handle_service_error,
    readiness::Handler,
    response::{continue_response, finish_if_complete, read_response},
};
use crate::BoxError;

/// What would have happened to the request.
pub(super) struct Observation {
    limits: Limits,
    cancellation: OnceCell<Cancellation>,
}

impl Observation {
    pub(super) fn new(scope: &Arc<Node>) -> Box<Self> {
        let limits =
            scope.find_request().and_then(|(_, request)| request.observed_limits.as_deref());
        Box::new(Self {
            limits: limits.cloned().unwrap_or_default(),
            cancellation: OnceCell::new(),
        })
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Reads the clock, and returns what would have cancelled the request.
    pub(super) fn cancellation(&self) -> Option<&Cancellation> {
        match self.limits.current().filter(|limit| limit.deadline.has_passed()) {
            Some(limit) => Some(self.cancellation.get_or_init(|| Cancellation::expiry(limit))),
            None => self.cancellation.get(),
        }
    }

    /// Records what would have cancelled the request, unless something came first.
    pub(super) fn record(&self, cancellation: Cancellation) {
        if self.cancellation().is_none() {
            self.cancellation.get_or_init(|| cancellation);
        }
    }
}

/// Polls the handler with its scope current, and reports how it ends.
pub(super) struct Observed<B: 'static, E: 'static> {
    /// It is `None` once there is a response.
    running: Option<(Handler<B, E>, Waiter, Call)>,
    has_begun: bool,
    stopping: Option<ResponseFuture<B, E>>,
}

impl<B, E> Observed<B, E> {
    pub(super) fn new(handler: Handler<B, E>, call: Call) -> Self {
        Self {
            running: Some((handler, Waiter::new(call.scope().clone()), call)),
            has_begun: false,
            stopping: None,
        }
    }
}

impl<B, E> Future for Observed<B, E>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<ResponseBody>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Some(stopping) = &mut this.stopping {
            return Pin::new(stopping).poll(cx);
        }
        let (handler, waiter, call) = this.running.as_mut().expect("polled after it finished");
        if !mem::replace(&mut this.has_begun, true) {
            call.begin();
        }
        let poll_handler = || waiter.poll(cx, |cx| handler.as_mut().poll(cx));
        let Some(result) = ready!(call.span().in_fallback_span(poll_handler)) else {
            // Only a shutdown comes here. From now on the request is stopped as any other is.
            let (handler, _, call) = this.running.take().expect("it was just polled");
            return Pin::new(this.stopping.insert(ResponseFuture::resume(handler, call))).poll(cx);
        };

        let (handler, waiter, mut call) = this.running.take().expect("it was just polled");
        call.scope().enter(|| drop((handler, waiter)));
        let mut response = match result {
            Ok(response) => read_response(&mut call, response, cx),
            Err(error) => return Poll::Ready(handle_service_error(call, error)),
        };
        if !finish_if_complete(&mut call, &mut response) {
            response = continue_response(call, response, false, cx);
        }
        Poll::Ready(Ok(response))
    }
}

impl<B, E> Drop for Observed<B, E> {
    fn drop(&mut self) {
        let Some((handler, waiter, mut call)) = self.running.take() else { return };
        if !std::thread::panicking() {
            call.record_disconnect();
        }
        call.span().in_scope(|| call.scope().enter(|| drop((handler, waiter))));
        call.finish(
            if self.has_begun { Phase::Handler } else { Phase::Arrival },
            Outcome::Dropped,
            None,
        );
    }
}
