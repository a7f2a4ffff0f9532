//! Each alert fires in the incident that it is for, and in no other.

use std::{
    collections::BTreeMap, convert::Infallible, env, fs, future::pending, path::Path,
    process::Command,
};

use axum::{
    Router,
    body::Body,
    extract::{self, Request},
    response::Response,
    routing::get,
};
use serde_json::{Value, json};
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, Tracker, config::Mode, shield};
use tower_deadline_interop::ms;

use crate::{exporting, scrape};

const MINUTES: usize = 15;

struct Scenario {
    name: &'static str,
    mode: Mode,
    requests_a_minute: usize,
    /// Given the minute and a request's number in it, says whether that request meets the fault.
    is_faulty: fn(usize, usize) -> bool,
    fault: &'static str,
    alert: Option<&'static str>,
}

/// From the fourth minute on, one request in five is too slow.
const INCIDENT: Scenario = Scenario {
    name: "slow handlers",
    mode: Mode::Enforce,
    requests_a_minute: 100,
    is_faulty: |minute, n| minute >= 3 && n % 5 == 0,
    fault: "slow",
    alert: Some("RequestsExpiring"),
};

const QUIET: Scenario = Scenario { alert: None, ..INCIDENT };

const SCENARIOS: [Scenario; 12] = [
    INCIDENT,
    Scenario { name: "slow handlers that are signalled", mode: Mode::Signal, ..INCIDENT },
    Scenario { name: "a dependency uses up the budget", fault: "uncapped", ..INCIDENT },
    Scenario {
        name: "a slow dependency",
        fault: "capped",
        alert: Some("DependencyTimingOut"),
        ..INCIDENT
    },
    Scenario {
        name: "a stuck commit",
        fault: "stuck",
        alert: Some("RequestsRefusedForOverload"),
        ..INCIDENT
    },
    Scenario { name: "slow handlers that are observed", mode: Mode::Observe, ..QUIET },
    Scenario { name: "a few slow handlers", is_faulty: |_, n| n < 4, ..QUIET },
    Scenario { name: "a few slow calls", fault: "capped", is_faulty: |_, n| n < 4, ..QUIET },
    Scenario { name: "one bad minute", is_faulty: |minute, n| minute == 5 || n == 0, ..QUIET },
    Scenario { name: "hardly any traffic", requests_a_minute: 2, ..QUIET },
    Scenario { name: "budgets that are spent on arrival", fault: "spent", ..QUIET },
    Scenario { name: "callers that hang up", fault: "abandoned", ..QUIET },
];

/// Calls a dependency, and succeeds even if that fails.
async fn handler(extract::Path(fault): extract::Path<String>) {
    let is_down = fault.ends_with("capped");
    let stock = service_fn(move |_: Request| async move {
        if is_down { pending().await } else { Ok::<_, Infallible>(Response::new(Body::empty())) }
    });
    let cap = (fault != "uncapped").then_some(ms(100));
    let stock = PropagateDeadlineLayer.target("stock").max_timeout(cap).layer(stock);
    drop(stock.oneshot(Request::new(Body::empty())).await);
    match fault.as_str() {
        "slow" | "abandoned" => tokio::time::sleep(ms(1000)).await,
        "stuck" => drop(shield(ms(3_600_000), pending::<()>()).await),
        _ => {}
    }
}

impl Scenario {
    /// Serves the traffic, and returns each series with one sample for each minute.
    fn export(&self) -> BTreeMap<String, Vec<String>> {
        exporting(async |exporter| {
            let layer = DeadlineLayer.mode(self.mode).max_handed_off(1).tracker(Tracker::new());
            let router = Router::new().route("/work/{fault}", get(handler)).layer(layer);
            let mut all = BTreeMap::new();
            for minute in 0..MINUTES {
                for n in 0..self.requests_a_minute {
                    let fault = if (self.is_faulty)(minute, n) { self.fault } else { "none" };
                    let budget = if fault == "spent" { "0m" } else { "500m" };
                    let patience = ms(if fault == "abandoned" { 10 } else { 5000 });
                    let request =
                        Request::get(format!("/work/{fault}")).header("grpc-timeout", budget);
                    let response = router.clone().oneshot(request.body(Body::empty()).unwrap());
                    let response = tokio::time::timeout(patience, response).await;
                    assert_eq!(response.is_err(), fault == "abandoned");
                }
                for (series, value) in scrape(&exporter) {
                    // promtool reads `_` as a scrape that did not have this series.
                    all.entry(series).or_insert_with(|| vec!["_".to_owned(); minute]).push(value);
                }
            }
            all
        })
    }

    /// A test for promtool, of every alert that fires at any time.
    fn to_test(&self) -> Value {
        let series = self.export().into_iter();
        let series =
            series.map(|(series, values)| json!({ "series": series, "values": values.join(" ") }));
        let fired = self
            .alert
            .map(|name| json!({ "labels": format!("{{alertname={name:?}}}"), "value": 1 }));
        json!({
            "name": self.name,
            "interval": "1m",
            "input_series": Vec::from_iter(series),
            "promql_expr_test": [{
                "expr": r#"count by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))"#,
                "eval_time": format!("{}m", MINUTES - 1),
                "exp_samples": fired.as_slice(),
            }],
        })
    }
}

#[test]
#[ignore = "it needs promtool: run interop-tests/alerts"]
fn each_alert_fires_in_its_own_incident_and_in_no_other() {
    let promtool = env::var_os("PROMTOOL").expect("PROMTOOL is the path of promtool");
    let rules = Path::new(env!("CARGO_MANIFEST_DIR")).join("../alerts/tower-deadline.yml");
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("alerts.json");
    for scenario in &SCENARIOS {
        // JSON is YAML too.
        let test = json!({ "rule_files": [rules], "tests": [scenario.to_test()] });
        fs::write(&file, test.to_string()).unwrap();
        let output = Command::new(&promtool).args(["test", "rules"]).arg(&file).output().unwrap();
        assert!(output.status.success(), "{}: {output:?}", scenario.name);
    }
}
