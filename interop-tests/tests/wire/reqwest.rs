//! reqwest, through reqwest-middleware.

use axum::{body::Bytes, routing::post};
use futures_util::{StreamExt, stream};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tower_deadline::{Cancelled, Cause, DeadlineLayer, PropagateDeadlineLayer, with_deadline};
use tower_deadline_interop::{Journal, PATIENCE, ms, serve_axum};

use crate::http::routes;

fn layered(client: reqwest::ClientBuilder) -> ClientWithMiddleware {
    ClientBuilder::new(client.no_proxy().build().unwrap()).with(PropagateDeadlineLayer).build()
}

fn client() -> ClientWithMiddleware {
    layered(reqwest::Client::builder())
}

#[tokio::test]
async fn the_shorter_of_the_deadline_and_the_requests_timeout_is_stamped() {
    let server = serve_axum(routes().layer(DeadlineLayer)).await;
    let budget = async |request: reqwest_middleware::RequestBuilder| {
        let response = request.send().await.unwrap();
        assert_eq!(response.url().as_str(), server.url("/budget"));
        assert!(response.content_length().is_some() && response.remote_addr().is_some());
        response.text().await.unwrap().parse::<u64>().unwrap()
    };
    let request = || client().get(server.url("/budget"));
    assert_eq!(budget(request()).await, 0);
    assert!((30_000..60_000).contains(&with_deadline(ms(60_000), budget(request())).await));
    let shorter = with_deadline(ms(60_000), budget(request().timeout(PATIENCE))).await;
    assert!((1..20_000).contains(&shorter));
}

#[tokio::test]
async fn expiry_is_recognisable_before_sending_at_the_head_and_in_the_body() {
    let server = serve_axum(routes()).await;
    for (budget, never_started) in [(0, true), (200, false)] {
        let error =
            with_deadline(ms(budget), client().get(server.url("/hang")).send()).await.unwrap_err();
        let cancelled = Cancelled::find(&error).unwrap();
        assert_eq!(
            (cancelled.cause(), cancelled.never_started()),
            (Cause::DEADLINE, never_started)
        );
    }
    let response =
        with_deadline(ms(1000), client().get(server.url("/stall")).send()).await.unwrap();
    let error = response.text().await.unwrap_err();
    assert!(error.is_timeout() && Cancelled::find(&error).is_some(), "{error:?}");
}

#[tokio::test]
async fn the_clients_own_timeout_is_never_lengthened() {
    let server = serve_axum(routes()).await;
    let request = layered(reqwest::Client::builder().timeout(ms(100))).get(server.url("/hang"));
    assert!(with_deadline(PATIENCE, request.send()).await.unwrap_err().is_timeout());
}

#[tokio::test]
async fn an_upload_whose_producer_stops_at_the_deadline_fails() {
    let journal = Journal::default();
    let notes = journal.clone();
    let read = async move |body: axum::body::Body| {
        let read =
            tokio::spawn(async move { notes.note(axum::body::to_bytes(body, 99).await.is_ok()) });
        read.await.unwrap();
    };
    let server = serve_axum(axum::Router::new().route("/", post(read))).await;
    let stops_quietly = stream::pending().take_until(tower_deadline::cancelled());
    let upload = stream::iter([Ok::<_, std::io::Error>(Bytes::from("start"))]).chain(stops_quietly);
    let request = client().post(server.url("/")).body(reqwest::Body::wrap_stream(upload));
    assert!(with_deadline(ms(500), request.send()).await.is_err());
    assert_eq!(journal.next().await, "false");
}
