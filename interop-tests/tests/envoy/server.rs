//! The server's preset, behind the proxy.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use axum::{
    Router,
    extract::Request,
    middleware::{Next, from_fn},
    routing::{get, post},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status, service::Routes};
use tower::layer::util::Identity;
use tower_deadline::with_deadline;
use tower_deadline_interop::{
    PATIENCE, Served, TestProbe, channel, hyper_client, ms, serve_axum, serve_tonic,
};
use tower_deadline_proto::probe::{Reply, Task, probe_client::ProbeClient};

use crate::{
    FOREVER_MS, fetch, make_slow_body, preset_client, server_preset, stand_in::StandIn, task,
};

const PER_TRY: StandIn = StandIn { per_try_timeout: Some(ms(1500)), ..StandIn::DEFAULT };

/// Downloads with a stock client, which has no timer for a response stream.
async fn download(proxy: &Served, request: tonic::Request<Task>) -> Result<Vec<Reply>, Status> {
    let response = ProbeClient::new(channel(proxy).await).download(request).await?;
    response.into_inner().try_collect().await
}

/// A probe service that never answers its first call, and the count of its calls.
fn hangs_once() -> (Router, Arc<AtomicU32>) {
    let calls = Arc::new(AtomicU32::new(0));
    let counter = calls.clone();
    let hang = from_fn(move |request: Request, next: Next| {
        let is_first = counter.fetch_add(1, Ordering::Relaxed) == 0;
        async move { if is_first { pending().await } else { next.run(request).await } }
    });
    (Routes::from(TestProbe::default()).into_axum_router().layer(hang), calls)
}

#[tokio::test]
async fn a_grpc_download_outlives_the_per_try_timeout_as_on_stock() {
    let count_replies = async |server: Served| {
        let proxy = PER_TRY.in_front_of(&server).await;
        download(&proxy, tonic::Request::new(task(5, 500))).await.unwrap().len()
    };
    let stock = serve_tonic(Identity::new(), TestProbe::default()).await;
    let layered = serve_tonic(server_preset(), TestProbe::default()).await;
    assert_eq!(tokio::join!(count_replies(stock), count_replies(layered)), (5, 5));
}

#[tokio::test]
async fn an_http_download_outlives_the_per_try_timeout_as_on_stock() {
    let read = async |router| {
        let server = serve_axum(router).await;
        fetch(&PER_TRY.in_front_of(&server).await).await.unwrap().into_body()
    };
    let stock = Router::new().route("/", get(async || make_slow_body()));
    let bodies = tokio::join!(read(stock.clone()), read(stock.layer(server_preset())));
    assert_eq!(bodies, ("01234".to_owned(), "01234".to_owned()));
}

#[tokio::test]
async fn the_callers_own_deadline_still_ends_a_download_after_the_per_try_timeout() {
    let server = serve_tonic(server_preset(), TestProbe::default()).await;
    let proxy = PER_TRY.in_front_of(&server).await;
    let mut request = tonic::Request::new(task(1, FOREVER_MS));
    request.set_timeout(ms(2500));
    let began = Instant::now();
    let status = download(&proxy, request).await.unwrap_err();
    assert_eq!(status.code(), Code::DeadlineExceeded, "{status:?}");
    assert!(began.elapsed() >= ms(2400), "cut after {:?}", began.elapsed());
}

#[tokio::test]
async fn a_download_stops_when_the_routes_timeout_resets_it() {
    let probe = TestProbe::default();
    let server = serve_tonic(server_preset(), probe.clone()).await;
    let proxy = StandIn { route_timeout: ms(1500), ..StandIn::DEFAULT }.in_front_of(&server).await;
    let answer =
        timeout(PATIENCE, download(&proxy, tonic::Request::new(task(1, FOREVER_MS)))).await;
    answer.expect("the proxy ends the download").unwrap_err();
    let cause = probe.journal.next().await;
    assert!(["deadline", "caller_gone"].contains(&cause.as_str()), "{cause}");
}

#[tokio::test]
async fn a_try_that_runs_out_within_the_reserve_is_retried_as_on_stock() {
    let count_tries = async |server: Served, calls: Arc<AtomicU32>| {
        let proxy = StandIn { retries: 1, ..PER_TRY }.in_front_of(&server).await;
        ProbeClient::new(channel(&proxy).await).unary(task(1, 0)).await.unwrap();
        calls.load(Ordering::Relaxed)
    };
    let (routes, calls) = hangs_once();
    let stock = count_tries(serve_tonic(Identity::new(), routes).await, calls);
    let (routes, calls) = hangs_once();
    let layered = count_tries(serve_tonic(server_preset().reserve(ms(500)), routes).await, calls);
    assert_eq!(tokio::join!(stock, layered), (2, 2));
}

/// For an internal caller, the same budget comes in both headers.
#[tokio::test]
async fn a_call_whose_own_deadline_runs_out_is_not_retried() {
    for callers_are_internal in [false, true] {
        let (routes, calls) = hangs_once();
        let server = serve_tonic(server_preset().reserve(ms(500)), routes).await;
        let settings = StandIn { callers_are_internal, retries: 1, ..StandIn::DEFAULT };
        let proxy = settings.in_front_of(&server).await;
        let mut client = preset_client(&proxy).await;
        let answer = with_deadline(ms(1500), client.unary(task(1, FOREVER_MS))).await;
        assert_eq!(
            (answer.unwrap_err().code(), calls.load(Ordering::Relaxed)),
            (Code::DeadlineExceeded, 1),
            "internal: {callers_are_internal}"
        );
    }
}

/// Its timeout is shorter than the 2.5 s uploads below.
const SHORT_ROUTE: StandIn = StandIn { route_timeout: ms(1000), ..StandIn::DEFAULT };

/// Uploads [`make_slow_body`] to `router` through the proxy, and returns the response's status.
async fn upload_slowly(router: Router) -> u16 {
    let server = serve_axum(router).await;
    let proxy = SHORT_ROUTE.in_front_of(&server).await;
    let request = Request::post(proxy.url("/")).body(make_slow_body()).unwrap();
    hyper_client().request(request).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn http_upload_outlives_route_timeout() {
    let baseline = Router::new().route("/", post(async |body: String| assert_eq!(body, "01234")));
    let layered = baseline.clone().layer(server_preset());
    assert_eq!(tokio::join!(upload_slowly(baseline), upload_slowly(layered)), (200, 200));
}

#[tokio::test]
async fn route_timeout_starts_at_end_of_upload() {
    let measure_expiry = async |router| {
        let start = Instant::now();
        let status = timeout(PATIENCE, upload_slowly(router)).await.unwrap();
        (status, start.elapsed() >= ms(3400))
    };
    let baseline = Router::new().route("/", post(async |_: String| pending::<()>().await));
    let layered = baseline.clone().layer(server_preset());
    let results = tokio::join!(measure_expiry(baseline), measure_expiry(layered));
    assert_eq!(results, ((504, true), (504, true)));
}

#[tokio::test]
async fn grpc_upload_outlives_route_timeout_without_retry() {
    let upload = async |server: Served, probe: TestProbe| {
        let proxy = StandIn { retries: 2, ..SHORT_ROUTE }.in_front_of(&server).await;
        let tasks = stream::iter(0..5).then(|_| sleep(ms(500))).map(|()| task(1, 0));
        let reply = ProbeClient::new(channel(&proxy).await).upload(tasks).await;
        let count = reply.map(|reply| reply.into_inner().count).map_err(|status| status.code());
        (count, probe.journal.take_all().await)
    };
    let probe = TestProbe::default();
    let baseline = upload(serve_tonic(Identity::new(), probe.clone()).await, probe);
    let probe = TestProbe::default();
    let layered = upload(serve_tonic(server_preset(), probe.clone()).await, probe);
    let expected = (Ok(5), vec!["upload complete after 5".to_owned()]);
    assert_eq!(tokio::join!(baseline, layered), (expected.clone(), expected));
}
