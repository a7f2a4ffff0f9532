//! Every other interface, on small and large inputs.

use std::{
    convert::Infallible,
    iter,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use futures_util::FutureExt;
use http::{Extensions, HeaderName, HeaderValue, Request, Response};
use opentelemetry::trace::TracerProvider;
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use tokio::task::{JoinSet, yield_now};
use tonic::service::Interceptor;
use tower::{Layer, Service, service_fn};
use tower_deadline::{
    Cancelled, DeadlineInterceptor, DeadlineLayer, PropagateDeadlineLayer, admission::Semaphore,
    blocking, scope, shared::SharedWork, shield, spawn, timeout,
};
use tower_deadline_benches::{
    hop,
    rounds::Contender,
    stack::{Bodiless, GRPC_TIMEOUT, Yields, answer, incoming, message, reply, tonic_body},
};
use tracing::Instrument;
use tracing_subscriber::prelude::*;

use crate::{Table, peers::budget};

pub fn run(table: &Table) {
    requests(table);
    streams(table);
    clients(table);
    tasks(table);
    policies(table);
    // Last, as a subscriber cannot be taken away again.
    traced(table);
}

fn alone(table: &Table, work: &str, baseline: Contender, ours: Contender) {
    table.row(work, 2, &baseline, &[ours]);
}

/// The server layer, on requests changed by `change`.
fn server(table: &Table, work: &str, layer: DeadlineLayer, change: fn(&mut Request<Bodiless>)) {
    let request = move |turn| {
        let mut request = incoming(turn);
        change(&mut request);
        request
    };
    let handler = service_fn(|request| answer(request, Yields(1)));
    let bare = Contender::new("bare", move |turn| hop::finish({ handler }.call(request(turn))));
    let service = layer.layer(handler);
    let ours = Contender::new("ours", move |turn| hop::finish(service.clone().call(request(turn))));
    alone(table, work, bare, ours);
}

fn set(request: &mut Request<Bodiless>, name: &'static str, value: &'static str) {
    request.headers_mut().insert(HeaderName::from_static(name), HeaderValue::from_static(value));
}

fn requests(table: &Table) {
    let plain = |work, change| server(table, work, DeadlineLayer, change);
    plain("server, no header", |it| drop(it.headers_mut().remove(&GRPC_TIMEOUT)));
    plain("server, refusing a spent call", |it| set(it, "grpc-timeout", "0m"));
    plain("server, refusing a malformed header", |it| set(it, "grpc-timeout", "500ms"));
    plain("server, gRPC-Web", |it| set(it, "content-type", "application/grpc-web-text+proto"));
    plain("server, Connect", |it| set(it, "content-type", "application/connect+proto"));
    plain("server, plain HTTP", |it| set(it, "content-type", "application/json"));

    let capped = DeadlineLayer.max_timeout(budget(0));
    let routed = (0..200).fold(DeadlineLayer.default_timeout(budget(0)), |layer, index| {
        layer.route(format!("/shop.Orders/Method{index}"), capped.clone())
    });
    server(table, "server, a default and 200 routes", routed, |request| {
        request.headers_mut().remove(&GRPC_TIMEOUT);
        *request.uri_mut() = http::Uri::from_static("/shop.Orders/Method150");
    });
}

fn streams(table: &Table) {
    for messages in [3, 1000] {
        let producer = service_fn(move |_: Request<Bodiless>| async move {
            let body = tonic_body(iter::repeat_with(message).take(messages));
            Ok::<_, Infallible>(reply::<Bodiless>().map(|_| body))
        });
        let bare =
            || Contender::new("bare", move |turn| hop::finish({ producer }.call(incoming(turn))));
        let served = move |turn| hop::finish(DeadlineLayer.layer(producer).call(incoming(turn)));
        alone(
            table,
            &format!("server, a stream of {messages} messages"),
            bare(),
            Contender::new("ours", served),
        );
        let read =
            move |turn| hop::finish(PropagateDeadlineLayer.layer(producer).call(incoming(turn)));
        alone(
            table,
            &format!("client, a stream of {messages} messages"),
            bare(),
            Contender::new("ours", read),
        );
    }
}

/// Stands in for the network.
struct Answer;

#[async_trait::async_trait]
impl Middleware for Answer {
    async fn handle(
        &self,
        _request: reqwest::Request,
        _extensions: &mut Extensions,
        _next: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        yield_now().await;
        Ok(Response::new("hello").into())
    }
}

/// Runs `operation` under a deadline, as a handler would.
pub fn in_scope<F: Future + Send>(
    name: &'static str,
    operation: impl Fn() -> F + Clone + Send + 'static,
) -> Contender {
    Contender::new(name, move |turn| {
        let operation = operation.clone();
        timeout(budget(turn), async move { drop(operation().await) })
    })
}

fn clients(table: &Table) {
    let bare = in_scope("bare", || async { tonic::Request::new(()) });
    let ours = in_scope("ours", || async { DeadlineInterceptor.call(tonic::Request::new(())) });
    alone(table, "the interceptor", bare, ours);

    let fetch = |name, client: ClientBuilder| {
        let client: &'static _ = Box::leak(Box::new(client.with(Answer).build()));
        in_scope(name, move || async {
            client.get("http://127.0.0.1/").send().await.unwrap().bytes().await
        })
    };
    let client = || ClientBuilder::new(reqwest::Client::new());
    alone(
        table,
        "reqwest",
        fetch("bare", client()),
        fetch("ours", client().with(PropagateDeadlineLayer)),
    );
}

fn tasks(table: &Table) {
    let bare = in_scope("bare", || tokio::spawn(yield_now()));
    alone(table, "`spawn`, over `tokio::spawn`", bare, in_scope("ours", || spawn(yield_now())));
    let shielded = in_scope("ours", || shield(budget(0), yield_now()));
    alone(table, "`shield`", in_scope("bare", yield_now), shielded);

    blocking::set_limit("bench", 64);
    let bare = in_scope("bare", || tokio::task::spawn_blocking(|| ()));
    let ours = in_scope("ours", || blocking::run("bench", || ()));
    alone(table, "`blocking::run`, over `spawn_blocking`", bare, ours);
}

fn traced(table: &Table) {
    let tracer = opentelemetry_sdk::trace::SdkTracerProvider::default().tracer("bench");
    let layer = tracing_opentelemetry::layer().with_tracer(tracer);
    tracing_subscriber::registry()
        .with(tracing::level_filters::LevelFilter::INFO)
        .with(layer)
        .init();

    let span = || tracing::info_span!("request");
    let bare = move |turn| hop::bare(incoming::<Bodiless>(turn), Yields(1)).instrument(span());
    let ours = move |turn| {
        hop::layered(&DeadlineLayer, incoming::<Bodiless>(turn), Yields(1)).instrument(span())
    };
    alone(
        table,
        "one hop in a sampled span",
        Contender::new("bare", bare),
        Contender::new("ours", ours),
    );
}

fn policies(table: &Table) {
    for children in [1, 100] {
        let bare = in_scope("bare", move || {
            (0..children).map(|_| yield_now()).collect::<JoinSet<_>>().join_all()
        });
        let ours = in_scope("ours", move || {
            scope::run(move |scope| async move {
                (0..children).for_each(|_| drop(scope.spawn(yield_now().map(Ok))));
                Ok::<_, Cancelled>(())
            })
        });
        alone(table, &format!("`scope::run` with {children}, over a `JoinSet`"), bare, ours);
    }

    for (work, keys) in
        [("shared work, one key", 1), ("shared work, a key for each call", u32::MAX)]
    {
        static CALLS: AtomicU32 = AtomicU32::new(0);
        let jobs: &'static _ = Box::leak(Box::new(SharedWork::new(budget(0))));
        let ours =
            in_scope("ours", move || jobs.run(CALLS.fetch_add(1, Relaxed) % keys, yield_now));
        alone(table, work, in_scope("bare", yield_now), ours);
    }

    for (work, slots) in [("admission, slots free", 1000), ("admission, 64 callers for 8 slots", 8)]
    {
        let tokio: &'static _ = Box::leak(Box::new(tokio::sync::Semaphore::new(slots)));
        let bare = in_scope("bare", || async {
            let _permit = tokio.acquire().await;
            yield_now().await;
        });
        let ours: &'static _ = Box::leak(Box::new(Semaphore::new(slots)));
        let ours = in_scope("ours", || async {
            ours.acquire("route").await.unwrap().during(yield_now()).await
        });
        alone(table, &format!("{work}, over tokio's semaphore"), bare, ours);
    }
}
