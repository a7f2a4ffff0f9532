//! A stand-in for Envoy's router: a proxy with one route, and only the rules that touch deadlines.
//!
//! The rules are from Envoy's documentation (the router filter, and "How do I configure timeouts?")
//! and from `router.cc` and `retry_state_impl.cc` in its source:
//!
//! - The request is forwarded as it arrives, and no timeout starts before the end of its body.
//! - The route's timeout covers every try and the response body. A per-try timeout ends at the
//!   response head.
//! - `x-envoy-upstream-rq-timeout-ms` replaces the route's timeout, but only for an internal caller.
//!   It is never forwarded.
//! - `grpc-timeout` is forwarded unchanged, and not enforced.
//! - Each try carries `x-envoy-expected-rq-timeout-ms`: the per-try timeout, or what is left of the
//!   route's if that is less.
//! - A timeout before the response head is answered "upstream request timeout", as UNAVAILABLE to a
//!   gRPC call and as 504 to any other. One after the head resets the response.
//! - Retries follow `retry_on: unavailable,reset`. The first word covers that status in a response
//!   head, and the second a per-try timeout.

use std::time::Duration;

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, future::BoxFuture, stream};
use http::{HeaderMap, StatusCode, Version, header::CONTENT_TYPE};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::{sleep, sleep_until};
use tonic::{Code, Status};
use tower::BoxError;
use tower_deadline_interop::{Served, ms, serve_axum};

use crate::upload::Upload;

const REQUESTED_TIMEOUT: &str = "x-envoy-upstream-rq-timeout-ms";
const EXPECTED_TIMEOUT: &str = "x-envoy-expected-rq-timeout-ms";
pub const TIMED_OUT: &str = "upstream request timeout";

/// The settings of the listener and its route.
#[derive(Clone, Copy)]
pub struct StandIn {
    pub callers_are_internal: bool,
    pub route_timeout: Duration,
    pub per_try_timeout: Option<Duration>,
    pub retries: u32,
    /// How early the route's timer fires. Envoy has no such setting, and its timer wins a race with
    /// the caller's only now and then. This makes it win.
    pub timer_lead: Duration,
}

impl StandIn {
    /// Envoy's defaults.
    pub const DEFAULT: Self = Self {
        callers_are_internal: false,
        route_timeout: ms(15_000),
        per_try_timeout: None,
        retries: 0,
        timer_lead: Duration::ZERO,
    };

    pub async fn in_front_of(self, upstream: &Served) -> Served {
        let origin = upstream.url("");
        let proxy = async move |mut request: Request| {
            *request.uri_mut() = format!("{origin}{}", request.uri().path()).parse().unwrap();
            self.forward(request).await
        };
        serve_axum(Router::new().fallback(proxy)).await
    }

    async fn forward(self, request: Request) -> Response {
        let (mut head, body) = request.into_parts();
        let upload = Upload::spawn(body);
        let requested =
            head.headers.remove(REQUESTED_TIMEOUT).filter(|_| self.callers_are_internal);
        let requested = requested.map(|value| ms(value.to_str().unwrap().parse().unwrap()));
        let route_timeout = requested.unwrap_or(self.route_timeout);
        let mut route_timer = upload
            .clone()
            .wait_for_end()
            .then(move |ended_at| sleep_until(ended_at + route_timeout - self.timer_lead))
            .boxed();
        let is_http2 = head.version == Version::HTTP_2;
        let client = Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http();

        for retries_left in (0..=self.retries).rev() {
            // Envoy counts the time spent in whole milliseconds, and never sends zero.
            let spent = ms(upload.ended_at().map_or(0, |end| end.elapsed().as_millis() as u64));
            let left = route_timeout.saturating_sub(spent).max(ms(1));
            let expected = self.per_try_timeout.map_or(left, |per_try| per_try.min(left));
            head.headers.insert(EXPECTED_TIMEOUT, (expected.as_millis() as u64).into());

            let try_timer = upload.clone().wait_for_end().then(|_| sleep(expected));
            let response = tokio::select! {
                biased;
                response = client.request(Request::from_parts(head.clone(), upload.replay())) => response,
                () = &mut route_timer => break,
                () = try_timer => continue,
            };
            let response = response.expect("the upstream answers");
            if retries_left == 0 || !is_unavailable(response.headers()) {
                return response.map(|body| reset_on(route_timer, body));
            }
        }
        timeout_reply(&head.headers)
    }
}

fn is_unavailable(headers: &HeaderMap) -> bool {
    Status::from_header_map(headers).is_some_and(|status| status.code() == Code::Unavailable)
}

fn timeout_reply(request: &HeaderMap) -> Response {
    if request.get(CONTENT_TYPE).is_some_and(|kind| kind == "application/grpc") {
        // Envoy leaves the spaces unescaped, which tonic's own encoder would not.
        let headers = [
            ("content-type", "application/grpc"),
            ("grpc-status", "14"),
            ("grpc-message", TIMED_OUT),
        ];
        (headers, Body::empty()).into_response()
    } else {
        (StatusCode::GATEWAY_TIMEOUT, TIMED_OUT).into_response()
    }
}

/// Relays `body`, and fails if `timer` fires before its end.
fn reset_on(timer: BoxFuture<'static, ()>, body: Incoming) -> Body {
    // A trailers-only reply has to stay one frame.
    if http_body::Body::is_end_stream(&body) {
        return Body::empty();
    }
    Body::new(StreamBody::new(stream::try_unfold((body, timer), async |(mut body, mut timer)| {
        let frame = tokio::select! {
            biased;
            () = &mut timer => return Err(BoxError::from(TIMED_OUT)),
            frame = body.frame() => frame.transpose()?,
        };
        Ok(frame.map(|frame| (frame, (body, timer))))
    })))
}
