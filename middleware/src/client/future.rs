//! Sends a call once the inner service is ready, and waits for the response head.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http::{Request, Response, uri::PathAndQuery};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::task::coop;
use tower_service::Service;

use super::{
    body::ResponseBody,
    call::Call,
    classify_error::{classify_head, classify_transport_error},
    policy::PolicyRef,
    upload::UploadState,
};
use crate::{BoxError, body::errors, polled::take_polled};

pin_project! {
    /// The future of [`PropagateDeadline`](super::PropagateDeadline).
    ///
    /// # Cancel safety
    ///
    /// Dropping it resets the call. An upload that is waiting for its next item is failed first, so
    /// that no server takes it for complete. That delays the reset by at most 10 ms.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        state: State<S::Future, Queued<S, B>>,
        call: Call,
        // A server that says that it never started the call must name this path.
        path: Option<PathAndQuery>,
    }
}

pin_project! {
    #[project = Projected]
    enum State<F, Q> {
        Queued { queued: Option<Box<Q>> },
        Sent { #[pin] future: F },
        Uploading { future: Uploading<F> },
        // The transport has been dropped, or was never used.
        Cancelled,
        Failed { error: Option<BoxError> },
        Done,
    }
}

/// A call that is waiting for its service to be ready.
struct Queued<S, B> {
    service: S,
    request: Request<B>,
    policy: PolicyRef,
}

/// The future of a call with a guarded upload. It is boxed so that it can outlive its caller for a moment.
struct Uploading<F> {
    /// It is `None` once the response head has come.
    parts: Option<(Arc<UploadState>, Pin<Box<F>>)>,
    /// It is made where `F: Send` is known, so that no type here has to repeat the bound.
    abandon_and_drop: fn(Arc<UploadState>, Pin<Box<F>>),
}

impl<F> Drop for Uploading<F> {
    #[inline]
    fn drop(&mut self) {
        if let Some((upload, future)) = self.parts.take() {
            (self.abandon_and_drop)(upload, future);
        }
    }
}

impl<S, B> ResponseFuture<S, B>
where
    S: Service<Request<B>, Future: Send + 'static, Error: Into<BoxError>>,
    B: 'static,
{
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self { state: State::Cancelled, call: Call::new(), path: None }
    }

    /// Sends the call now, or queues it for `service`. One that is refused stays `Cancelled`.
    #[inline(always)]
    pub(super) fn start(&mut self, service: &mut S, request: Request<B>, policy: PolicyRef)
    where
        S: Clone,
    {
        if let Err(error) = self.call.start(&policy, request.headers(), request.uri(), None) {
            self.state = State::Failed { error: Some(error) };
            return;
        }
        if self.call.is_cancelled() {
            return;
        }
        match service.poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => self.send(service, request, &policy),
            Poll::Ready(Err(error)) => self.state = State::Failed { error: Some(error.into()) },
            Poll::Pending => {
                let queued = Queued { service: take_polled(service), request, policy };
                self.state = State::Queued { queued: Some(Box::new(queued)) };
            }
        }
        // A service that was ready and has not been called may hold a permit.
        if let State::Cancelled = self.state {
            drop(take_polled(service));
        }
    }

    /// Replaces a queued future once its service is ready, or has failed, or the call is cancelled.
    #[inline(never)]
    fn poll_readiness(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.as_mut().project();
        let Projected::Queued { queued } = this.state.project() else { return Poll::Ready(()) };
        let service = &mut queued.as_mut().expect("the call is queued").service;
        let readiness = ready!(this.call.poll_head(cx, |cx| service.poll_ready(cx)));
        let Queued { mut service, request, policy } = *queued.take().expect("the call is queued");
        let mut next = Self { state: State::Cancelled, call: this.call.take(), path: None };
        match readiness {
            Some(Ok(())) => next.send(&mut service, request, &policy),
            Some(Err(error)) => next.state = State::Failed { error: Some(error.into()) },
            None => {}
        }
        self.set(next);
        Poll::Ready(())
    }

    /// Stamps `request` and gives it to `service`, which is ready.
    #[inline(always)]
    fn send(&mut self, service: &mut S, mut request: Request<B>, policy: &PolicyRef) {
        let call = &mut self.call;
        if !call.stamp(policy, request.headers_mut(), None) {
            return;
        }
        call.report_stamp(request.uri());
        self.path = call.stamped().and_then(|_| request.uri().path_and_query().cloned());
        call.guard_upload(request.body_mut());
        let future = service.call(request);
        match call.upload() {
            None => self.state = State::Sent { future },
            Some(upload) => {
                let parts = Some((upload.clone(), Box::pin(future)));
                let future = Uploading { parts, abandon_and_drop: UploadState::abandon_and_drop };
                self.state = State::Uploading { future };
            }
        }
    }
}

impl<S, ReqBody, ResBody> Future for ResponseFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
    S::Future: Send + 'static,
    S::Error: Into<BoxError>,
    ReqBody: 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response<ResponseBody<ResBody>>, BoxError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let error = loop {
            let this = self.as_mut().project();
            let (mut state, call) = (this.state, this.call);
            let future = match state.as_mut().project() {
                Projected::Sent { future } => future,
                Projected::Uploading { future } => {
                    future.parts.as_mut().expect("it is pending").1.as_mut()
                }
                Projected::Queued { .. } => {
                    ready!(self.as_mut().poll_readiness(cx));
                    continue;
                }
                Projected::Cancelled => {
                    break errors::from_cancelled(ready!(call.poll_error(cx)), call.protocol());
                }
                Projected::Failed { error } => {
                    // A loop that retries a failed call must yield, so that it can be dropped.
                    ready!(coop::poll_proceed(cx)).made_progress();
                    break error.take().expect("it fails once");
                }
                Projected::Done => panic!("polled after it finished"),
            };
            let response = match ready!(call.poll_head(cx, |cx| future.poll(cx))) {
                Some(Ok(response)) => response,
                Some(Err(error)) if !call.is_cancelled() => {
                    break classify_transport_error(call, error.into(), false);
                }
                Some(Err(_)) | None => {
                    state.set(State::Cancelled);
                    continue;
                }
            };
            let path = this.path.as_ref().map_or("", PathAndQuery::path);
            if let Some(error) = classify_head(call, response.status(), response.headers(), path) {
                break error;
            }
            // The upload goes on after the head, as it does without this layer.
            if let Projected::Uploading { future } = state.as_mut().project() {
                future.parts = None;
            }
            state.set(State::Done);
            return Poll::Ready(Ok(response.map(|body| ResponseBody::new(body, call))));
        };
        let mut this = self.project();
        this.state.set(State::Done);
        this.call.fail(error.as_ref());
        Poll::Ready(Err(error))
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResponseFuture").field(&self.call).finish()
    }
}
