//! A request that is turned away hears so in its own protocol, and its span says where.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use axum::{Router, body::Body, middleware::map_response, routing::post};
use futures_util::{FutureExt as _, future::join_all};
use http::{Request, Response, StatusCode};
use opentelemetry::{
    Context,
    trace::{FutureExt as _, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use tokio::time::sleep;
use tower::{ServiceBuilder, ServiceExt};
use tower_deadline::{
    DeadlineLayer,
    admission::{AdmissionLayer, Semaphore},
};

use crate::support::{Log, ms};

/// One slot, for a handler that is known to take 100 ms.
struct Server {
    app: Router,
    limit: Semaphore,
    runs: Log<()>,
}

impl Server {
    async fn new(deadlines: DeadlineLayer, max_waiting: usize) -> Self {
        let (limit, runs) = (Semaphore::new(1).max_waiting(max_waiting), Log::new());
        let log = runs.clone();
        let app = Router::new()
            .route(
                "/",
                post(move || {
                    log.push(());
                    sleep(ms(100))
                }),
            )
            .layer(AdmissionLayer::concurrency(limit.clone()))
            .layer(deadlines);
        let server = Self { app, limit, runs };
        for _ in 0..5 {
            assert_eq!(server.call("text/plain", 1000).await.status(), StatusCode::OK);
        }
        server
    }

    async fn call(&self, content_type: &str, budget: u64) -> Response<Body> {
        let request = Request::post("/")
            .header("content-type", content_type)
            .header("grpc-timeout", format!("{budget}m"));
        self.app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap()
    }

    fn assert_nothing_more_ran(&self) {
        assert_eq!((self.runs.entries().len(), self.limit.waiting()), (5, 0));
    }
}

/// The cause, phase and outcome on a span around `call`.
async fn traced<T>(call: impl Future<Output = T>) -> (T, [String; 3]) {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let context = Context::current_with_span(provider.tracer("test").start("request"));
    let output = call.with_context(context.clone()).await;
    sleep(ms(1)).await;
    context.span().end();

    let span = exporter.get_finished_spans().unwrap().remove(0);
    let attributes: BTreeMap<_, _> =
        span.attributes.iter().map(|it| (it.key.to_string(), it.value.to_string())).collect();
    let read = |key| attributes[&format!("cancellation.{key}")].clone();
    (output, ["cause", "phase", "outcome"].map(read))
}

async fn words(response: Response<Body>) -> String {
    let (head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let grpc_status = head.headers.get("grpc-status").map(|it| it.to_str().unwrap());
    format!("{} {grpc_status:?} {}", head.status.as_u16(), String::from_utf8_lossy(&body))
}

#[tokio::test(start_paused = true)]
async fn each_protocol_hears_of_too_little_time_and_of_a_full_queue() {
    let server = Server::new(DeadlineLayer, 0).await;
    let _busy = server.limit.acquire(()).await.unwrap();
    for (content_type, too_little_time, queue_full) in [
        ("application/grpc", r#"200 Some("4")"#, r#"200 Some("14")"#),
        ("application/grpc-web", r#"200 Some("4")"#, r#"200 Some("14")"#),
        ("application/connect+json", r#""code":"deadline_exceeded""#, r#""code":"unavailable""#),
        ("text/plain", "504 None", "503 None too many calls are waiting"),
    ] {
        for (budget, expected, cause) in
            [(50, too_little_time, "deadline"), (500, queue_full, "overloaded")]
        {
            let (words, span) = traced(server.call(content_type, budget).then(words)).await;
            assert!(words.contains(expected), "{words}");
            assert_eq!(span, [cause, "queue", "refused"]);
        }
    }
    server.assert_nothing_more_ran();
}

#[tokio::test(start_paused = true)]
async fn a_refusal_for_load_asks_the_client_to_pause() {
    for max_waiting in [0, 1] {
        let server = Server::new(DeadlineLayer, max_waiting).await;
        let _busy = server.limit.acquire(()).await.unwrap();
        for (content_type, name, pause) in [
            ("application/grpc", "grpc-retry-pushback-ms", "1000"),
            ("application/grpc-web", "grpc-retry-pushback-ms", "1000"),
            ("text/plain", "retry-after", "1"),
        ] {
            let request = Request::post("/").header("content-type", content_type);
            let call = server.app.clone().oneshot(request.body(Body::empty()).unwrap());
            let (Ok(response), span) = traced(call).await;
            assert_eq!(response.headers()[name], pause);
            assert_eq!(span, ["overloaded", "queue", "refused"]);
        }
        server.assert_nothing_more_ran();
    }
}

async fn status_of(app: &Router, path: &str, content_type: &str, budget: u64) -> String {
    let request = Request::post(path)
        .header("content-type", content_type)
        .header("grpc-timeout", format!("{budget}m"));
    let Ok(response) = app.clone().oneshot(request.body(Body::empty()).unwrap()).await;
    words(response).await
}

#[tokio::test(start_paused = true)]
async fn health_checks_and_exempt_routes_bypass_a_full_queue() {
    let limit = Semaphore::new(1).max_waiting(0);
    let _busy = limit.acquire(()).await.unwrap();
    let admission = AdmissionLayer::concurrency(limit).exempt(|head| head.uri.path() == "/live");
    let app = Router::new().fallback(async || ()).layer(admission).layer(DeadlineLayer);
    for (path, expected) in
        [("/grpc.health.v1.Health/Check", "200"), ("/live", "200"), ("/", "503")]
    {
        let words = status_of(&app, path, "text/plain", 100).await;
        assert!(words.starts_with(expected), "{path}: {words}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_route_is_the_matched_pattern_but_for_grpc_the_path() {
    // Only a call on a route that is known to be slow hears that its time is too short.
    for (content_type, expected) in [("text/plain", "504"), ("application/grpc", r#"Some("14")"#)] {
        let limit = Semaphore::new(1).max_waiting(0);
        let app = Router::new()
            .route("/orders/{id}", post(|| sleep(ms(100))))
            .layer(AdmissionLayer::concurrency(limit.clone()))
            .layer(DeadlineLayer);
        for _ in 0..5 {
            status_of(&app, "/orders/1", content_type, 1000).await;
        }
        let _busy = limit.acquire(()).await.unwrap();
        let words = status_of(&app, "/orders/2", content_type, 50).await;
        assert!(words.contains(expected), "{words}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_is_unavailable_through_middleware_that_waits() {
    let limit = Semaphore::new(1).max_waiting(0);
    let _busy = limit.acquire(()).await.unwrap();
    let app = Router::new()
        .route("/", post(async || ()))
        .layer(AdmissionLayer::concurrency(limit.clone()))
        .layer(map_response(|response: Response<Body>| sleep(ms(1)).map(|()| response)))
        .layer(DeadlineLayer);
    let server = Server { app, limit, runs: Log::new() };
    for (content_type, expected) in
        [("application/grpc", r#"200 Some("14")"#), ("text/plain", "503")]
    {
        let words = server.call(content_type, 500).then(words).await;
        assert!(words.starts_with(expected), "{words}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_shed_or_waits_past_its_deadline_never_runs() {
    let server = Server::new(DeadlineLayer.http_status(StatusCode::REQUEST_TIMEOUT), 1).await;
    for held in [120, 200, 300] {
        let busy = server.limit.acquire(()).await.unwrap().during(sleep(ms(held)));
        let ((), (response, span)) = tokio::join!(busy, traced(server.call("text/plain", 200)));
        assert_eq!(response.status(), StatusCode::REQUEST_TIMEOUT);
        assert_eq!(span, ["deadline", "queue", "refused"]);
    }
    server.assert_nothing_more_ran();
}

#[tokio::test(start_paused = true)]
async fn a_hang_up_in_the_queue_is_placed_there() {
    let server = Server::new(DeadlineLayer, 1).await;
    let _busy = server.limit.acquire(()).await.unwrap();
    let (_, span) = traced(tokio::time::timeout(ms(10), server.call("text/plain", 5000))).await;
    assert_eq!(span, ["caller_gone", "queue", "refused"]);
    server.assert_nothing_more_ran();
}

#[tokio::test(start_paused = true)]
async fn so_is_a_hang_up_while_the_inner_service_is_not_ready() {
    let never_ready = ServiceBuilder::new()
        .concurrency_limit(0)
        .service_fn(async |_: Request<Body>| Ok::<_, Infallible>(Response::new(Body::empty())));
    let plain = ServiceBuilder::new().layer(DeadlineLayer).service(never_ready.clone());
    let (_, span) = traced(tokio::time::timeout(ms(10), plain.oneshot(Request::default()))).await;
    assert_eq!(span, ["caller_gone", "queue", "refused"]);

    let limit = Semaphore::new(1);
    let limited = ServiceBuilder::new()
        .layer(DeadlineLayer.max_timeout(ms(10)))
        .layer(AdmissionLayer::concurrency(limit.clone()))
        .service(never_ready);
    let (_, span) = traced(limited.oneshot(Request::default())).await;
    assert_eq!((span, limit.available()), (["deadline", "queue", "refused"].map(String::from), 1));
}

/// A service whose handler calls `inner`, works on for a while, and tells what it heard.
fn caller_of(inner: Router, budget: u64) -> Router {
    let handler = move || async move {
        let heard = status_of(&inner, "/", "text/plain", budget).await;
        sleep(ms(20)).await;
        format!("{:?} after {heard}", tower_deadline::check())
    };
    Router::new().route("/", post(handler))
}

#[tokio::test(start_paused = true)]
async fn a_handler_outlives_a_refusal_from_a_service_of_its_own() {
    let server = Server::new(DeadlineLayer, 0).await;
    let _busy = server.limit.acquire(()).await.unwrap();
    let without_deadlines = Router::new()
        .route("/", post(async || ()))
        .layer(AdmissionLayer::concurrency(server.limit.clone()));
    for inner in [without_deadlines, server.app.clone()] {
        // The first budget is below the 100 ms that the route is known to take.
        for (budget, heard) in [(50, 504), (500, 503)] {
            let app = caller_of(inner.clone(), budget)
                .layer(AdmissionLayer::adaptive())
                .layer(DeadlineLayer);
            let words = status_of(&app, "/", "text/plain", budget).await;
            assert!(words.starts_with(&format!("200 None Ok(()) after {heard}")), "{words}");
        }
    }
    server.assert_nothing_more_ran();
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_calls_its_own_service_does_not_wait_for_its_own_slot() {
    let limit = Semaphore::new(1);
    let admission = AdmissionLayer::concurrency(limit.clone());
    let inner = Router::new().route("/", post(async || "done")).layer(admission.clone());
    let app = caller_of(inner, 100).layer(admission).layer(DeadlineLayer);
    let start = tokio::time::Instant::now();
    for words in join_all([(); 2].map(|()| status_of(&app, "/", "text/plain", 100))).await {
        assert_eq!(words, "200 None Ok(()) after 200 None done");
    }
    // The two outer requests still took turns, though one task polled both.
    assert_eq!((start.elapsed(), limit.available()), (ms(40), 1));
}

#[tokio::test(start_paused = true)]
async fn a_large_burst_with_time_to_spare_is_served_after_the_limit_has_fallen() {
    let pool = Arc::new(tokio::sync::Semaphore::new(50));
    let query = move || async move {
        let _connection = pool.acquire().await;
        sleep(ms(10)).await;
    };
    let app = Router::new()
        .route("/", post(query))
        .layer(AdmissionLayer::adaptive())
        .layer(DeadlineLayer);
    let call = |budget| {
        let app = app.clone();
        tokio::spawn(async move { status_of(&app, "/", "text/plain", budget).await })
    };
    for _ in 0..200 {
        (0..10).for_each(|_| drop(call(40)));
        sleep(ms(1)).await;
    }
    sleep(ms(1000)).await;
    let answers = join_all((0..2000).map(|_| call(5000))).await;
    assert_eq!(answers.iter().flatten().filter(|words| words.starts_with("200")).count(), 2000);
}

#[cfg(feature = "rate-limit")]
#[tokio::test]
async fn a_tonic_client_hears_a_refusal_as_a_status() {
    use tonic::{
        Code, Status,
        service::Routes,
        transport::{Endpoint, Server, server::TcpIncoming},
    };
    use tower_deadline::admission::{Quota, RateLimiter};

    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let endpoint = Endpoint::try_from(format!("http://{}", incoming.local_addr().unwrap()));
    let hourly = RateLimiter::new(Quota::per_hour(1.try_into().unwrap()));
    let server = Server::builder()
        .layer(DeadlineLayer)
        .layer(AdmissionLayer::rate(hourly))
        .layer(AdmissionLayer::concurrency(Semaphore::new(1)));
    tokio::spawn(server.serve_with_incoming(Routes::default(), incoming));

    let channel = endpoint.unwrap().connect().await.unwrap();
    for expected in [Code::Unimplemented, Code::DeadlineExceeded] {
        let request = Request::post("/shop.Stock/Reserve")
            .header("content-type", "application/grpc")
            .header("grpc-timeout", "60S");
        let call = channel.clone().oneshot(request.body(tonic::body::Body::empty()).unwrap());
        assert_eq!(
            Status::from_header_map(call.await.unwrap().headers()).unwrap().code(),
            expected
        );
    }
}
