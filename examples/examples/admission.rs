//! Twenty requests meet two slots. Those that can finish in time do, and the rest never start.

use std::{collections::BTreeMap, time::Duration};

use axum::{Router, body::Body, routing::get};
use futures_util::future::join_all;
use http::Request;
use tokio::time::sleep;
use tower::ServiceExt;
use tower_deadline::{
    DeadlineLayer,
    admission::{AdmissionLayer, Semaphore},
};

#[tokio::main]
async fn main() {
    let app = Router::new()
        .route("/report", get(|| sleep(Duration::from_millis(40))))
        .layer(AdmissionLayer::concurrency(Semaphore::new(2).max_waiting(14)))
        .layer(DeadlineLayer);

    let request = || Request::get("/report").header("grpc-timeout", "200m").body(Body::empty());
    let calls = (0..20).map(|_| app.clone().oneshot(request().expect("it is well formed")));

    let mut statuses = BTreeMap::new();
    for Ok(response) in join_all(calls).await {
        *statuses.entry(response.status()).or_insert(0) += 1;
    }
    for (status, count) in statuses {
        println!("{count} x {status}");
    }
}
