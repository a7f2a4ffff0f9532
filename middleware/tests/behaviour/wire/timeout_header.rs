//! Parsing and writing timeout headers.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Request};
use proptest::prelude::*;
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, TimeoutHeader, with_deadline};

use crate::support::*;

#[derive(Debug, PartialEq)]
enum ParsedBudget {
    Budget(Duration),
    Unlimited,
    Spent,
    Malformed(String),
}

fn make_opted_in_layer() -> DeadlineLayer {
    DeadlineLayer
        .header(TimeoutHeader::envoy())
        .header(TimeoutHeader::seconds("expect-within"))
        .header(TimeoutHeader::milliseconds("x-yataxi-client-timeoutms"))
}

async fn parse_request(layer: DeadlineLayer, request: Request<AnyBody>) -> ParsedBudget {
    let seen = Arc::new(Mutex::new(None));
    let slot = seen.clone();
    let response = serve_request(layer, request, |_| async move {
        *slot.lock().unwrap() =
            Some(get_remaining_budget().map_or(ParsedBudget::Unlimited, ParsedBudget::Budget));
        make_ok_response()
    });
    let response = response.await;
    match response.status().as_u16() {
        504 => ParsedBudget::Spent,
        400 => ParsedBudget::Malformed(read_text(response).await),
        _ => seen.lock().unwrap().take().unwrap(),
    }
}

async fn parse_header(name: &'static str, value: &[u8]) -> ParsedBudget {
    let mut request = make_request(&[]);
    request.headers_mut().insert(name, HeaderValue::from_bytes(value).unwrap());
    parse_request(make_opted_in_layer(), request).await
}

async fn get_stamped_headers(layer: PropagateDeadlineLayer, budget: Duration) -> Option<HeaderMap> {
    let echo = service_fn(|request: Request<AnyBody>| async {
        let mut response = make_ok_response();
        *response.headers_mut() = request.into_parts().0.headers;
        Ok::<_, Infallible>(response)
    });
    let response =
        with_deadline(budget, async { layer.layer(echo).oneshot(make_request(&[])).await });
    Some(response.await.ok()?.into_parts().0.headers)
}

#[tokio::test(start_paused = true)]
async fn parse_peer_values() {
    let far_future = secs(30 * 365 * 86_400);
    let cases = [
        ("grpc-timeout", "100m", ms(100)),
        ("grpc-timeout", "99994682n", Duration::from_nanos(99_994_682)),
        ("grpc-timeout", "1499938u", Duration::from_micros(1_499_938)),
        ("grpc-timeout", "601S", secs(601)),
        ("grpc-timeout", "43300M", secs(43_300 * 60)),
        ("grpc-timeout", "99999999H", far_future),
        ("grpc-timeout", "2592000000m", secs(30 * 86_400)),
        ("grpc-timeout", "999999999999999999999999999999S", far_future),
        ("grpc-timeout", "00000100m", ms(100)),
        ("grpc-timeout", " 5S\t", secs(5)),
        ("grpc-timeout", "5S, 100m", ms(100)),
        ("grpc-timeout", "5S,", secs(5)),
        ("connect-timeout-ms", "1500", ms(1500)),
        ("connect-timeout-ms", "1500.25", Duration::from_micros(1_500_250)),
        ("connect-timeout-ms", "9999999999", ms(9_999_999_999)),
        ("x-envoy-expected-rq-timeout-ms", "15000", secs(15)),
        ("expect-within", "1.250", ms(1250)),
        ("expect-within", ".5", ms(500)),
        ("x-yataxi-client-timeoutms", "250", ms(250)),
    ];
    for (name, value, budget) in cases {
        assert_eq!(
            parse_header(name, value.as_bytes()).await,
            ParsedBudget::Budget(budget),
            "{name}: {value}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn zero_is_expired_except_for_envoy() {
    for (name, zero) in
        [("grpc-timeout", "0n"), ("grpc-timeout", "0m"), ("connect-timeout-ms", "0")]
    {
        assert_eq!(parse_header(name, zero.as_bytes()).await, ParsedBudget::Spent);
    }
    assert_eq!(parse_header("x-envoy-expected-rq-timeout-ms", b"0").await, ParsedBudget::Unlimited);
    assert_eq!(
        parse_header("x-envoy-expected-rq-timeout-ms", b"0.0000001").await,
        ParsedBudget::Spent
    );
    let from_envoy = make_request(&[("x-envoy-expected-rq-timeout-ms", "15000")]);
    assert_eq!(parse_request(DeadlineLayer, from_envoy).await, ParsedBudget::Unlimited);
}

#[tokio::test(start_paused = true)]
async fn shortest_header_wins() {
    let headers = [("grpc-timeout", "5S"), ("grpc-timeout", "2S"), ("connect-timeout-ms", "3000")];
    assert_eq!(
        parse_request(DeadlineLayer, make_request(&headers)).await,
        ParsedBudget::Budget(secs(2))
    );
}

#[tokio::test(start_paused = true)]
async fn malformed_value_is_refused() {
    let cases = [
        ("grpc-timeout", "", "is empty", "500m"),
        ("grpc-timeout", "5", "unit is missing", "500m"),
        ("grpc-timeout", "5s", "H, M, S, m (milliseconds), u, n", "such as 5S"),
        ("grpc-timeout", "500ms", "unit is unknown", "such as 500m"),
        ("grpc-timeout", "-1S", "is negative", "500m"),
        ("grpc-timeout", "1.5S", "has a fraction", "500m"),
        ("grpc-timeout", "5µ", "unit is unknown", "500m"),
        ("grpc-timeout", "5S, soon", "not a number", "500m"),
        ("connect-timeout-ms", "-1", "is negative", "1500"),
        ("expect-within", "1s", "not a number", "1.5"),
    ];
    for (name, value, fault, example) in cases {
        let ParsedBudget::Malformed(message) = parse_header(name, value.as_bytes()).await else {
            panic!("{value}")
        };
        assert!([name, fault, example].iter().all(|part| message.contains(part)), "{message}");
        assert!(message.is_ascii());
    }
}

#[tokio::test(start_paused = true)]
async fn stamp_uses_finest_unit() {
    let cases = [
        (ms(50), "50000000n"),
        (ms(100), "100m"),
        (secs(100), "100000m"),
        (Duration::MAX, "2147483S"),
    ];
    for (budget, value) in cases {
        assert_eq!(
            get_stamped_headers(PropagateDeadlineLayer, budget).await.unwrap()["grpc-timeout"],
            value
        );
    }
}

#[tokio::test(start_paused = true)]
async fn stamp_custom_formats() {
    let layer = PropagateDeadlineLayer
        .header(TimeoutHeader::envoy())
        .header(TimeoutHeader::seconds("expect-within"));
    let headers =
        get_stamped_headers(layer.clone(), Duration::from_micros(1_250_900)).await.unwrap();
    assert_eq!(headers["x-envoy-upstream-rq-timeout-ms"], "1250");
    assert_eq!(headers["expect-within"], "1.250");
    assert_eq!(headers.len(), 2);
    assert_eq!(get_stamped_headers(layer, Duration::from_micros(400)).await, None);
}

proptest! {
    #![proptest_config(make_seeded_config(500))]

    #[test]
    fn stamp_never_exceeds_budget(nanos in 1..u64::MAX, shift in 0..64_u32, format in 0..3_usize) {
        let budget = Duration::from_nanos((nanos >> shift).max(1));
        let header = [TimeoutHeader::grpc, TimeoutHeader::milliseconds, TimeoutHeader::seconds][format]("t");
        block_on_paused(async {
            let Some(headers) = get_stamped_headers(PropagateDeadlineLayer.header(header.clone()), budget).await else {
                return assert!(format > 0 && budget < ms(1));
            };
            let value = headers["t"].to_str().unwrap();
            assert!(value.bytes().filter(u8::is_ascii_digit).count() <= 8, "{value}");
            let read = parse_request(DeadlineLayer.header(header), make_request(&[("t", value)])).await;
            assert!(matches!(read, ParsedBudget::Budget(read) if read <= budget && read < ms(1 << 31)));
        });
    }

    #[test]
    fn value_is_never_echoed(
        value in prop::string::bytes_regex("(?-u)[0-9]{0,30}[ -~\\x80-\\xff]{0,300}").unwrap(),
        name in prop::sample::select(&["grpc-timeout", "connect-timeout-ms", "expect-within"][..]),
    ) {
        let marked = [&value[..], b"<mark>"].concat();
        let ParsedBudget::Malformed(message) = block_on_paused(parse_header(name, &marked)) else { panic!() };
        prop_assert!(message.is_ascii() && message.len() < 250 && !message.contains("mark"));
    }
}
