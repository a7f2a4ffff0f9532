//! A gradual rollout: one route goes from observing to enforcing by reloads, with no restart.

use std::{error::Error, time::Duration};

use axum::{Router, body::Body, routing::get};
use tower::ServiceExt;
use tower_deadline::{DeadlineLayer, config::Mode, report::RequestReport};

async fn slow() {
    tokio::time::sleep(Duration::from_millis(200)).await;
}

fn print_expiry(report: &RequestReport) {
    if report.is_expired() {
        println!("  {} ran out of time, in mode {}", report.route, report.mode.as_str());
    }
}

/// With the `serde` feature, these can come from a file.
fn settings(search: Mode) -> DeadlineLayer {
    DeadlineLayer
        .default_timeout(Duration::from_millis(100))
        .mode(Mode::Observe)
        .route("/search", DeadlineLayer.mode(search))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (layer, reload) = settings(Mode::Observe).on_report(print_expiry).reloadable();
    let router =
        Router::new().route("/search", get(slow)).route("/checkout", get(slow)).layer(layer);

    // Every call reports an expiry, but only the last one to /search is stopped by it.
    for mode in [Mode::Observe, Mode::Signal, Mode::Enforce] {
        reload.set(settings(mode))?;
        println!("/search is in mode {}", mode.as_str());
        for path in ["/search", "/checkout"] {
            let request = http::Request::get(path).body(Body::empty())?;
            println!("  {path} answered {}", router.clone().oneshot(request).await?.status());
        }
    }
    Ok(())
}
