//! One boxed service type, so that a stack can be assembled at run time.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use tower::{BoxError, Service, ServiceExt, util::BoxCloneService};

pub type Stack<B> = BoxCloneService<Request<B>, Response<B>, BoxError>;
pub type Reply<B> = BoxFuture<'static, Result<Response<B>, BoxError>>;
type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// A body that can be sent to another task.
pub trait SendBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static {}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> SendBody for B {}

/// tonic's body for gRPC, and axum's for plain HTTP.
pub trait BoxedBody: SendBody + Default + Unpin {
    fn wrap_body(body: impl SendBody) -> Self;

    /// Sends every poll through `poll`, and keeps the body's length.
    fn intercept_polls<F>(self, poll: F) -> Self
    where
        F: FnMut(&mut Self, &mut Context<'_>) -> Polled + Send + Unpin + 'static,
    {
        Self::wrap_body(PollInterceptor { body: self, poll })
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Polled {
        Pin::new(self).poll_frame(cx).map_err(Into::into)
    }
}

impl BoxedBody for tonic::body::Body {
    fn wrap_body(body: impl SendBody) -> Self {
        Self::new(body)
    }
}

impl BoxedBody for axum::body::Body {
    fn wrap_body(body: impl SendBody) -> Self {
        Self::new(body)
    }
}

/// Any service that can be part of a stack.
pub trait HttpService<B>:
    Service<
        Request<B>,
        Response = Response<Self::Body>,
        Error: Into<BoxError> + Send + Sync + 'static,
        Future: Send + 'static,
    > + Clone
    + Send
    + 'static
{
    type Body: SendBody;
}

impl<S, B, R: SendBody> HttpService<B> for S
where
    S: Service<Request<B>, Response = Response<R>> + Clone + Send + 'static,
    S::Error: Into<BoxError> + Send + Sync + 'static,
    S::Future: Send + 'static,
{
    type Body = R;
}

pub fn box_service<B: BoxedBody, S: HttpService<B>>(service: S) -> Stack<B> {
    let box_body = |response: Response<S::Body>| response.map(B::wrap_body);
    BoxCloneService::new(service.map_response(box_body).map_err(Into::into))
}

/// A client's stack. With the bare alias, rustc cannot prove that a future that uses it is `Send`.
pub struct Channel<B>(pub Stack<B>);

impl<B> Clone for Channel<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> Service<Request<B>> for Channel<B> {
    type Response = Response<B>;
    type Error = BoxError;
    type Future = Reply<B>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Reply<B> {
        self.0.call(request)
    }
}

/// Sends every call through `call`. Unlike `service_fn`, it keeps the inner service's readiness.
pub fn intercept_calls<B: BoxedBody, F>(inner: Stack<B>, call: F) -> Stack<B>
where
    F: Fn(&mut Stack<B>, Request<B>) -> Reply<B> + Clone + Send + 'static,
{
    BoxCloneService::new(CallInterceptor { inner, call })
}

struct CallInterceptor<B, F> {
    inner: Stack<B>,
    call: F,
}

impl<B, F: Clone> Clone for CallInterceptor<B, F> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), call: self.call.clone() }
    }
}

impl<B, F: Fn(&mut Stack<B>, Request<B>) -> Reply<B>> Service<Request<B>>
    for CallInterceptor<B, F>
{
    type Response = Response<B>;
    type Error = BoxError;
    type Future = Reply<B>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Reply<B> {
        (self.call)(&mut self.inner, request)
    }
}

struct PollInterceptor<B, F> {
    /// It is declared first, so that a guard in it is dropped before `body`.
    poll: F,
    body: B,
}

impl<B: BoxedBody, F: FnMut(&mut B, &mut Context<'_>) -> Polled + Unpin> Body
    for PollInterceptor<B, F>
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Self { body, poll } = self.get_mut();
        poll(body, cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
