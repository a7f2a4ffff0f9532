//! The ordinary tracing set-up of a service: a span for each request, and its context sent on.

use std::error::Error;

use http::{HeaderMap, Request};
use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{InMemorySpanExporter, SdkTracerProvider},
};
use tonic::{body::Body, transport::Channel};
use tonic_reflection::server::v1::{ServerReflection, ServerReflectionServer};
use tower::util::MapRequest;
use tower_http::trace::{HttpMakeClassifier, MakeSpan, TraceLayer};
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{filter::Targets, prelude::*};

/// Exports spans to `memory`, and over OTLP/gRPC if `OTEL_EXPORTER_OTLP_ENDPOINT` is set.
pub fn install(memory: InMemorySpanExporter) -> Result<SdkTracerProvider, Box<dyn Error>> {
    let resource = Resource::builder().with_service_name("tour").build();
    let mut provider =
        SdkTracerProvider::builder().with_resource(resource).with_simple_exporter(memory);
    if std::env::var_os("OTEL_EXPORTER_OTLP_ENDPOINT").is_some_and(|url| !url.is_empty()) {
        let otlp = opentelemetry_otlp::SpanExporter::builder().with_tonic().build()?;
        provider = provider.with_batch_exporter(otlp);
    }
    let provider = provider.build();

    // At DEBUG the library also tells of the budget that each outgoing call was given.
    let wanted =
        Targets::new().with_target("tour", Level::INFO).with_target("tower_deadline", Level::DEBUG);
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("tour"));
    tracing_subscriber::registry().with(wanted).with(layer).try_init()?;
    Ok(provider)
}

#[derive(Clone)]
pub struct RequestSpan(&'static str);

impl<B> MakeSpan<B> for RequestSpan {
    fn make_span(&mut self, request: &Request<B>) -> Span {
        let path = request.uri().path();
        let span = tracing::info_span!(
            "request",
            otel.name = self.0,
            otel.kind = "server",
            url.path = path
        );
        let caller = TraceContextPropagator::new().extract(&HeaderExtractor(request.headers()));
        span.set_parent(caller).expect("the span is enabled and has not started");
        span
    }
}

/// Goes outside `DeadlineLayer`, which writes its attributes on the span around it.
pub fn request_span(service: &'static str) -> TraceLayer<HttpMakeClassifier, RequestSpan> {
    TraceLayer::new_for_http().make_span_with(RequestSpan(service))
}

pub fn send_context(headers: &mut HeaderMap) {
    TraceContextPropagator::new().inject(&mut HeaderInjector(headers));
}

pub type TracedChannel = MapRequest<Channel, fn(Request<Body>) -> Request<Body>>;

pub async fn connect(url: String) -> Result<TracedChannel, Box<dyn Error + Send + Sync>> {
    let channel = Channel::from_shared(url)?.connect().await?;
    Ok(MapRequest::new(channel, |mut request| {
        send_context(request.headers_mut());
        request
    }))
}

/// Lets grpcurl call a service without its `.proto` file.
pub fn reflection()
-> Result<ServerReflectionServer<impl ServerReflection>, tonic_reflection::server::Error> {
    tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(tower_deadline_proto::DESCRIPTORS)
        .build_v1()
}
