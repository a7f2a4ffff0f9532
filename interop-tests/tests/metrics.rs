//! The metrics, as the SDK exports them. They bind to the global provider, so they get a process.

use std::{collections::BTreeMap, future::pending};

use axum::{Router, body::Body, routing::get};
use opentelemetry::KeyValue;
use opentelemetry_sdk::metrics::{
    InMemoryMetricExporter, SdkMeterProvider,
    data::{AggregatedMetrics, MetricData},
};
use tower::ServiceExt;
use tower_deadline::{DeadlineLayer, Tracker, cancelled, detach, shield};
use tower_deadline_interop::{Journal, PATIENCE, ms};

/// Each series with its value, or a histogram's count.
fn read(provider: &SdkMeterProvider, exporter: &InMemoryMetricExporter) -> BTreeMap<String, i64> {
    provider.force_flush().unwrap();
    let export = exporter.get_finished_metrics().unwrap().pop().unwrap();
    let mut series = BTreeMap::new();
    for metric in export.scope_metrics().flat_map(|scope| scope.metrics()) {
        let mut add = |labels: &mut dyn Iterator<Item = &KeyValue>, value| {
            let labels: BTreeMap<_, _> = labels.map(|it| (&it.key, it.value.to_string())).collect();
            let labels: Vec<_> = labels.into_values().collect();
            series
                .insert(format!("{} {} {}", metric.name(), metric.unit(), labels.join(",")), value);
        };
        match metric.data() {
            AggregatedMetrics::F64(MetricData::Histogram(data)) => {
                data.data_points().for_each(|it| add(&mut it.attributes(), it.count() as i64));
            }
            AggregatedMetrics::U64(MetricData::Sum(data)) => {
                data.data_points().for_each(|it| add(&mut it.attributes(), it.value() as i64));
            }
            AggregatedMetrics::I64(MetricData::Sum(data)) => {
                data.data_points().for_each(|it| add(&mut it.attributes(), it.value()));
            }
            other => panic!("{other:?}"),
        }
    }
    series
}

#[tokio::test]
async fn budgets_causes_overruns_and_background_work_are_measured() {
    // Nothing that is measured before the provider is set may keep later measurements from it.
    detach(PATIENCE, async {}).await.unwrap().unwrap();
    let early = http::Request::get("/").header("grpc-timeout", "0m").body(Body::empty());
    Router::new().layer(DeadlineLayer).oneshot(early.unwrap()).await.unwrap();

    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    opentelemetry::global::set_meter_provider(provider.clone());

    let go_on = Journal::default();
    let gate = go_on.clone();
    let commit = async move || {
        cancelled().await;
        shield(PATIENCE, async move { gate.next().await }).await
    };
    let router = Router::new()
        .route("/quick", get(async || ()))
        .route("/hang", get(pending::<()>))
        .route("/commit", get(commit))
        .layer(DeadlineLayer);
    let call = |path, budget| {
        let request = http::Request::get(path).header("grpc-timeout", budget).body(Body::empty());
        router.clone().oneshot(request.unwrap())
    };
    for (path, budget) in
        [("/quick", "9S"), ("/quick", "0m"), ("/hang", "200m"), ("/commit", "200m")]
    {
        call(path, budget).await.unwrap();
    }
    assert!(tokio::time::timeout(ms(10), call("/hang", "1H")).await.is_err());
    tokio::task::yield_now().await;
    assert_eq!(read(&provider, &exporter)["deadline.background.active {task} handler"], 1);

    go_on.note("committed");
    assert_eq!(Tracker::global().drain(PATIENCE).await, Ok(()));
    let expected = [
        ("deadline.background.active {task} detached", 0),
        ("deadline.background.active {task} handler", 0),
        ("deadline.background.active {task} shield", 0),
        ("deadline.background.active {task} upload", 0),
        ("deadline.budget s caller", 5),
        ("deadline.budget.used {budget} none,enforce,/commit", 1),
        ("deadline.budget.used {budget} none,enforce,/hang", 2),
        ("deadline.budget.used {budget} none,enforce,/quick", 1),
        ("deadline.cancellations {request} caller_gone,handler,none,enforce,/hang", 1),
        ("deadline.cancellations {request} deadline,arrival,none,enforce,/quick", 1),
        ("deadline.cancellations {request} deadline,handler,none,enforce,/commit", 1),
        ("deadline.cancellations {request} deadline,handler,none,enforce,/hang", 1),
        ("deadline.overrun s none,enforce,/commit", 1),
        ("deadline.overrun s none,enforce,/hang", 1),
        ("deadline.overrun s none,enforce,/quick", 1),
        ("deadline.requests {request} none,enforce,/commit", 1),
        ("deadline.requests {request} none,enforce,/hang", 2),
        ("deadline.requests {request} none,enforce,/quick", 2),
    ];
    assert_eq!(
        read(&provider, &exporter),
        expected.map(|(name, value)| (name.into(), value)).into()
    );
}
