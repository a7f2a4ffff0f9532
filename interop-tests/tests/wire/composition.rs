//! The layers on either side of other middleware.

use axum::{body::Body, extract::Request, middleware::Next};
use futures_util::stream;
use http_body_util::BodyExt;
use tonic::{Code, service::InterceptorLayer, service::Routes};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};
use tower::{ServiceBuilder, buffer::BufferLayer, layer::util::Stack, util::MapRequestLayer};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, with_deadline};
use tower_deadline_interop::{
    PATIENCE, Served, TestProbe, channel, hyper_client, layered_client, serve_axum, serve_tonic,
};
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};
use tower_http::{compression::CompressionLayer, cors::CorsLayer, trace::TraceLayer};

use crate::{FOREVER_MS, http::routes, waiting, within};

async fn check_grpc(server: Served) {
    let reply = layered_client(&server).await.unary(within(20_000, waiting(0))).await;
    assert!(reply.unwrap().into_inner().budget_us.is_some());
    // A stock client has no timer for a stream, so this status is the server's.
    let stalled = within(1000, Task { count: 1, ..waiting(FOREVER_MS) });
    let mut replies =
        ProbeClient::new(channel(&server).await).download(stalled).await.unwrap().into_inner();
    assert_eq!(replies.message().await.unwrap_err().code(), Code::DeadlineExceeded);
}

async fn check_http(router: axum::Router) {
    let server = serve_axum(router).await;
    let get = async |path, budget| {
        let request = Request::get(server.url(path)).header("grpc-timeout", budget);
        let request =
            request.header("accept-encoding", "gzip").header("origin", "http://a.example");
        hyper_client().request(request.body(Body::empty()).unwrap()).await
    };
    let in_time = get("/events", "20S").await.unwrap();
    assert_eq!(in_time.status(), 200);
    assert!(in_time.into_body().collect().await.is_ok());
    assert_eq!(get("/hang", "100m").await.unwrap().status(), 504);
    assert!(
        async { get("/stall", "1S").await.ok()?.into_body().collect().await.ok() }.await.is_none()
    );
}

macro_rules! on_tonic {
    ($($name:ident: $layer:expr;)*) => {$(
        #[tokio::test]
        async fn $name() {
            let inside = serve_tonic(Stack::new($layer, DeadlineLayer), TestProbe::default()).await;
            let outside = serve_tonic(Stack::new(DeadlineLayer, $layer), TestProbe::default()).await;
            tokio::join!(check_grpc(inside), check_grpc(outside));
        }
    )*};
}

macro_rules! on_axum {
    ($($name:ident: $layer:expr;)*) => {$(
        #[tokio::test]
        async fn $name() {
            let inside = check_http(routes().layer($layer).layer(DeadlineLayer));
            let both = ServiceBuilder::new().layer($layer).layer(DeadlineLayer);
            tokio::join!(inside, check_http(routes().layer(both)));
        }
    )*};
}

on_tonic! {
    with_grpc_tracing: TraceLayer::new_for_grpc();
    with_a_buffer: BufferLayer::new(8);
    with_an_interceptor: InterceptorLayer::new(Ok);
    with_middleware_for_tonics_body: MapRequestLayer::new(|it: http::Request<tonic::body::Body>| it);
}

on_axum! {
    with_http_tracing: TraceLayer::new_for_http();
    with_cors: CorsLayer::permissive();
    with_compression: CompressionLayer::new();
    with_from_fn: axum::middleware::from_fn(async |request: Request, next: Next| next.run(request).await);
}

#[tokio::test]
async fn the_client_layer_goes_inside_an_interceptor_and_outside_a_buffer() {
    let server = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    let stack = ServiceBuilder::new()
        .layer(PropagateDeadlineLayer)
        .buffer(8)
        .service(channel(&server).await);
    let mut client = ProbeClient::with_interceptor(stack, Ok);
    let reply = with_deadline(PATIENCE, client.unary(waiting(0))).await;
    assert!(reply.unwrap().into_inner().budget_us.is_some());
}

#[tokio::test]
async fn health_checks_and_reflection_still_work() {
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(tower_deadline_proto::DESCRIPTORS);
    let (_reporter, health) = tonic_health::server::health_reporter();
    let routes = Routes::new(health).add_service(reflection.build_v1().unwrap());
    let server = serve_tonic(DeadlineLayer.default_timeout(PATIENCE), routes).await;
    let channel = tower::Layer::layer(&PropagateDeadlineLayer, channel(&server).await);

    let (mut health, everything) =
        (HealthClient::new(channel.clone()), HealthCheckRequest::default);
    assert_eq!(health.check(everything()).await.unwrap().into_inner().status, 1);
    let mut watch = health.watch(everything()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status, 1);

    let message_request = Some(MessageRequest::ListServices(String::new()));
    let list = stream::iter([ServerReflectionRequest { message_request, ..Default::default() }]);
    let answers = ServerReflectionClient::new(channel).server_reflection_info(list).await;
    let answer = answers.unwrap().into_inner().message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(list)) = answer else { panic!("{answer:?}") };
    assert!(list.service.iter().any(|service| service.name == "probe.Probe"));
}

#[tokio::test]
async fn axum_serves_a_router_that_the_layer_wraps_from_outside() {
    let hangs = axum::Router::new().fallback(std::future::pending::<()>);
    let app = tower::Layer::layer(&DeadlineLayer, hangs);
    let server = Served::start(|listener| axum::serve(listener, app).into_future()).await;
    let request = http::Request::get(server.url("/")).header("grpc-timeout", "50m");
    let response = hyper_client().request(request.body(Body::empty()).unwrap()).await;
    assert_eq!(response.unwrap().status(), 504);
}
