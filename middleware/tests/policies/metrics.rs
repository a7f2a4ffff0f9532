//! Each policy counts what it does, and its gauges return to zero.

use std::{
    collections::BTreeMap,
    env,
    future::{pending, ready},
    iter::repeat_n,
    process::Command,
};

use opentelemetry::KeyValue;
use opentelemetry_sdk::metrics::{
    InMemoryMetricExporter, SdkMeterProvider,
    data::{AggregatedMetrics, MetricData},
};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_deadline::{
    PropagateDeadlineLayer, admission::Semaphore, blocking, retry::Retry, scope,
    shared::SharedWork, timeout,
};

use crate::support::{Events, Fault, hang, ms, until};

const IS_ALONE: &str = "TOWER_DEADLINE_TEST_IS_ALONE";

/// The meter provider is process-wide, so the test runs itself in a process of its own.
#[test]
fn every_policy_is_measured() {
    if env::var_os(IS_ALONE).is_none() {
        let mut alone = Command::new(env::current_exe().unwrap());
        let output = alone.arg("every_policy_is_measured").env(IS_ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    opentelemetry::global::set_meter_provider(provider.clone());
    use_every_policy();
    provider.force_flush().unwrap();

    let expected = [
        ("deadline.abandoned.active pdf", 0),
        ("deadline.abandoned.refusals pdf", 1),
        ("deadline.admission.queued", 0),
        ("deadline.admission.refusals cancelled", 1),
        ("deadline.outgoing.calls expired local other stock", 1),
        ("deadline.retry.decisions exhausted", 1),
        ("deadline.retry.decisions started", 2),
        ("deadline.scope.finalizers failed unlock", 1),
        ("deadline.shared.calls joined", 1),
        ("deadline.shared.calls started", 1),
    ];
    let mut sums = sums(&exporter);
    sums.retain(|name, _| !name.starts_with("deadline.background"));
    assert_eq!(sums, expected.map(|(name, sum)| (name.to_owned(), sum)).into());
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn use_every_policy() {
    let (events, (release, work)) = (Events::record(), hang());
    blocking::set_limit("pdf", 1);
    timeout(ms(1), blocking::run("pdf", work)).await.unwrap_err();
    blocking::run("pdf", || ()).await.unwrap_err();
    drop(release);
    until(|| !events.named("abandoned.completed", "pdf").is_empty()).await;
    // The one thread's seat is free only once it has reported.
    blocking::run("pdf", || ()).await.unwrap();

    let limit = Semaphore::new(1);
    let _busy = limit.acquire(()).await.unwrap();
    timeout(ms(1), limit.acquire(())).await.unwrap_err();

    let down = || ready(Err::<(), _>(Fault::Own("down")));
    Retry::new(repeat_n(ms(1), 2)).run(down).await.unwrap_err();

    let scope = scope::run(|scope| async move {
        scope.defer("unlock", |_| async { Err("lost".into()) });
        Ok::<_, Fault>(())
    });
    scope.await.unwrap_err();

    let stock = service_fn(|_| pending::<Result<http::Response<axum::body::Body>, BoxError>>());
    let stock = PropagateDeadlineLayer.target("stock").max_timeout(ms(1)).layer(stock);
    stock.oneshot(http::Request::new(())).await.unwrap_err();

    let jobs = SharedWork::new(ms(10));
    tokio::try_join!(jobs.run((), || ready(())), jobs.run((), || ready(()))).unwrap();
}

/// Each sum, under its name and its sorted label values.
fn sums(exporter: &InMemoryMetricExporter) -> BTreeMap<String, i64> {
    let mut sums = BTreeMap::new();
    let exports = exporter.get_finished_metrics().unwrap();
    for metric in exports.last().unwrap().scope_metrics().flat_map(|scope| scope.metrics()) {
        let mut insert = |labels: Vec<&KeyValue>, sum| {
            let mut words: Vec<_> = labels.iter().map(|label| label.value.to_string()).collect();
            words.sort();
            words.insert(0, metric.name().to_owned());
            sums.insert(words.join(" "), sum);
        };
        match metric.data() {
            AggregatedMetrics::U64(MetricData::Sum(sum)) => sum
                .data_points()
                .for_each(|it| insert(it.attributes().collect(), it.value() as i64)),
            AggregatedMetrics::I64(MetricData::Sum(sum)) => {
                sum.data_points().for_each(|it| insert(it.attributes().collect(), it.value()));
            }
            _ => {}
        }
    }
    sums
}
