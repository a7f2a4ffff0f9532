//! Reads the budget that Envoy sends, and tells Envoy what is left on the way out.

use std::{error::Error, time::Duration};

use axum::{Router, body::Body, http::HeaderMap, routing::get};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::ServiceExt;
use tower_deadline::{DeadlineLayer, Layer, PropagateDeadlineLayer, TimeoutHeader};
use tower_deadline_examples::serve;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // Stands in for the sidecar's outbound listener.
    let show =
        async |headers: HeaderMap| format!("{:?}", headers["x-envoy-upstream-rq-timeout-ms"]);
    let sidecar = serve(Router::new().route("/", get(show))).await?;

    let http = Client::builder(TokioExecutor::new()).build_http();
    let client = PropagateDeadlineLayer.header(TimeoutHeader::envoy()).layer(http.clone());
    let handler = async move || {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let request = Request::get(sidecar).body(Body::empty()).expect("a valid URL");
        let response = client.oneshot(request).await.map_err(|_| StatusCode::BAD_GATEWAY)?;
        Ok::<_, StatusCode>(response.map(Body::new))
    };
    let layer = DeadlineLayer.header(TimeoutHeader::envoy());
    let service = serve(Router::new().route("/", get(handler)).layer(layer)).await?;

    let request = Request::get(service).header("x-envoy-expected-rq-timeout-ms", "1000");
    let stamped = http.request(request.body(Body::empty())?).await?.collect().await?.to_bytes();
    println!(
        "Envoy gave 1000 ms, and the next hop was given {}",
        String::from_utf8_lossy(&stamped)
    );
    Ok(())
}
