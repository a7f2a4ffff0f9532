//! Unary gRPC calls.

use std::convert::Infallible;

use futures_util::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep},
};
use tonic::{Code, transport::Channel};
use tower::{
    Layer, ServiceBuilder, ServiceExt,
    layer::{layer_fn, util::Identity},
    service_fn,
};
use tower_deadline::{
    Cancelled, DeadlineInterceptor, DeadlineLayer, Origin, PropagateDeadlineLayer, shield,
    with_deadline,
};
use tower_deadline_interop::{
    Journal, PATIENCE, Served, TestProbe, channel, layered_client, ms, serve_tonic,
};
use tower_deadline_proto::probe::probe_client::ProbeClient;

use crate::{FOREVER_MS, waiting, within};

async fn expired_of_a_thousand(server: &Served) -> usize {
    let client = layered_client(server).await;
    let call = |index: u64| {
        let mut client = client.clone();
        with_deadline(ms(20 + index % 20), async move { client.unary(waiting(FOREVER_MS)).await })
    };
    let results = stream::iter(0..1000).map(call).buffer_unordered(16);
    results
        .filter(|it| std::future::ready(it.as_ref().unwrap_err().code() == Code::DeadlineExceeded))
        .count()
        .await
}

#[tokio::test(flavor = "multi_thread")]
async fn every_expired_call_is_deadline_exceeded_from_a_layered_server() {
    assert_eq!(
        expired_of_a_thousand(&serve_tonic(DeadlineLayer, TestProbe::default()).await).await,
        1000
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn every_expired_call_is_deadline_exceeded_from_a_stock_server() {
    assert_eq!(
        expired_of_a_thousand(&serve_tonic(Identity::new(), TestProbe::default()).await).await,
        1000
    );
}

/// The status that a client with no timer of its own hears.
async fn status_on_the_wire(server: &Served, budget: &str) -> (String, String) {
    let client = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new())
        .http2_only(true)
        .build_http::<axum::body::Body>();
    let request = http::Request::post(server.url("/probe.Probe/Unary"))
        .header("content-type", "application/grpc")
        .header("grpc-timeout", budget)
        .body(crate::grpc_web::framed(&waiting(FOREVER_MS)).into());
    let response = client.request(request.unwrap()).await.unwrap();
    let header = |name| response.headers()[name].to_str().unwrap().to_owned();
    (header("grpc-status"), header("grpc-message"))
}

#[tokio::test]
async fn the_layer_answers_before_tonics_own_timer_which_says_cancelled() {
    let stock = serve_tonic(Identity::new(), TestProbe::default()).await;
    assert_eq!(status_on_the_wire(&stock, "50m").await, ("1".into(), "Timeout%20expired".into()));

    let layered = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    assert_eq!(status_on_the_wire(&layered, "500m").await.0, "4");
    let (status, message) = status_on_the_wire(&layered, "500ms").await;
    assert!(status == "13" && message.ends_with("such as 500m"), "{status} {message}");
}

#[tokio::test]
async fn a_channels_own_timeout_is_a_local_deadline() {
    let server = serve_tonic(Identity::new(), TestProbe::default()).await;
    let channel = Channel::from_shared(server.url("")).unwrap().timeout(ms(50)).connect_lazy();
    let mut client = ProbeClient::new(PropagateDeadlineLayer.layer(channel));
    let status = client.unary(waiting(FOREVER_MS)).await.unwrap_err();
    assert_eq!(status.code(), Code::DeadlineExceeded);
    assert_eq!(Cancelled::find(&status).unwrap().origin(), Some(Origin::Local));
}

#[tokio::test]
async fn connecting_counts_against_the_budget() {
    let server = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    let address = server.address;
    let slow_connector = service_fn(move |_| async move {
        sleep(PATIENCE).await;
        TcpStream::connect(address).await.map(TokioIo::new)
    });
    let channel =
        Channel::from_shared(server.url("")).unwrap().connect_with_connector_lazy(slow_connector);
    let mut client = ProbeClient::new(PropagateDeadlineLayer.layer(channel));
    let start = Instant::now();
    assert_eq!(
        client.unary(within(100, waiting(0))).await.unwrap_err().code(),
        Code::DeadlineExceeded
    );
    assert!(start.elapsed() < PATIENCE / 2);
}

/// A hop that spends 10 ms and passes the call on, with no header of its own.
async fn relay_to(next: &Served) -> Served {
    let client = PropagateDeadlineLayer.layer(channel(next).await);
    let relay = service_fn(move |mut request: http::Request<tonic::body::Body>| {
        let client = client.clone();
        async move {
            request.headers_mut().remove("grpc-timeout");
            sleep(ms(10)).await;
            client.oneshot(request).await
        }
    });
    let layers = ServiceBuilder::new().layer(DeadlineLayer).layer(layer_fn(move |_| relay.clone()));
    serve_tonic(layers.into_inner(), TestProbe::default()).await
}

#[tokio::test]
async fn the_last_of_three_hops_never_receives_more_than_the_first_had_left() {
    let last = TestProbe::default();
    let third = serve_tonic(DeadlineLayer, last.clone()).await;
    let second = relay_to(&third).await;
    let first = relay_to(&second).await;
    let mut client = layered_client(&first).await;
    for budget_ms in (5..25).map(|seconds| seconds * 1000) {
        let reply = client.unary(within(budget_ms, waiting(0))).await.unwrap().into_inner();
        assert!(reply.budget_us.unwrap() <= (budget_ms - 20) * 1000, "{reply:?} of {budget_ms}");
    }
    let status = client.unary(within(1500, waiting(FOREVER_MS))).await.unwrap_err();
    assert_eq!(
        (status.code(), last.journal.next().await.as_str()),
        (Code::DeadlineExceeded, "deadline")
    );
}

#[tokio::test]
async fn the_interceptor_stamps_a_stock_channel() {
    let server = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    let mut client = ProbeClient::with_interceptor(channel(&server).await, DeadlineInterceptor);
    let reply = with_deadline(PATIENCE, client.unary(waiting(0))).await.unwrap().into_inner();
    assert!((1..=PATIENCE.as_micros() as u64).contains(&reply.budget_us.unwrap()));
    assert_eq!(client.unary(waiting(0)).await.unwrap().into_inner().budget_us, None);
}

#[tokio::test]
async fn a_shielded_commit_finishes_after_expiry_and_after_a_hang_up() {
    let (journal, go_on) = (Journal::default(), Journal::default());
    let commit = service_fn({
        let (journal, go_on) = (journal.clone(), go_on.clone());
        move |_| {
            let (journal, go_on) = (journal.clone(), go_on.clone());
            async move {
                journal.note("began");
                let committed = shield(PATIENCE, async move { go_on.next().await });
                let (committed, _) = tokio::join!(committed, async {
                    journal.note(tower_deadline::cancelled().await.cause());
                });
                journal.note(committed.unwrap());
                Ok::<_, Infallible>(http::Response::new(tonic::body::Body::empty()))
            }
        }
    });
    let layers =
        ServiceBuilder::new().layer(DeadlineLayer).layer(layer_fn(move |_| commit.clone()));
    let server = serve_tonic(layers.into_inner(), TestProbe::default()).await;
    let mut client = layered_client(&server).await;

    let status = client.unary(within(500, waiting(0))).await.unwrap_err();
    assert_eq!(status.code(), Code::DeadlineExceeded);
    assert_eq!([journal.next().await, journal.next().await], ["began", "deadline"]);
    go_on.note("committed");
    assert_eq!(journal.next().await, "committed");

    tokio::select! {
        _ = client.unary(within(FOREVER_MS, waiting(0))) => unreachable!(),
        began = journal.next() => assert_eq!(began, "began"),
    }
    assert_eq!(journal.next().await, "caller_gone");
    go_on.note("committed");
    assert_eq!(journal.next().await, "committed");
}
