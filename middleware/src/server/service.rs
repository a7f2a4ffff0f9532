//! Takes a request, and refuses it or starts its handler.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body::Body;
use tower_deadline_core::{Outcome, Phase, raw::Node};
use tower_service::Service;

use super::{
    admit::admit_request,
    body::ResponseBody,
    envoy,
    error_response::build_failure,
    future::ResponseFuture,
    narrow, observe,
    policy::{PolicyRef, Settings},
    readiness::start_handler,
    upload::guard_upload,
};
use crate::{
    BoxError,
    config::{Mode, Source},
    request::Admitted,
};

/// The service of [`DeadlineLayer`](struct@crate::DeadlineLayer).
#[derive(Clone, Debug)]
pub struct DeadlineService<S> {
    inner: S,
    policies: Source<Settings>,
}

impl<S> DeadlineService<S> {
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

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for DeadlineService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send + 'static,
    S::Error: Send + 'static,
    ReqBody: Send + 'static,
    ResBody: Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<ResponseBody>;
    type Error = S::Error;
    type Future = ResponseFuture<ResBody, S::Error>;

    /// It is always ready, so that the wait for the inner service counts against each request's budget.
    #[inline]
    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        let policy = self.policies.for_path(request.uri().path());
        if request.extensions_mut().insert(Admitted).is_some() {
            return self.serve_admitted(request, policy);
        }
        serve_request(&mut self.inner, request, policy)
    }
}

impl<S: Clone + Send + 'static> DeadlineService<S> {
    /// Serves a request that has been through another `DeadlineLayer`.
    #[inline(never)]
    fn serve_admitted<ReqBody, ResBody>(
        &mut self,
        request: Request<ReqBody>,
        policy: PolicyRef,
    ) -> ResponseFuture<ResBody, S::Error>
    where
        S: Service<Request<ReqBody>, Response = Response<ResBody>, Future: Send, Error: Send>,
        ReqBody: Send + 'static,
        ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let find_request_scope = || Node::current().filter(|scope| scope.find_request().is_some());
        if let Some(scope) = find_request_scope() {
            return narrow::serve_again(&mut self.inner, request, &policy, scope);
        }
        // A buffer between two layers makes this call on its worker, but polls it in the scope.
        let mut inner = self.inner.clone();
        ResponseFuture::from_future(async move {
            let future = match find_request_scope() {
                Some(scope) => narrow::serve_again(&mut inner, request, &policy, scope),
                None => serve_request(&mut inner, request, policy),
            };
            future.await
        })
    }
}

/// Asks the `trust` setting, which needs the request in two parts.
#[inline(never)]
fn check_trust<B>(request: Request<B>, trust: &dyn Fn(&Parts) -> bool) -> (Request<B>, bool) {
    let (head, body) = request.into_parts();
    let is_trusted = trust(&head);
    (Request::from_parts(head, body), is_trusted)
}

/// Serves a request that no other layer is enforcing.
#[inline(always)]
fn serve_request<S, ReqBody, ResBody>(
    inner: &mut S,
    mut request: Request<ReqBody>,
    policy: PolicyRef,
) -> ResponseFuture<ResBody, S::Error>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send + 'static,
    S::Error: Send + 'static,
    ReqBody: Send + 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let mut is_trusted = true;
    if let Some(trust) = &policy.trust {
        (request, is_trusted) = check_trust(request, &*trust.0);
    }
    let (mut call, refusal) = admit_request(&request, is_trusted, policy);
    if let Some(refusal) = refusal {
        return ResponseFuture::from_future(async move {
            call.begin();
            let response = build_failure(&call, *refusal);
            call.finish(Phase::Arrival, Outcome::Refused, None);
            Ok(response)
        });
    }
    if call.mode() == Mode::Observe {
        let handler = start_handler(inner, request, call.scope(), call.scope());
        return ResponseFuture::from_future(observe::Observed::new(handler, call));
    }

    let upload_end = call.caller().is_envoys_budget.then(|| envoy::UploadEnd::new(&request));
    guard_upload(request.body_mut(), &mut call, upload_end.as_ref());
    let mut handler = start_handler(inner, request, call.scope(), call.enforced_scope());
    if let Some(upload_end) = upload_end {
        handler = upload_end.watch(handler, call.scope());
    }
    if call.mode() == Mode::Signal {
        handler = narrow::signal_only(handler, call.scope());
    }
    ResponseFuture::new(handler, call)
}
