//! An OTLP export of spans and metrics, set up as an application would.

use std::{net::SocketAddr, time::Duration};

use opentelemetry::{global, trace::TracerProvider};
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    metrics::SdkMeterProvider,
    trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider},
};
use tracing::Level;
use tracing_subscriber::{filter::LevelFilter, prelude::*};

use crate::Result;

pub struct Export {
    spans: SdkTracerProvider,
    metrics: SdkMeterProvider,
}

impl Export {
    pub fn start(receiver: SocketAddr) -> Result<Self> {
        let endpoint = format!("http://{receiver}");

        let exporter = SpanExporter::builder().with_tonic().with_endpoint(&endpoint).build()?;
        // The runner waits for each call's span.
        let promptly =
            BatchConfigBuilder::default().with_scheduled_delay(Duration::from_millis(100));
        let batches = BatchSpanProcessor::builder(exporter).with_batch_config(promptly.build());
        let spans = SdkTracerProvider::builder().with_span_processor(batches.build()).build();
        tracing_subscriber::registry()
            .with(tracing_opentelemetry::layer().with_tracer(spans.tracer("peer")))
            .with(LevelFilter::from_level(Level::INFO))
            .try_init()?;

        let exporter = MetricExporter::builder().with_tonic().with_endpoint(&endpoint).build()?;
        let metrics = SdkMeterProvider::builder().with_periodic_exporter(exporter).build();
        global::set_meter_provider(metrics.clone());
        Ok(Self { spans, metrics })
    }

    pub fn flush(self) -> Result {
        self.spans.shutdown()?;
        Ok(self.metrics.shutdown()?)
    }
}
