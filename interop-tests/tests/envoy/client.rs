//! The client's preset, calling through the proxy.

use std::{convert::Infallible, error::Error, future::pending};

use axum::{Router, body::Body, routing::get};
use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use tonic::{Code, Status};
use tower::{Layer, ServiceExt, layer::util::Identity};
use tower_deadline::{Cancelled, Cause, Deadline, DeadlineLayer, with_deadline};
use tower_deadline_interop::{
    PATIENCE, Served, TestProbe, hyper_client, layered_client, ms, serve_axum, serve_tonic,
};

use crate::{
    FOREVER_MS, client_preset, fetch, make_slow_body, preset_client, server_preset,
    stand_in::{StandIn, TIMED_OUT},
    task,
};

const INTERNAL: StandIn = StandIn { callers_are_internal: true, ..StandIn::DEFAULT };
/// A busy machine only delays this timer, and then the caller's own gives the same result.
const JUST_BEFORE_THE_CALLER: StandIn = StandIn { timer_lead: ms(25), ..INTERNAL };

async fn stock_grpc_server() -> Served {
    serve_tonic(Identity::new(), TestProbe::default()).await
}

async fn silent_http_server() -> Served {
    serve_axum(Router::new().route("/", get(pending::<()>))).await
}

#[track_caller]
fn assert_expired(error: &(dyn Error + 'static)) {
    let cause = Cancelled::find(error).map(|cancelled| cancelled.cause());
    assert_eq!(cause, Some(Cause::DEADLINE), "{error:?}");
}

#[track_caller]
fn assert_deadline_exceeded(status: &Status) {
    assert_eq!(status.code(), Code::DeadlineExceeded, "{status:?}");
    assert_expired(status);
}

#[tokio::test]
async fn an_http_budget_reaches_the_next_hop_whether_or_not_the_caller_is_internal() {
    let budget = async || Deadline::current().unwrap().remaining().as_millis().to_string();
    let server = serve_axum(Router::new().route("/", get(budget)).layer(server_preset())).await;
    for settings in [INTERNAL, StandIn::DEFAULT] {
        let proxy = settings.in_front_of(&server).await;
        let response = with_deadline(ms(8000), fetch(&proxy)).await.unwrap();
        let seen_ms: u64 = response.body().parse().unwrap();
        assert!((4000..=8000).contains(&seen_ms), "{seen_ms} ms");
    }
}

#[tokio::test]
async fn a_grpc_budget_reaches_the_next_hop_whether_or_not_the_caller_is_internal() {
    let server = serve_tonic(server_preset(), TestProbe::default()).await;
    for settings in [INTERNAL, StandIn::DEFAULT] {
        let proxy = settings.in_front_of(&server).await;
        let mut client = preset_client(&proxy).await;
        let reply = with_deadline(ms(8000), client.unary(task(1, 0))).await.unwrap();
        let seen_ms = reply.into_inner().budget_us.unwrap() / 1000;
        assert!((4000..=8000).contains(&seen_ms), "{seen_ms} ms");
    }
}

#[tokio::test]
async fn unavailable_from_the_proxys_timer_just_before_the_deadline_is_an_expiry() {
    let server = stock_grpc_server().await;
    let proxy = JUST_BEFORE_THE_CALLER.in_front_of(&server).await;
    let mut client = preset_client(&proxy).await;
    let answer = with_deadline(ms(1000), client.unary(task(1, FOREVER_MS))).await;
    assert_deadline_exceeded(&answer.unwrap_err());
}

#[tokio::test]
async fn a_504_from_the_proxys_timer_just_before_the_deadline_is_an_expiry() {
    let server = silent_http_server().await;
    let proxy = JUST_BEFORE_THE_CALLER.in_front_of(&server).await;
    assert_expired(&*with_deadline(ms(1000), fetch(&proxy)).await.unwrap_err());
}

#[tokio::test]
async fn a_grpc_stream_that_the_proxy_resets_just_before_the_deadline_is_an_expiry() {
    let server = stock_grpc_server().await;
    let proxy = JUST_BEFORE_THE_CALLER.in_front_of(&server).await;
    let mut client = preset_client(&proxy).await;
    let download =
        async { client.download(task(1, FOREVER_MS)).await?.into_inner().message().await };
    assert_deadline_exceeded(&with_deadline(ms(1000), download).await.unwrap_err());
}

#[tokio::test]
async fn an_http_body_that_the_proxy_cuts_just_before_the_deadline_is_an_expiry() {
    let stall = async || {
        Body::from_stream(stream::iter([Ok::<_, Infallible>("start")]).chain(stream::pending()))
    };
    let server = serve_axum(Router::new().route("/", get(stall))).await;
    let proxy = JUST_BEFORE_THE_CALLER.in_front_of(&server).await;
    assert_expired(&*with_deadline(ms(1000), fetch(&proxy)).await.unwrap_err());
}

#[tokio::test]
async fn a_timeout_of_the_proxy_long_before_the_deadline_is_left_as_it_came() {
    let settings = StandIn { route_timeout: ms(200), ..StandIn::DEFAULT };

    let server = stock_grpc_server().await;
    let proxy = settings.in_front_of(&server).await;
    let mut client = preset_client(&proxy).await;
    let status = with_deadline(PATIENCE, client.unary(task(1, FOREVER_MS))).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unavailable, TIMED_OUT));
    assert_eq!(Cancelled::find(&status), None);

    let server = silent_http_server().await;
    let proxy = settings.in_front_of(&server).await;
    let response = with_deadline(PATIENCE, fetch(&proxy)).await.unwrap();
    assert_eq!(response.status(), StatusCode::GATEWAY_TIMEOUT);
    assert_eq!(response.body(), TIMED_OUT);
}

#[tokio::test]
async fn the_preset_lengthens_a_routes_timeout_for_an_internal_caller() {
    let server = stock_grpc_server().await;
    let proxy = StandIn { route_timeout: ms(300), ..INTERNAL }.in_front_of(&server).await;

    let mut without_preset = layered_client(&proxy).await;
    let answer = with_deadline(PATIENCE, without_preset.unary(task(1, FOREVER_MS))).await;
    assert_eq!(answer.unwrap_err().message(), TIMED_OUT);

    let mut with_preset = preset_client(&proxy).await;
    with_deadline(PATIENCE, with_preset.unary(task(1, 1000))).await.unwrap();
}

#[tokio::test]
async fn relayed_stream_outlives_default_timeout() {
    let read_relayed = async |upstream: Router, relay_layer: DeadlineLayer| {
        let server = serve_axum(upstream).await;
        let proxy = INTERNAL.in_front_of(&server).await;
        let url = proxy.url("/");
        let relay = move || {
            let request = Request::get(&url).body(Body::empty()).unwrap();
            let call = client_preset().layer(hyper_client()).oneshot(request);
            futures_util::FutureExt::map(call, |response| response.unwrap().map(Body::new))
        };
        let relay = serve_axum(Router::new().route("/", get(relay)).layer(relay_layer)).await;
        fetch(&relay).await.ok().map(http::Response::into_body)
    };
    let upstream = Router::new().route("/", get(async || make_slow_body()));
    let with_default = DeadlineLayer.default_timeout(ms(1500));
    let bodies = tokio::join!(
        read_relayed(upstream.clone(), DeadlineLayer),
        read_relayed(upstream.clone(), with_default.clone()),
        read_relayed(upstream.layer(server_preset()), with_default),
    );
    let expected = Some("01234".to_owned());
    assert_eq!(bodies, (expected.clone(), expected.clone(), expected));
}
