//! An OTLP receiver. It files spans in the journal and keeps the latest metrics.

use std::net::SocketAddr;

use opentelemetry_proto::tonic::{
    collector::{
        metrics::v1::{
            ExportMetricsServiceRequest, ExportMetricsServiceResponse,
            metrics_service_server::{MetricsService, MetricsServiceServer},
        },
        trace::v1::{
            ExportTraceServiceRequest, ExportTraceServiceResponse,
            trace_service_server::{TraceService, TraceServiceServer},
        },
    },
    common::v1::{KeyValue, any_value::Value},
    metrics::v1::{Metric, metric::Data, number_data_point},
    trace::v1::{self as otlp, status::StatusCode},
};
use tokio::sync::watch;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

use super::journal::Journal;
use crate::{Result, protocol::CALL_ID};

pub const CAUSE: &str = "cancellation.cause";

#[derive(Clone)]
pub struct Collector {
    pub address: SocketAddr,
    journal: Journal,
    metrics: watch::Sender<Vec<Metric>>,
}

impl Collector {
    pub fn start(journal: Journal) -> Result<Self> {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
        let collector =
            Self { address: incoming.local_addr()?, journal, metrics: watch::Sender::default() };
        let services = Server::builder()
            .add_service(TraceServiceServer::new(collector.clone()))
            .add_service(MetricsServiceServer::new(collector.clone()));
        tokio::spawn(services.serve_with_incoming(incoming));
        Ok(collector)
    }

    /// A counter's total, or a histogram's number of samples, over the points with these labels.
    pub fn count(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        let selected = |attributes: &[KeyValue]| {
            labels.iter().all(|&(key, value)| text(attributes, key) == Some(value))
        };
        let metrics = self.metrics.borrow();
        let metric = metrics.iter().find(|metric| metric.name == name);
        match metric.and_then(|metric| metric.data.as_ref()) {
            Some(Data::Sum(sum)) => {
                let points = sum.data_points.iter().filter(|point| selected(&point.attributes));
                points
                    .map(|point| match point.value {
                        Some(number_data_point::Value::AsInt(count)) => count as u64,
                        _ => 0,
                    })
                    .sum()
            }
            Some(Data::Histogram(histogram)) => {
                let points = histogram.data_points.iter();
                points.filter(|point| selected(&point.attributes)).map(|point| point.count).sum()
            }
            _ => 0,
        }
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let resources = request.into_inner().resource_spans.into_iter();
        let scopes = resources.flat_map(|resource| resource.scope_spans);
        for span in scopes.flat_map(|scope| scope.spans) {
            if let Some(id) = text(&span.attributes, CALL_ID) {
                self.journal.add_span(id, Span(span.clone()));
            }
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Collector {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        let resources = request.into_inner().resource_metrics.into_iter();
        let scopes = resources.flat_map(|resource| resource.scope_metrics);
        // The values are cumulative, so each export replaces the last.
        self.metrics.send_replace(scopes.flat_map(|scope| scope.metrics).collect());
        Ok(Response::new(ExportMetricsServiceResponse::default()))
    }
}

/// A server's span of one call.
#[derive(Clone)]
pub struct Span(otlp::Span);

impl Span {
    pub fn text(&self, key: &str) -> Option<&str> {
        text(&self.0.attributes, key)
    }

    pub fn has(&self, key: &str) -> bool {
        value(&self.0.attributes, key).is_some()
    }

    pub fn is_inferred(&self) -> bool {
        value(&self.0.attributes, "cancellation.inferred") == Some(&Value::BoolValue(true))
    }

    /// Checks the cause, that only an expiry is an error, and that no key was written twice.
    pub fn check(&self, expected: Option<&str>) -> Result {
        let cause = self.text(CAUSE);
        ensure!(cause == expected, "the span's cause is {cause:?}, not {expected:?}");
        let status = self.0.status.as_ref().map_or(StatusCode::Unset, otlp::Status::code);
        ensure!(
            (status == StatusCode::Error) == (cause == Some("deadline")),
            "the span's status is {status:?} with the cause {cause:?}"
        );
        let mut keys: Vec<_> = self.0.attributes.iter().map(|attribute| &attribute.key).collect();
        keys.sort();
        ensure!(keys.is_sorted_by(|a, b| a < b), "the span repeats a key: {keys:?}");
        Ok(())
    }
}

fn value<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a Value> {
    let attribute = attributes.iter().find(|attribute| attribute.key == key)?;
    attribute.value.as_ref()?.value.as_ref()
}

fn text<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a str> {
    match value(attributes, key)? {
        Value::StringValue(text) => Some(text),
        _ => None,
    }
}
