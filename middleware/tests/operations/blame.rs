//! Which service spent the budget, and who is told.

use std::{convert::Infallible, future::pending};

use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::sleep;
use tower::{BoxError, service_fn};
use tower_deadline::{Cancelled, DeadlineLayer, PropagateDeadlineLayer, report::Phase, timeout};

use crate::support::*;

const BLAME: &str = "deadline-blame";
const HALF_A_SECOND: (&str, &str) = ("grpc-timeout", "500m");

fn named(name: &str) -> DeadlineLayer {
    DeadlineLayer.name(name).reserve(ms(10))
}

fn chain(gateway: DeadlineLayer, orders: DeadlineLayer, stock: DeadlineLayer) -> Server {
    relay(gateway, relay(orders, server(stock, take_a_second)))
}

/// The error of a call that has half a second, from its head or its body.
async fn expiry(server: &Server, protocol: (&str, &str)) -> Cancelled {
    let error: BoxError =
        match call(&PropagateDeadlineLayer, server, "/", &[protocol, HALF_A_SECOND]).await {
            Ok(response) => response.into_body().collect().await.unwrap_err().into(),
            Err(error) => error,
        };
    Cancelled::find(error.as_ref()).unwrap()
}

async fn blame(server: &Server, protocol: (&str, &str)) -> String {
    expiry(server, protocol).await.blame().map_or("nobody".into(), |blame| blame.to_string())
}

#[tokio::test(start_paused = true)]
async fn the_last_hop_is_named_through_two_others() {
    for protocol in [GRPC, HTTP] {
        let (gateway, reports) = reported(named("gateway"));
        let error = expiry(&chain(gateway, named("orders"), named("stock")), protocol).await;
        assert_eq!(
            error.to_string(),
            "the deadline was exceeded: stock got 480 ms and spent it in its handler"
        );
        let reported = reports.take_one().cancellation.unwrap();
        assert_eq!((reported.error.blame(), reported.phase), (error.blame(), Phase::Outbound));
    }
}

#[tokio::test(start_paused = true)]
async fn the_deepest_hop_that_has_a_name_and_trusts_its_caller_is_named() {
    let unnamed = || DeadlineLayer.reserve(ms(10));
    let orders = "orders got 490 ms and spent it on an outgoing call";
    for protocol in [GRPC, HTTP] {
        for (middle, last, expected) in [
            (unnamed(), unnamed(), "nobody"),
            (unnamed(), named("stock"), "stock got 480 ms and spent it in its handler"),
            (named("orders"), unnamed(), orders),
            (named("orders"), named("stock").trust(|_| false), orders),
            (
                named("orders"),
                named("stock").min_budget(ms(900)),
                "stock got 480 ms, which was too little to start",
            ),
        ] {
            assert_eq!(
                blame(&chain(unnamed(), middle, last), protocol).await,
                expected,
                "{protocol:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hop_that_reaches_its_own_cap_is_named_with_that_cap() {
    let chain = chain(named("gateway"), named("orders"), named("stock").max_timeout(ms(100)));
    assert_eq!(blame(&chain, GRPC).await, "stock got 100 ms and spent it in its handler");
}

#[tokio::test(start_paused = true)]
async fn a_short_timeout_in_a_handler_is_not_said_to_have_spent_the_budget() {
    let stock = server(named("stock"), async |_| -> Response {
        tonic::Status::from(timeout(ms(50), pending::<()>()).await.unwrap_err()).into_http()
    });
    assert_eq!(blame(&stock, GRPC).await, "nobody");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_cut_names_its_server() {
    let stock = server(named("stock"), async |_| {
        ([GRPC], Body::from_stream(stream::pending::<Result<String, Infallible>>()))
    });
    assert_eq!(blame(&stock, GRPC).await, "stock got 500 ms and spent it sending the reply");
}

#[tokio::test(start_paused = true)]
async fn a_name_is_never_in_a_message_or_a_body_and_an_untrusted_caller_gets_none() {
    for (protocol, is_trusted) in [(GRPC, true), (GRPC, false), (HTTP, true), (HTTP, false)] {
        let gateway = named("gateway").default_timeout(ms(500)).trust(move |_| is_trusted);
        let mut response =
            send(&chain(gateway, named("orders"), named("stock")), "/", &[protocol]).await;
        let expected = HeaderValue::from_static("service=stock, budget_ms=480, phase=handler");
        assert_eq!(response.headers_mut().remove(BLAME), is_trusted.then_some(expected));

        let rest = format!("{:?}", response.headers()) + &text(response).await;
        assert!(rest.contains("exceeded"), "{rest}");
        assert!(["gateway", "orders", "stock"].iter().all(|name| !rest.contains(name)), "{rest}");
    }
}

#[tokio::test(start_paused = true)]
async fn blame_that_a_handler_copies_from_its_backend_reaches_only_a_trusted_caller() {
    let copied = || {
        let value = HeaderValue::from_static("service=stock, budget_ms=1, phase=handler");
        HeaderMap::from_iter([(BLAME.parse().unwrap(), value)])
    };
    for (is_trusted, wait) in [(true, 0), (true, 10), (false, 0), (false, 10)] {
        let proxy = server(DeadlineLayer.trust(move |_| is_trusted), move |_| async move {
            let trailers = stream::once(async move {
                if wait > 0 {
                    sleep(ms(wait)).await;
                }
                Frame::trailers(copied())
            });
            (copied(), [GRPC], Body::new(StreamBody::new(trailers.map(Ok::<_, Infallible>))))
        });
        let (head, body) = send(&proxy, "/", &[GRPC]).await.into_parts();
        let body = body.collect().await.unwrap();
        let found = [&head.headers, body.trailers().unwrap()].map(|it| it.contains_key(BLAME));
        assert_eq!(found, [is_trusted; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_value_from_a_peer_is_ignored() {
    let long = format!("service={}, budget_ms=5, phase=handler", "a".repeat(33));
    let orders = "orders got 500 ms and spent it on an outgoing call";
    let longest = format!("a got {} ms and spent it in its queue", u32::MAX);
    for (value, expected) in [
        ("phase=queue, new=1, budget_ms=5, service=a", "a got 5 ms and spent it in its queue"),
        ("service=a, budget_ms=18446744073709551615, phase=queue", longest.as_str()),
        ("", orders),
        (long.as_str(), orders),
        ("service=, budget_ms=5, phase=handler", orders),
        ("service=<b>a</b>, budget_ms=5, phase=handler", orders),
        ("service=a\tb, budget_ms=5, phase=handler", orders),
        ("service=é, budget_ms=5, phase=handler", orders),
        ("service=a, budget_ms=-5, phase=handler", orders),
        ("service=a, budget_ms=5, phase=lunch", orders),
        ("service=a, phase=handler", orders),
    ] {
        let (stock, value) = (
            server(named("stock"), take_a_second),
            HeaderValue::from_bytes(value.as_bytes()).unwrap(),
        );
        let peer = Server::new(service_fn(move |request: Request| {
            let (response, value) =
                (tower::ServiceExt::oneshot(stock.clone(), request), value.clone());
            async move {
                let Ok(mut response) = response.await;
                response.headers_mut().insert(BLAME, value);
                Ok(response)
            }
        }));
        assert_eq!(blame(&relay(named("orders"), peer), GRPC).await, expected);
    }
}
