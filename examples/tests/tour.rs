//! The tour, run as a user runs it.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use tokio::{process::Command, sync::mpsc};
use tonic::{Request, Response, Status, transport::Server};
use tower_deadline_examples::{incoming, listen};

struct Collector(mpsc::UnboundedSender<Span>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes = request.into_inner().resource_spans.into_iter().flat_map(|it| it.scope_spans);
        scopes.flat_map(|scope| scope.spans).for_each(|span| self.0.send(span).unwrap());
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tokio::test]
async fn it_draws_five_calls_and_exports_one_connected_trace_for_each() {
    let ((listener, url), (sender, mut received)) =
        (listen().await.unwrap(), mpsc::unbounded_channel());
    let collector = TraceServiceServer::new(Collector(sender));
    tokio::spawn(Server::builder().serve_with_incoming(collector, incoming(listener)));

    let mut tour = Command::new(env!("CARGO_BIN_EXE_tour"));
    let output = tour.env("OTEL_EXPORTER_OTLP_ENDPOINT", url).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");

    let drawn = String::from_utf8(output.stdout).unwrap();
    let scenes: Vec<_> = drawn.split("\n\n").skip(1).collect();
    let expected = [
        ("200 OK", "stock", "ms left"),
        ("504", "stock", "deadline in handler, dropped"),
        ("nothing", "stock", "caller_gone in handler, dropped"),
        ("504", "gateway", "got 0 ms; deadline in arrival, refused"),
        ("504", "stock", "deadline in handler, late_ok"),
    ];
    assert_eq!(scenes.len(), expected.len(), "{drawn}");
    for (scene, (heard, hop, caption)) in scenes.iter().zip(expected) {
        assert!(scene.contains(&format!("the caller hears {heard}")), "{drawn}");
        assert!(scene.lines().any(|line| line.contains(hop) && line.contains(caption)), "{drawn}");
    }
    assert!(!scenes[2].contains("late_ok"), "{drawn}");
    let logged: Vec<_> = scenes[1].lines().filter(|line| line.contains(" logs: ")).collect();
    let [line] = logged[..] else { panic!("{drawn}") };
    assert!(
        line.starts_with("  gateway logs: the caller's deadline was exceeded: stock got "),
        "{drawn}"
    );
    assert!(line.ends_with(" ms and spent it in its handler"), "{drawn}");

    let mut traces: BTreeMap<_, Vec<Span>> = BTreeMap::new();
    while let Ok(span) = received.try_recv() {
        traces.entry(span.trace_id.clone()).or_default().push(span);
    }
    assert_eq!(traces.len(), expected.len());
    for trace in traces.values() {
        let has_parent = |span: &&Span| trace.iter().any(|it| it.span_id == span.parent_span_id);
        let roots: Vec<_> =
            trace.iter().filter(|span| !has_parent(span)).map(|it| &it.name).collect();
        assert_eq!(roots, ["caller"]);
    }
}
