//! Lets `axum::serve` take a router that `DeadlineLayer` wraps from outside.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    task::{Context, Poll},
};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::Response,
    serve::{IncomingStream, Listener},
};
use futures_util::{TryFutureExt, future::MapOk};
use tower_service::Service;

use super::{body::ResponseBody, future::ResponseFuture, service::DeadlineService};

/// Makes `axum::serve(listener, DeadlineLayer.layer(router))` work.
///
/// Unlike `Router::layer`, this puts the layer around routing and around every route, whenever it
/// was added.
// It is for `Router` alone, because a second `Service` impl spoils the compiler's errors for any service.
impl<L: Listener> Service<IncomingStream<'_, L>> for DeadlineService<Router> {
    type Response = Connection;
    type Error = Infallible;
    type Future = Ready<Result<Connection, Infallible>>;

    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _stream: IncomingStream<'_, L>) -> Self::Future {
        ready(Ok(Connection(self.clone())))
    }
}

/// The service that `axum::serve` runs on each connection of a router inside a [`DeadlineService`].
#[derive(Clone, Debug)]
pub struct Connection(DeadlineService<Router>);

impl Service<Request> for Connection {
    type Response = Response;
    type Error = Infallible;
    type Future = MapOk<ResponseFuture<Body, Infallible>, fn(Response<ResponseBody>) -> Response>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Service::<Request>::poll_ready(&mut self.0, cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.0.call(request).map_ok(|response| response.map(Body::new))
    }
}
