//! The format of a refusal or an expiry in each protocol.

use std::future::pending;

use http::{Method, Request, Response};
use serde_json::Value;
use tower_deadline::{DeadlineLayer, Tracker, server::ResponseBody};

use crate::support::*;

/// Returns the response for each reason to refuse: spent on arrival, expired later, malformed, shut down.
async fn collect_refusals(base: impl Fn() -> Request<AnyBody>) -> Vec<Response<ResponseBody>> {
    let mut responses = Vec::new();
    for (budget, is_shut_down) in [("0m", false), ("100m", false), ("5s", false), ("1S", true)] {
        let (mut request, tracker) = (base(), Tracker::new());
        request.headers_mut().insert("grpc-timeout", budget.parse().unwrap());
        if is_shut_down {
            tracker.shutdown();
        }
        responses.push(serve_request(DeadlineLayer.tracker(tracker), request, |_| pending()).await);
    }
    responses
}

const CONNECT_CODES: [&str; 4] =
    ["deadline_exceeded", "deadline_exceeded", "invalid_argument", "unavailable"];

#[tokio::test(start_paused = true)]
async fn grpc_gets_trailers_only() {
    let cases = [
        ("application/grpc", "*/*", "application/grpc"),
        ("Application/GRPC+proto; charset=utf-8", "*/*", "application/grpc"),
        ("application/grpc+json", "*/*", "application/grpc+json"),
        ("application/grpc+\"json\"", "*/*", "application/grpc"),
        (
            "application/grpc-web+json",
            "application/grpc-web-text",
            "application/grpc-web-text+json",
        ),
        ("application/grpc-web+proto", "*/*", "application/grpc-web+proto"),
        ("application/grpc-web", "application/grpc-web-text", "application/grpc-web-text+proto"),
        ("application/grpc-web-text", "*/*", "application/grpc-web-text+proto"),
    ];
    for (content_type, accept, expected) in cases {
        let responses = collect_refusals(|| {
            make_request(&[("content-type", content_type), ("accept", accept)])
        });
        for (response, status) in responses.await.iter().zip(["4", "4", "13", "14"]) {
            assert_eq!(response.status(), 200);
            assert_eq!(response.headers()["grpc-status"], status);
            assert_eq!(response.headers()["content-type"], expected);
            assert!(http_body::Body::is_end_stream(response.body()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn connect_unary_gets_json() {
    let post =
        || make_request(&[("content-type", "application/json"), ("connect-protocol-version", "1")]);
    let get = || {
        let mut get = make_request(&[]);
        *get.uri_mut() = "/shop.Orders/Place?encoding=json&connect=v1&message=x".parse().unwrap();
        get
    };
    for responses in [collect_refusals(post).await, collect_refusals(get).await] {
        let expected = [504, 504, 400, 503].into_iter().zip(CONNECT_CODES);
        for (response, (status, code)) in responses.into_iter().zip(expected) {
            assert_eq!(response.status(), status);
            assert_eq!(response.headers()["content-type"], "application/json");
            let body = Received::collect(response.into_body()).await.data;
            assert_eq!(serde_json::from_slice::<Value>(&body).unwrap()["code"], code);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn connect_stream_gets_end_frame() {
    let responses =
        collect_refusals(|| make_request(&[("content-type", "application/connect+json")])).await;
    for (response, code) in responses.into_iter().zip(CONNECT_CODES) {
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["content-type"], "application/connect+json");
        let body = Received::collect(response.into_body()).await.data;
        let length = u32::try_from(body.len() - 5).unwrap().to_be_bytes();
        assert_eq!((body[0], &body[1..5]), (2, &length[..]));
        assert_eq!(serde_json::from_slice::<Value>(&body[5..]).unwrap()["error"]["code"], code);
    }
}

#[tokio::test(start_paused = true)]
async fn http_gets_plain_text() {
    let responses =
        collect_refusals(|| make_request(&[("content-type", "application/grpcish")])).await;
    for (response, status) in responses.iter().zip([504, 504, 400, 503]) {
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["content-type"], "text/plain; charset=utf-8");
    }
}

#[tokio::test(start_paused = true)]
async fn label_is_escaped() {
    let layer = DeadlineLayer.label("50% \"café\"\r\nx: y");
    let spent = make_request(&[GRPC, ("grpc-timeout", "0m")]);
    let response = serve_request(layer, spent, |_| pending()).await;
    let message = response.headers()["grpc-message"].to_str().unwrap();
    assert!(message.ends_with(r#"(50%25 \"caf%C3%A9\"\r\nx%3A y)"#), "{message}");
}

/// An HTTP/2 client resets a response to HEAD that has a DATA frame with a payload.
#[tokio::test(start_paused = true)]
async fn head_request_gets_no_body() {
    for headers in [&[][..], &[("connect-protocol-version", "1")]] {
        let responses = collect_refusals(|| {
            let mut request = make_request(headers);
            *request.method_mut() = Method::HEAD;
            request
        });
        for (response, status) in responses.await.into_iter().zip([504, 504, 400, 503]) {
            assert_eq!(response.status(), status);
            assert_eq!(read_text(response).await, "", "{status}, {headers:?}");
        }
    }
}
