//! The series that Prometheus gets through the `metrics` crate, and the alert rules over them.

mod alerts;
mod cardinality;

use std::collections::BTreeMap;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

/// Runs `work` under a paused clock, with an exporter of its own.
fn exporting<T>(work: impl AsyncFnOnce(PrometheusHandle) -> T) -> T {
    // Prometheus adds this label when it scrapes.
    let recorder = PrometheusBuilder::new().add_global_label("job", "shop").build_recorder();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    metrics::with_local_recorder(&recorder, || runtime.block_on(work(recorder.handle())))
}

/// Each series with its value, as the exporter writes them.
fn scrape(exporter: &PrometheusHandle) -> BTreeMap<String, String> {
    let page = exporter.render();
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    let samples = samples.filter_map(|line| line.rsplit_once(' '));
    samples.map(|(series, value)| (series.to_owned(), value.to_owned())).collect()
}
