//! Callers cannot add series without bound, even at a proxy that passes on any gRPC method.

use std::convert::Infallible;

use axum::{Router, body::Body, extract::Request, response::Response, routing::post};
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer};

use crate::{exporting, scrape};

async fn forward(request: Request) -> Response {
    let backend = service_fn(async |_: Request| {
        let response = Response::builder().header("content-type", "application/grpc");
        Ok::<_, Infallible>(response.body(Body::empty()).unwrap())
    });
    PropagateDeadlineLayer.layer(backend).oneshot(request).await.unwrap().map(Body::new)
}

#[test]
fn ten_thousand_distinct_paths_leave_the_series_bounded() {
    exporting(async |exporter| {
        let router = Router::new().route("/users/{id}", post(async || ()));
        let router = router.fallback(forward).layer(DeadlineLayer);
        let mut counts = Vec::new();
        for paths in [0..1000, 1000..10_000] {
            for n in paths {
                let request = Request::post(format!("/shop.Service{n}/Method"));
                let request = request.header("content-type", "application/grpc");
                router.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
            }
            counts.push(scrape(&exporter).len());
        }
        // Each layer has one counter for each of 512 methods, and one for all others.
        assert_eq!(counts, [2 * 513; 2]);

        router.oneshot(Request::post("/users/7").body(Body::empty()).unwrap()).await.unwrap();
        assert!(exporter.render().contains(r#"deadline_route="/users/{id}""#));
    });
}
