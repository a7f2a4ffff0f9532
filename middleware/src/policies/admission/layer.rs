//! Admission in a server's stack.

use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, request::Parts};
use http_body_util::Either;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    Permit, Refused, ResponseBody, Semaphore, reply::refuse, semaphore::SemaphoreId, wait::wait,
};

/// The upper bound of [`AdmissionLayer::adaptive`].
const MAX_ADAPTIVE_LIMIT: usize = 100_000;
const HEALTH_SERVICE: &str = "/grpc.health.v1.Health/";

tokio::task_local! {
    /// The semaphore that admitted the request whose handler is being polled.
    static ADMITTED_BY: SemaphoreId;
}

/// Admits a server's requests through a [`Semaphore`] or a rate limiter.
///
/// Put it inside [`DeadlineLayer`](struct@crate::DeadlineLayer). A request that it turns away is
/// answered in its own protocol, with the status of its [`Refused`], so the error type stays as it
/// is. The request's span then has `cancellation.phase = queue`. An UNAVAILABLE or a 503 asks the
/// client to pause for a second, with `grpc-retry-pushback-ms` or `Retry-After`.
///
/// gRPC health checks bypass the limit, as do the requests that you [`exempt`](Self::exempt).
///
/// Every service made by one layer shares its limit, on all routes and connections.
#[derive(Clone, Debug)]
#[must_use]
pub struct AdmissionLayer {
    gate: Gate,
    route: fn(&Parts) -> &str,
    is_exempt: fn(&Parts) -> bool,
}

#[derive(Clone, Debug)]
enum Gate {
    Concurrency(Semaphore),
    #[cfg(feature = "rate-limit")]
    Rate(super::RateLimiter),
}

impl AdmissionLayer {
    /// Limits concurrency to what the service can bear, which it finds by timing the calls.
    ///
    /// It limits nothing, up to 100,000 calls at once, for as long as the service keeps up. As many
    /// may wait. To set bounds or to read the limit, pass a [`Semaphore::adaptive`] to
    /// [`concurrency`](Self::concurrency).
    pub fn adaptive() -> Self {
        // A burst that could have run before the limit fell must be able to wait after it.
        let slots = Semaphore::adaptive(1..=MAX_ADAPTIVE_LIMIT);
        Self::concurrency(slots.max_waiting(MAX_ADAPTIVE_LIMIT))
    }

    /// Each request holds a slot of `semaphore` until its response head.
    ///
    /// A request that its handler makes to the same service, in the same task, shares that slot.
    pub fn concurrency(semaphore: Semaphore) -> Self {
        Self::new(Gate::Concurrency(semaphore))
    }

    /// Each request takes a turn of `limiter`.
    #[cfg(feature = "rate-limit")]
    pub fn rate(limiter: super::RateLimiter) -> Self {
        Self::new(Gate::Rate(limiter))
    }

    fn new(gate: Gate) -> Self {
        Self { gate, route: default_route, is_exempt: |_| false }
    }

    /// Sets the key under which, together with the method, run time is estimated.
    ///
    /// Unless set, it is the pattern that axum matched, or else the path.
    ///
    /// ```
    /// use tower_deadline::admission::AdmissionLayer;
    ///
    /// let layer = AdmissionLayer::adaptive()
    ///     .route_by(|head| head.uri.path().split('/').nth(1).unwrap_or_default());
    /// ```
    pub fn route_by(self, route: fn(&Parts) -> &str) -> Self {
        Self { route, ..self }
    }

    /// Lets the requests for which `is_exempt` is true bypass the limit. It replaces an earlier test.
    ///
    /// Use it for probes, and for long polls and uploads, whose duration says nothing about load.
    ///
    /// ```
    /// use tower_deadline::admission::AdmissionLayer;
    ///
    /// let layer = AdmissionLayer::adaptive().exempt(|head| head.uri.path() == "/healthz");
    /// ```
    pub fn exempt(self, is_exempt: fn(&Parts) -> bool) -> Self {
        Self { is_exempt, ..self }
    }

    async fn admit(&self, head: &Parts) -> Result<Option<Permit>, Refused> {
        if head.uri.path().starts_with(HEALTH_SERVICE) || (self.is_exempt)(head) {
            return Ok(None);
        }
        match &self.gate {
            // If handlers held every slot, their own calls would wait for one in vain.
            Gate::Concurrency(semaphore) if is_admitted_by(semaphore) => Ok(None),
            Gate::Concurrency(semaphore) => {
                semaphore.acquire((&head.method, (self.route)(head))).await.map(Some)
            }
            #[cfg(feature = "rate-limit")]
            Gate::Rate(limiter) => Box::pin(limiter.acquire()).await.map(|()| None),
        }
    }
}

fn is_admitted_by(semaphore: &Semaphore) -> bool {
    ADMITTED_BY.try_with(|id| *id == semaphore.id()).unwrap_or(false)
}

fn default_route(head: &Parts) -> &str {
    // tonic's router matches all the methods of a service with one pattern.
    #[cfg(feature = "axum")]
    if let Some(pattern) = head.extensions.get::<axum::extract::MatchedPath>()
        && !crate::wire::Protocol::of_request(&head.headers, &head.uri).is_grpc()
    {
        return pattern.as_str();
    }
    head.uri.path()
}

impl<S> Layer<S> for AdmissionLayer {
    type Service = AdmissionService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        AdmissionService { layer: self.clone(), inner }
    }
}

/// The service of [`AdmissionLayer`].
///
/// # Cancel safety
///
/// Dropping a call frees its slot or its place in the queue.
#[derive(Clone, Debug)]
pub struct AdmissionService<S> {
    layer: AdmissionLayer,
    inner: S,
}

impl<S> AdmissionService<S> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for AdmissionService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    ReqBody: Send + 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    /// Always ready: whether a request may wait depends on that request.
    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let Self { layer, mut inner } = self.clone();
        let (head, body) = request.into_parts();
        Box::pin(async move {
            let permit = match layer.admit(&head).await {
                Ok(permit) => permit,
                Err(refused) => return Ok(refuse(&head, refused)),
            };
            let mut ready = poll_fn(|cx| inner.poll_ready(cx));
            match (&mut ready).now_or_never() {
                Some(ready) => ready?,
                None => match Box::pin(wait(ready)).await.map_err(Refused::from) {
                    Ok(ready) => ready?,
                    Err(refused) => {
                        refused.report();
                        return Ok(refuse(&head, refused));
                    }
                },
            }
            let response = inner.call(Request::from_parts(head, body));
            let response = match permit {
                Some(permit) => {
                    ADMITTED_BY.scope(permit.semaphore(), permit.during(response)).await
                }
                None => response.await,
            };
            Ok(response?.map(Either::Left))
        })
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for AdmissionService<S> {
    const NAME: &'static str = S::NAME;
}
