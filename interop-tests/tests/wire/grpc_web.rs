//! gRPC-Web, with tonic-web on either side of the layer.

use base64::{Engine, engine::general_purpose::STANDARD};
use http_body_util::BodyExt;
use prost::Message;
use tonic_web::GrpcWebLayer;
use tower::layer::util::Stack;
use tower_deadline::DeadlineLayer;
use tower_deadline_interop::{Served, TestProbe, hyper_client, serve_tonic};
use tower_deadline_proto::probe::Task;

use crate::{FOREVER_MS, waiting};

pub fn framed(task: &Task) -> Vec<u8> {
    let length = u32::try_from(task.encoded_len()).unwrap().to_be_bytes();
    [&[0][..], &length, &task.encode_to_vec()].concat()
}

/// The count of messages, and the status from the head or from the trailer frame.
async fn call(
    server: &Served,
    is_text: bool,
    method: &str,
    budget: &str,
    task: Task,
) -> (usize, String) {
    let (content_type, body) = match is_text {
        true => ("application/grpc-web-text", STANDARD.encode(framed(&task)).into_bytes()),
        false => ("application/grpc-web", framed(&task)),
    };
    let request = http::Request::post(server.url(&format!("/probe.Probe/{method}")))
        .header("content-type", content_type)
        .header("accept", content_type)
        .header("grpc-timeout", budget);
    let response = hyper_client().request(request.body(body.into()).unwrap()).await.unwrap();
    if let Some(status) = response.headers().get("grpc-status") {
        return (0, status.to_str().unwrap().into());
    }
    let mut body = response.into_body().collect().await.unwrap().to_bytes().to_vec();
    if is_text {
        body = body.chunks(4).flat_map(|group| STANDARD.decode(group).unwrap()).collect();
    }
    let (mut rest, mut messages) = (&body[..], 0);
    loop {
        let ([flag, length @ ..], frame) = rest.split_first_chunk::<5>().unwrap();
        let payload;
        (payload, rest) = frame.split_at(u32::from_be_bytes(*length) as usize);
        if *flag == 0x80 {
            assert!(rest.is_empty(), "something followed the trailers");
            let mut lines = std::str::from_utf8(payload).unwrap().lines();
            return (
                messages,
                lines.find_map(|it| it.strip_prefix("grpc-status:")).unwrap().trim().into(),
            );
        }
        messages += 1;
    }
}

async fn check(server: Served) {
    let calls = [false, true].map(async |is_text| {
        let call = |method, budget, task| call(&server, is_text, method, budget, task);
        assert_eq!(call("Unary", "20S", waiting(0)).await, (1, "0".into()));
        assert_eq!(call("Download", "20S", Task { count: 3, ..waiting(1) }).await, (3, "0".into()));
        assert_eq!(call("Unary", "0m", waiting(0)).await, (0, "4".into()));
        assert_eq!(call("Unary", "5s", waiting(0)).await, (0, "13".into()));
        assert_eq!(call("Unary", "100m", waiting(FOREVER_MS)).await, (0, "4".into()));
        let (messages, status) =
            call("Download", "1S", Task { count: u64::MAX, ..waiting(10) }).await;
        assert!(messages > 0 && status == "4", "{messages} messages, then status {status}");
    });
    futures_util::future::join_all(calls).await;
}

#[tokio::test]
async fn tonic_web_inside_the_layer() {
    check(serve_tonic(Stack::new(GrpcWebLayer::new(), DeadlineLayer), TestProbe::default()).await)
        .await;
}

#[tokio::test]
async fn tonic_web_outside_the_layer() {
    check(serve_tonic(Stack::new(DeadlineLayer, GrpcWebLayer::new()), TestProbe::default()).await)
        .await;
}
