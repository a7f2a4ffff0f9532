//! The service that a config makes of a channel.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tonic::body::Body;
use tower::BoxError;
use tower_service::Service;

use super::{
    ResponseBody,
    buffer::{Buffer, Limits, Reservation},
    call::GrpcCall,
    headers,
    method::Methods,
    reconnect::Reconnect,
    replay::Replay,
    status,
};
use crate::{
    policies::retry::{
        Throttle, attempts,
        schedule::{MIN_ATTEMPT, Schedule},
    },
    polled::take_polled,
};

/// The service of [`ServiceConfig`](super::ServiceConfig).
///
/// A tonic client in a struct field is a `StockClient<Configured<PropagateDeadline<Channel>>>`.
///
/// A method's `timeout` counts from `call`. The attempts run in the scope that polls the future.
///
/// # Cancel safety
///
/// Dropping a call drops the attempts in flight, and starts no other.
#[derive(Clone, Debug)]
pub struct Configured<S> {
    inner: S,
    shared: Arc<Shared>,
}

impl<S> Configured<S> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

/// Behind one count, because handlers clone a client for each call.
#[derive(Debug)]
struct Shared {
    methods: Arc<Methods>,
    throttle: Throttle,
    buffer: Arc<Buffer>,
    reconnect: Reconnect,
}

impl<S> Configured<S> {
    pub(super) fn new(inner: S, methods: Arc<Methods>, throttle: Throttle, limits: Limits) -> Self {
        let (buffer, reconnect) = (Arc::new(Buffer::new(limits)), Reconnect::default());
        Self { inner, shared: Arc::new(Shared { methods, throttle, buffer, reconnect }) }
    }

    /// This channel's throttle, for a [`Retry`](crate::retry::Retry) that calls the same server.
    #[must_use]
    pub fn throttle(&self) -> Throttle {
        self.shared.throttle.clone()
    }
}

impl<S, B> Service<Request<Body>> for Configured<S>
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: Send + 'static,
{
    type Response = Response<ResponseBody<B>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (head, body) = request.into_parts();
        let method = self.shared.methods.find(head.uri.path());
        let deadline = headers::own_deadline(&head.headers, method.timeout);
        let reservation = Reservation::new(self.shared.buffer.clone(), method.policy.is_some());
        let (inner, shared) = (take_polled(&mut self.inner), self.shared.clone());

        Box::pin(async move {
            let Shared { throttle, reconnect, .. } = &*shared;
            let replay = Replay::new(body, reservation);
            let mut schedule = Schedule::new(method.is_hedged(), MIN_ATTEMPT, Some(throttle));
            let mut call =
                GrpcCall::new(inner, head, replay, method, deadline, throttle, reconnect);
            let result = attempts::run(&mut call, &mut schedule).await;
            match call.get_unconnected_status() {
                Some(status) => Err(status.into()),
                None => result.map_err(|error| status::for_caller(error, method.policy.is_some())),
            }
        })
    }
}
