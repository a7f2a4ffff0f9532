//! Configs as people write them, and `waitForReady` on a real tonic channel.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::json;
use tokio::{net::TcpSocket, time::sleep};
use tonic::{
    Code, Status,
    body::Body,
    transport::{Endpoint, Server, server::TcpIncoming},
};
use tower::{Layer, service_fn};
use tower_deadline::{PropagateDeadlineLayer, with_deadline};

use crate::support::{DOWN, OK, call, client, config, ms, request, retry_policy, status};

#[tokio::test(start_paused = true)]
async fn a_field_with_a_leading_or_trailing_underscore_is_ignored() {
    let config = config(json!({
        "_name": "a comment",
        "_retryPolicy": retry_policy(3),
        "timeout_": "1s",
    }));
    let expected =
        ["_name", "_retryPolicy", "timeout_"].map(|key| format!("methodConfig[0].{key}"));
    let mut ignored_fields = config.ignored_fields().to_vec();
    ignored_fields.sort();
    assert_eq!(ignored_fields, expected);
    let (client, channel) = client(&config, &[DOWN, OK]);
    assert_eq!((call(&client).await, channel.starts()), (Code::Unavailable, vec![0]));
    assert_eq!(channel.attempts()[0].header("grpc-timeout"), None);
}

#[tokio::test]
async fn an_upload_above_the_buffer_limit_waits_for_a_connection_and_arrives_once() {
    const CHUNK_SIZE: usize = 1 << 19;
    const CHUNK_COUNT: usize = 6;
    let hedging = json!({ "maxAttempts": 3, "hedgingDelay": "10s" });
    for mut method in
        [json!({}), json!({ "retryPolicy": retry_policy(2) }), json!({ "hedgingPolicy": hedging })]
    {
        method["waitForReady"] = json!(true);
        // A bound socket refuses connections until it listens.
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let endpoint = Endpoint::from_shared(format!("http://{}", socket.local_addr().unwrap()));
        let channel = PropagateDeadlineLayer.layer(endpoint.unwrap().connect_lazy());
        let client = config(method).layer(channel);

        let upload_sizes = Arc::new(Mutex::new(Vec::new()));
        let recorded_sizes = upload_sizes.clone();
        let handler = service_fn(move |request: Request<Body>| {
            let recorded_sizes = recorded_sizes.clone();
            async move {
                let upload = request.into_body().collect().await;
                recorded_sizes.lock().unwrap().push(upload.ok().map(|body| body.to_bytes().len()));
                Ok::<Response<Body>, Infallible>(Status::ok("").into_http())
            }
        });
        let server = tokio::spawn(async move {
            sleep(ms(300)).await;
            let incoming = TcpIncoming::from(socket.listen(16).unwrap());
            Server::builder().serve_with_incoming(handler, incoming).await.unwrap();
        });

        let chunk = Bytes::from(vec![0; CHUNK_SIZE]);
        let frames = (0..CHUNK_COUNT).map(move |_| Ok::<_, Status>(Frame::data(chunk.clone())));
        let upload = request("/a.S/Upload", Body::new(StreamBody::new(stream::iter(frames))));
        let status = with_deadline(ms(30_000), status(&client, upload)).await;
        assert_eq!(status.code(), Code::Ok, "{status:?}");
        assert_eq!(*upload_sizes.lock().unwrap(), [Some(CHUNK_SIZE * CHUNK_COUNT)]);
        server.abort();
    }
}
