//! The client layer's service.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{body::ResponseBody, future::ResponseFuture, policy::Settings};
use crate::{BoxError, config::Source};

/// The service of [`PropagateDeadlineLayer`](struct@crate::PropagateDeadlineLayer).
///
/// A tonic client in a struct field is a `StockClient<PropagateDeadline<Channel>>`.
#[derive(Clone, Debug)]
pub struct PropagateDeadline<S> {
    inner: S,
    policies: Source<Settings>,
}

impl<S> PropagateDeadline<S> {
    pub(super) fn new(inner: S, policies: Source<Settings>) -> Self {
        Self { inner, policies }
    }

    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for PropagateDeadline<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone,
    S::Future: Send + 'static,
    S::Error: Into<BoxError>,
    ReqBody: 'static,
    ResBody: Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = BoxError;
    type Future = ResponseFuture<S, ReqBody>;

    /// It is always ready, so that the wait for the inner service counts against each call's budget.
    #[inline]
    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let policy = self.policies.for_path(request.uri().path());
        let mut future = ResponseFuture::new();
        future.start(&mut self.inner, request, policy);
        future
    }
}
