//! Any bytes in any header that the layers read: through the server layer and out of the client's.

#![no_main]

use std::{convert::Infallible, time::Duration};

use arbitrary::Arbitrary;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Empty};
use libfuzzer_sys::fuzz_target;
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{Deadline, DeadlineLayer, PropagateDeadlineLayer, TimeoutHeader};
use tower_deadline_fuzz::on_a_paused_clock;

const MOST_REPLY_BYTES: usize = 400;
/// Added to every value in a second request. No reply has reason to contain it.
const MARK: &[u8] = b"<\xffmark>";

const CONTENT_TYPES: [&str; 5] = [
    "application/grpc",
    "application/grpc-web",
    "application/grpc-web-text",
    "application/connect+",
    "",
];

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
enum Name {
    Grpc,
    Connect,
    Envoy,
    Seconds,
}

impl Name {
    const ALL: [Self; 4] = [Self::Grpc, Self::Connect, Self::Envoy, Self::Seconds];

    fn as_str(self) -> &'static str {
        match self {
            Self::Grpc => "grpc-timeout",
            Self::Connect => "connect-timeout-ms",
            Self::Envoy => "x-envoy-expected-rq-timeout-ms",
            Self::Seconds => "expect-within",
        }
    }

    /// A second reading of one value, in seconds, which shares no code with the library's.
    fn read(self, value: &str) -> f64 {
        let (number, unit) = match self {
            Self::Connect | Self::Envoy => (value, "m"),
            Self::Seconds => (value, "S"),
            Self::Grpc => value.split_at(value.len() - 1),
        };
        let units = [("n", 1e-9), ("u", 1e-6), ("m", 1e-3), ("S", 1.), ("M", 60.), ("H", 3600.)];
        assert!(number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'), "{value}");
        number.parse::<f64>().unwrap() * units.iter().find(|it| it.0 == unit).unwrap().1
    }
}

/// Every budget in `headers`, which must be well formed.
fn budgets(headers: &HeaderMap) -> Vec<f64> {
    let mut budgets = Vec::new();
    for name in Name::ALL {
        let lines = headers.get_all(name.as_str()).iter().map(|line| line.to_str().unwrap());
        let values = lines.flat_map(|line| line.split(',')).map(str::trim);
        let read = values.filter(|value| !value.is_empty()).map(|value| name.read(value));
        budgets.extend(read.filter(|&budget| name != Name::Envoy || budget > 0.));
    }
    budgets
}

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    protocol: u8,
    content_type_suffix: &'a [u8],
    values: Vec<(Name, &'a [u8])>,
}

impl Input<'_> {
    fn request(&self, mark: &[u8]) -> Request<Empty<Bytes>> {
        let base = CONTENT_TYPES[usize::from(self.protocol) % CONTENT_TYPES.len()];
        let content_type = [base.as_bytes(), self.content_type_suffix].concat();
        let values = self.values.iter().map(|(name, value)| (name.as_str(), *value));
        let mut request = Request::new(Empty::new());
        for (name, value) in values.chain([("content-type", &content_type[..])]) {
            if let Ok(value) = HeaderValue::from_bytes(&[value, mark].concat()) {
                request.headers_mut().append(name, value);
            }
        }
        request
    }
}

/// Checks the budget that was read, and the stamps that a call from here would carry.
async fn handle(request: Request<Empty<Bytes>>) -> Result<Response<Empty<Bytes>>, Infallible> {
    let is_within = |a: f64, b: f64| a <= b * (1. + 1e-12);
    let budget = Deadline::current().map(|deadline| deadline.remaining().as_secs_f64());
    let sent = budgets(request.headers()).into_iter().reduce(f64::min);
    assert_eq!(budget.is_some(), sent.is_some());
    if let (Some(budget), Some(sent)) = (budget, sent) {
        let decade = Duration::from_secs(10 * 365 * 86_400).as_secs_f64();
        assert!(is_within(budget, sent) && is_within(sent.min(decade), budget + 1e-9));
    }

    let downstream = service_fn(move |call: Request<Empty<Bytes>>| async move {
        let stamps = budgets(call.headers());
        assert_eq!(stamps.is_empty(), budget.is_none());
        assert!(stamps.iter().all(|&stamp| stamp > 0. && is_within(stamp, budget.unwrap())));
        Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new()))
    });
    for name in [
        TimeoutHeader::grpc(Name::Grpc.as_str()),
        TimeoutHeader::milliseconds(Name::Connect.as_str()),
        TimeoutHeader::seconds(Name::Seconds.as_str()),
    ] {
        let client = PropagateDeadlineLayer.header(name).layer(downstream);
        let result = client.oneshot(Request::new(Empty::new())).await;
        assert!(result.is_ok() || budget.unwrap() < 1e-3);
    }
    Ok(Response::new(Empty::new()))
}

fuzz_target!(|input: Input<'_>| {
    let layer = DeadlineLayer
        .header(TimeoutHeader::envoy())
        .header(TimeoutHeader::seconds(Name::Seconds.as_str()));
    on_a_paused_clock(async {
        for mark in [&[], MARK] {
            let Ok(response) = layer.layer(service_fn(handle)).oneshot(input.request(mark)).await;
            let (head, body) = response.into_parts();
            let mut reply = body.collect().await.unwrap().to_bytes().to_vec();
            reply.extend(head.headers.values().flat_map(HeaderValue::as_bytes));
            assert!(reply.len() < MOST_REPLY_BYTES);
            assert!(!reply.windows(5).any(|bytes| bytes == b"mark>"));
        }
    });
});
