//! Replacing a layer's settings while it serves.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use tokio::time::sleep;
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, Tracker};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_request_in_flight_keeps_the_settings_that_it_started_with() {
    let (strict, lax) =
        (r#"{ "max_timeout": "500ms", "http_status": 408 }"#, r#"{ "mode": "observe" }"#);
    let (expired, served) = ((408, ms(500)), (200, ms(1000)));
    for (old, new, expected) in [(strict, lax, (expired, served)), (lax, strict, (served, expired))]
    {
        let (layer, reload) = parse::<DeadlineLayer>(old).reloadable();
        let server = server(layer, take_a_second);
        let ask = || timed(async { send(&server, "/", &[]).await.status().as_u16() });
        let later = async {
            sleep(ms(10)).await;
            reload.set(parse(new)).unwrap();
            ask().await
        };
        assert_eq!(tokio::join!(ask(), later), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outgoing_call_in_flight_keeps_the_settings_that_it_started_with() {
    let (strict, lax) = (r#"{ "max_timeout": "500ms" }"#, "{}");
    let (expired, served) = ((false, ms(500)), (true, ms(1000)));
    let server = server(DeadlineLayer, take_a_second);
    for (old, new, expected) in [(strict, lax, (expired, served)), (lax, strict, (served, expired))]
    {
        let (layer, reload) = parse::<PropagateDeadlineLayer>(old).reloadable();
        let ask = || timed(async { call(&layer, &server, "/", &[]).await.is_ok() });
        let later = async {
            sleep(ms(10)).await;
            reload.set(parse(new)).unwrap();
            ask().await
        };
        assert_eq!(tokio::join!(ask(), later), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_reload_changes_nothing() {
    let (layer, reload) = DeadlineLayer.default_timeout(ms(500)).reloadable();
    let bad = DeadlineLayer.max_timeout(ms(50)).route("/a", DeadlineLayer.reserve(ms(60)));
    let error = reload.set(bad.trust(|_| false)).unwrap_err().to_string();
    assert_eq!(error, r#"route "/a": reserve (60ms) is not below max_timeout (50ms)"#);
    assert_eq!(budget(&layer, "/", &[]).await, "Some(500ms)");

    reload.set(parse("{}")).unwrap();
    assert_eq!(budget(&layer, "/", &[]).await, "None");
    assert_eq!(budget(&layer, "/", &[("grpc-timeout", "1S")]).await, "Some(1s)");
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_what_only_code_can_set() {
    let (tracker, sent) = (Tracker::new(), [("grpc-timeout", "9S")]);
    let public = DeadlineLayer.trust(|_| false).default_timeout(ms(100));
    let (layer, reports) =
        reported(DeadlineLayer.tracker(tracker.clone()).route("/public", public));
    let (layer, reload) = layer.reloadable();

    for (file, on_public) in [
        (r#"{ "default_timeout": "1s" }"#, "Some(1s)"),
        (r#"{ "routes": { "/public": { "default_timeout": "2s" } } }"#, "Some(2s)"),
        ("{}", "None"),
    ] {
        reload.set(parse(file)).unwrap();
        assert_eq!(budget(&layer, "/public", &sent).await, on_public);
        assert_eq!(budget(&layer, "/", &sent).await, "Some(9s)");
        assert_eq!(reports.take().len(), 2);
    }
    tracker.shutdown();
    assert_eq!(send(&server(layer, tell_budget), "/", &[]).await.status(), 503);

    let (client, reports) = reported_client(PropagateDeadlineLayer);
    let (client, reload) = client.reloadable();
    reload.set(parse(r#"{ "target": "stock", "max_timeout": "1s" }"#)).unwrap();
    assert_eq!(stamp(&client, "/").await, "Some(1s)");
    assert_eq!(reports.take_one().target, "stock");
}

#[tokio::test(start_paused = true)]
async fn a_file_does_not_undo_trust_that_an_earlier_reload_set() {
    let (layer, reload) = DeadlineLayer.reloadable();
    reload.set(DeadlineLayer.trust(|_| false)).unwrap();
    reload.set(parse("{}")).unwrap();
    assert_eq!(budget(&layer, "/", &[("grpc-timeout", "9S")]).await, "None");
}

#[test]
fn replaced_settings_are_freed() {
    let (held, (_layer, reload)) = (Arc::new(true), DeadlineLayer.reloadable());
    for held in vec![held.clone(); 100] {
        reload.set(DeadlineLayer.trust(move |_| *held)).unwrap();
    }
    assert_eq!(Arc::strong_count(&held), 2);
}

#[test]
fn a_layer_that_its_handle_would_not_reach_cannot_be_made() {
    let (server, client) =
        (|| DeadlineLayer.reloadable().0, || PropagateDeadlineLayer.reloadable().0);
    let mistakes: [&dyn Fn(); 5] = [
        &|| drop(server().label("late")),
        &|| drop(server().reloadable()),
        &|| drop(DeadlineLayer.route("/a", server())),
        &|| drop(client().label("late")),
        &|| drop(PropagateDeadlineLayer.route("/a", client())),
    ];
    for mistake in mistakes {
        let panic = catch_unwind(AssertUnwindSafe(mistake)).unwrap_err();
        assert!(panic.downcast::<&str>().unwrap().contains("call `reloadable` last"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_from_a_file_does_not_change_which_paths_are_trusted() {
    let headers = [("grpc-timeout", "9S")];
    // The file's pattern is more specific, equivalent, less specific, or only overlaps.
    for (untrusted_pattern, file_pattern) in [
        ("/public/{*path}", "/public/search"),
        ("/public/{*path}", "/public/{*rest}"),
        ("/public/{*path}", "/{*path}"),
        ("/{section}/search", "/public/{page}"),
    ] {
        let (layer, reload) =
            DeadlineLayer.route(untrusted_pattern, DeadlineLayer.trust(|_| false)).reloadable();
        let file =
            format!(r#"{{ "routes": {{ "{file_pattern}": {{ "default_timeout": "2s" }} }} }}"#);
        for (file, expected) in [(&*file, "Some(2s)"), ("{}", "None"), (&file, "Some(2s)")] {
            reload.set(parse(file)).unwrap();
            assert_eq!(budget(&layer, "/public/search", &headers).await, expected, "{file}");
            assert_eq!(budget(&layer, "/private/list", &headers).await, "Some(9s)", "{file}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_callback_comes_from_the_most_specific_route_that_sets_it() {
    let (tracker, headers) = (Tracker::new(), [("grpc-timeout", "9S")]);
    let (reported_route, reports) = reported(DeadlineLayer);
    let layer = parse::<DeadlineLayer>(
        r#"{ "routes": { "/public/a/search": { "default_timeout": "2s" } } }"#,
    )
    .route("/public/{*path}", DeadlineLayer.trust(|_| false).tracker(tracker.clone()))
    .route("/public/a/{*path}", reported_route)
    .route("/public/mesh", DeadlineLayer.trust(|_| true));
    assert_eq!(budget(&layer, "/public/a/search", &headers).await, "Some(2s)");
    assert_eq!(budget(&layer, "/public/mesh", &headers).await, "Some(9s)");
    assert_eq!(reports.take_one().route, "/public/a/search");
    tracker.shutdown();
    assert_eq!(send(&server(layer, tell_budget), "/public/a/search", &[]).await.status(), 503);
}

#[tokio::test(start_paused = true)]
async fn a_reload_to_a_share_of_a_tenth_fails_a_tenth_of_slow_requests() {
    fastrand::seed(7);
    let (layer, reload) = DeadlineLayer.observe_only(true).reloadable();
    reload
        .set(parse(r#"{ "default_timeout": "250ms", "mode": "enforce", "share": 0.1 }"#))
        .unwrap();
    let gateway = relay(layer, server(DeadlineLayer, take_a_second));
    let mut failure_count = 0;
    for _ in 0..500 {
        failure_count += u32::from(send(&gateway, "/", &[HTTP]).await.status() != 200);
    }
    assert!((25..=75).contains(&failure_count), "{failure_count}");
}
