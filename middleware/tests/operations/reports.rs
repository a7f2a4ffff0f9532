//! What each layer's `on_report` is told, and how routes are named there.

use std::collections::BTreeSet;

use axum::{Router, response::IntoResponse, routing::post};
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{
    Cause, DeadlineLayer, Origin, PropagateDeadlineLayer, Tracker,
    report::{Outcome, Phase},
    shield, with_deadline,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_request_is_reported_with_its_route_its_limit_and_what_was_left() {
    let slow = DeadlineLayer.default_timeout(ms(1500)).label("slow");
    let (layer, reports) = reported(DeadlineLayer.reserve(ms(10)).route("/users/{id}", slow));
    let server = server(layer, take_a_second);

    send(&server, "/users/7", &[]).await;
    let report = reports.take_one();
    assert_eq!((report.route, report.label), ("/users/{id}", Some("slow")));
    assert_eq!((report.budget, report.remaining), (Some(ms(1500)), Some(ms(500))));
    assert_eq!((report.origin, report.is_expired()), (Some(Origin::Default), false));

    send(&server, "/unknown", &[]).await;
    let report = reports.take_one();
    assert_eq!((report.route, report.budget), ("other", None));

    send(&server, "/", &[("grpc-timeout", "0m")]).await;
    let cancellation = reports.take_one().cancellation.unwrap();
    assert_eq!((cancellation.phase, cancellation.outcome), (Phase::Arrival, Outcome::Refused));

    assert!(tokio::time::timeout(ms(10), send(&server, "/", &[])).await.is_err());
    sleep(ms(1)).await;
    assert_eq!(reports.take_one().cancellation.unwrap().error.cause(), Cause::CALLER_GONE);
}

#[tokio::test(start_paused = true)]
async fn a_shielded_request_is_reported_once_when_its_work_has_ended() {
    let tracker = Tracker::new();
    let (layer, reports) = reported(DeadlineLayer.tracker(tracker.clone()));
    let server = server(layer, |request| shield(ms(5000), take_a_second(request)));
    assert_eq!(send(&server, "/", &[("grpc-timeout", "100m")]).await.status(), 504);
    assert!(reports.take().is_empty());

    tracker.drain(ms(5000)).await.unwrap();
    let cancellation = reports.take_one().cancellation.unwrap();
    assert_eq!((cancellation.outcome, cancellation.cleanup), (Outcome::LateOk, ms(900)));
}

#[tokio::test(start_paused = true)]
async fn an_outgoing_call_is_reported_with_its_target_and_whose_limit_ran_out() {
    let users = PropagateDeadlineLayer.max_timeout(ms(100)).label("users");
    let (client, reports) = reported_client(PropagateDeadlineLayer.route("/users/{id}", users));
    let backend = server(DeadlineLayer, take_a_second);

    call(&client, &backend, "http://accounts.test/users/7", &[]).await.unwrap_err();
    let report = reports.take_one();
    assert_eq!((report.target, report.route), ("accounts.test", "/users/{id}"));
    assert_eq!((report.label, report.budget), (Some("users"), Some(ms(100))));
    assert_eq!(report.error.unwrap().origin(), Some(Origin::Local));

    let gateway = server(DeadlineLayer, move |_| {
        let (client, backend) = (client.clone(), backend.clone());
        async move { drop(call(&client, &backend, "/shop.Stock/Reserve", &[GRPC]).await) }
    });
    for (sent, origin) in [("100m", Some(Origin::Caller)), ("2S", None)] {
        send(&gateway, "/", &[("grpc-timeout", sent)]).await;
        let report = reports.take_one();
        assert_eq!((report.target, report.route), ("shop.Stock", "/shop.Stock/Reserve"));
        assert_eq!(
            (report.has_deadline, report.error.map(|it| it.origin().unwrap())),
            (true, origin)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_outgoing_stream_is_reported_when_it_ends() {
    let (client, reports) = reported_client(PropagateDeadlineLayer);
    let backend = server(DeadlineLayer, stream_for_a_second);
    for (budget, cause) in [(250, Some(Cause::DEADLINE)), (2000, None)] {
        let response = with_deadline(ms(budget), async {
            let response = call(&client, &backend, "/", &[]).await.unwrap();
            assert!(reports.take().is_empty());
            response.into_body().collect().await
        });
        assert_eq!(response.await.is_ok(), cause.is_none());
        assert_eq!(reports.take_one().error.map(|it| it.cause()), cause);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_dropped_unanswered_is_not_reported_as_in_time() {
    let (client, reports) = reported_client(PropagateDeadlineLayer.max_timeout(ms(5000)));
    let backend = server(DeadlineLayer, take_a_second);
    assert!(tokio::time::timeout(ms(10), call(&client, &backend, "/", &[])).await.is_err());
    assert_eq!(reports.take_one().error.unwrap().cause(), Cause::REQUESTED);

    let down = service_fn(async |_: Request| Err::<Response, _>("connection refused"));
    client.layer(down).oneshot(request("/", &[])).await.unwrap_err();
    assert_eq!(reports.take_one().error, None);
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_distinct_paths_add_no_route() {
    let (layer, reports) = reported(DeadlineLayer);
    let unimplemented = async |request: Request| match request.uri().path() {
        "/shop.Stock/Reserve" => ([GRPC], "").into_response(),
        _ if request.headers().contains_key(GRPC.0) => tonic::Status::unimplemented("").into_http(),
        _ => StatusCode::OK.into_response(),
    };
    let router =
        Router::new().route("/users/{id}", post(async || ())).fallback(unimplemented).layer(layer);
    let ask = async |path: &str, headers: Headers<'_>| {
        router.clone().oneshot(request(path, headers)).await
    };

    for n in 0..2500 {
        ask(&format!("/users/{n}"), &[]).await.unwrap();
        ask(&format!("/users/grpc-{n}"), &[GRPC]).await.unwrap();
        ask(&format!("/pages/{n}"), &[]).await.unwrap();
        ask(&format!("/shop.Stock/Method{n}"), &[GRPC]).await.unwrap();
    }
    ask("/shop.Stock/Reserve", &[GRPC]).await.unwrap();
    let routes: BTreeSet<_> = reports.take().iter().map(|report| report.route).collect();
    assert_eq!(routes, ["/shop.Stock/Reserve", "/users/{id}", "other"].into());
}
