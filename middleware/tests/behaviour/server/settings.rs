//! The server layer's settings.

use std::{future::pending, panic::AssertUnwindSafe, time::Duration};

use http::{Response, StatusCode};
use tower::Layer;
use tower_deadline::{DeadlineLayer, Tracker, shield};

use crate::support::*;

async fn get_budget(layer: &DeadlineLayer, path: &str, headers: &[(&str, &str)]) -> String {
    let mut request = make_request(headers);
    *request.uri_mut() = path.parse().unwrap();
    let seen = |_| async { Response::new(make_full_body(format!("{:?}", get_remaining_budget()))) };
    read_text(serve_request(layer.clone(), request, seen).await).await
}

#[tokio::test(start_paused = true)]
async fn default_max_and_reserve_apply() {
    let layer = DeadlineLayer.default_timeout(secs(5)).max_timeout(secs(10)).reserve(secs(1));
    assert_eq!(get_budget(&DeadlineLayer, "/", &[]).await, "None");
    assert_eq!(get_budget(&layer, "/", &[]).await, "Some(4s)");
    assert_eq!(get_budget(&layer, "/", &[("grpc-timeout", "8S")]).await, "Some(7s)");
    assert_eq!(get_budget(&layer, "/", &[("grpc-timeout", "1H")]).await, "Some(9s)");
    assert_eq!(
        serve_request(layer, make_request_with_timeout("1S"), |_| async { make_ok_response() })
            .await
            .status(),
        504
    );
}

#[tokio::test(start_paused = true)]
async fn route_overrides_server_limits() {
    let layer = DeadlineLayer
        .route("/reports/{id}", DeadlineLayer.default_timeout(secs(120)).max_timeout(None))
        .route("/shop.Stock/{method}", DeadlineLayer.max_timeout(secs(2)))
        .route("/shop.Stock/Watch", DeadlineLayer.default_timeout(None).max_timeout(None))
        .default_timeout(secs(30))
        .max_timeout(secs(60));
    assert_eq!(get_budget(&layer, "/other", &[]).await, "Some(30s)");
    assert_eq!(get_budget(&layer, "/reports/7?full", &[]).await, "Some(120s)");
    assert_eq!(get_budget(&layer, "/reports/7", &[("grpc-timeout", "5S")]).await, "Some(5s)");
    assert_eq!(get_budget(&layer, "/shop.Stock/Reserve", &[]).await, "Some(2s)");
    assert_eq!(get_budget(&layer, "/shop.Stock/Watch", &[]).await, "None");
}

#[tokio::test(start_paused = true)]
async fn untrusted_header_is_ignored() {
    let layer =
        DeadlineLayer.default_timeout(secs(5)).trust(|head| head.headers.contains_key("mesh"));
    assert_eq!(
        get_budget(&layer, "/", &[("grpc-timeout", "1H"), ("mesh", "1")]).await,
        "Some(3600s)"
    );
    assert_eq!(get_budget(&layer, "/", &[("grpc-timeout", "1H")]).await, "Some(5s)");
    assert_eq!(get_budget(&layer, "/", &[("grpc-timeout", "junk")]).await, "Some(5s)");
}

#[tokio::test(start_paused = true)]
async fn min_budget_refuses_with_http_status() {
    let layer = DeadlineLayer.min_budget(ms(50)).http_status(StatusCode::REQUEST_TIMEOUT);
    assert_eq!(get_budget(&layer, "/", &[("grpc-timeout", "50m")]).await, "Some(50ms)");
    let response =
        serve_request(layer, make_request_with_timeout("49m"), |_| async { make_ok_response() })
            .await;
    assert_eq!(response.status(), 408);
    assert_eq!(read_text(response).await, "remaining budget 49ms is below min_budget 50ms\n");
}

#[tokio::test(start_paused = true)]
async fn shield_ceiling_applies() {
    let tracker = Tracker::new();
    let layer = DeadlineLayer.shield_ceiling(secs(2)).tracker(tracker.clone());
    let response = serve_request(layer, make_request_with_timeout("1S"), |_| async {
        tower_deadline::cancelled().await;
        shield(secs(60), pending()).await.unwrap_or_else(|_| make_ok_response())
    });
    assert_eq!(response.await.status(), 504);
    assert_eq!(measure_time(tracker.drain(secs(99))).await, (Ok(()), secs(2)));
}

#[test]
fn invalid_settings_panic() {
    let capped = || DeadlineLayer.max_timeout(secs(1));
    let cases = [
        (capped().reserve(secs(2)), "reserve (2s) is not below max_timeout (1s)"),
        (capped().default_timeout(secs(2)), "default_timeout (2s) is above max_timeout (1s)"),
        (capped().min_budget(secs(2)), "min_budget (2s) is above max_timeout (1s)"),
        (DeadlineLayer.default_timeout(Duration::ZERO), "default_timeout is zero"),
        (DeadlineLayer.http_status(StatusCode::OK), "http_status (200 OK) is not an error"),
        (DeadlineLayer.max_handed_off(0), "max_handed_off is zero"),
        (capped().route("/a", DeadlineLayer.reserve(secs(2))), "route \"/a\": reserve"),
        (DeadlineLayer.route("shop.Orders/Place", capped()), "a pattern starts with `/`"),
        (DeadlineLayer.route("/users/:id", capped()), "write a parameter as `{name}`"),
        (DeadlineLayer.route("/a", capped()).route("/a", capped()), "conflict"),
    ];
    for (layer, expected) in cases {
        let panic = std::panic::catch_unwind(AssertUnwindSafe(|| layer.layer(()))).unwrap_err();
        let message = panic.downcast::<String>().unwrap();
        assert!(message.contains(expected), "{message}");
    }
}
