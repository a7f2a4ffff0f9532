//! Graceful shutdown: report draining, stop accepting, wait for calls, cancel the rest, and wait for cleanup.

use std::{error::Error, time::Duration};

use axum::{Router, body::Body, routing::get};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::sleep;
use tower_deadline::{DeadlineLayer, detach, shutdown::Shutdown};
use tower_deadline_examples::listen;

async fn export() {
    detach(Duration::from_secs(5), async {
        sleep(Duration::from_millis(600)).await;
        println!("the audit record is written");
    });
    sleep(Duration::from_secs(3600)).await;
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (listener, url) = listen().await?;
    let caller = Client::builder(TokioExecutor::new()).build_http::<Body>().get(url.parse()?);
    let caller = tokio::spawn(async {
        println!("the caller hears {:?}", caller.await.map(|it| it.status()))
    });

    let router = Router::new().route("/", get(export)).layer(DeadlineLayer);
    // A real server starts with `Shutdown::on_signal()?`.
    let shutdown = Shutdown::on(sleep(Duration::from_millis(100)))
        .drain_delay(Duration::from_millis(100))
        .wait_for_calls(Duration::from_millis(200));
    let readiness = shutdown.readiness();
    tokio::spawn(async move {
        readiness.wait_until_draining().await;
        println!("the readiness check fails, and the server still accepts");
    });
    let report =
        shutdown.serve(|stop| axum::serve(listener, router).with_graceful_shutdown(stop)).await?;
    caller.await?;
    println!("{report}");
    Ok(())
}
