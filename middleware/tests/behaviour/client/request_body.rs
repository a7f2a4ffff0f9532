//! The upload of an outgoing call.

use std::{convert::Infallible, future::pending};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_deadline::{Cause, PropagateDeadlineLayer, timeout, with_deadline};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn unsent_call_does_not_poll_upload() {
    let log = Log::default();
    for budget in [0, 10] {
        let log = log.clone();
        let upload = stream::repeat(()).map(move |()| {
            log.push("taken");
            Frame::data(Bytes::from("item"))
        });
        let connecting =
            service_fn(|_: Request<AnyBody>| pending::<Result<Response<AnyBody>, Infallible>>());
        let call = PropagateDeadlineLayer
            .layer(connecting)
            .oneshot(make_request(&[]).map(|_| make_stream_body(upload)));
        assert!(with_deadline(ms(budget), call).await.is_err());
    }
    assert_eq!(log.entries(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn blocked_upload_is_dropped_immediately() {
    let log = Log::default();
    let transport = service_fn(|request: Request<AnyBody>| {
        let head = log.pend_forever::<Result<Response<AnyBody>, Infallible>>();
        async move {
            // As hyper does, this takes a chunk and then waits for flow-control capacity.
            let mut body = request.into_body();
            body.frame().await.unwrap().unwrap();
            head.await
        }
    });
    let upload = Request::new(make_stream_body(
        stream::repeat(()).map(|()| Frame::data(encode_message(b"1"))),
    ));
    let call = PropagateDeadlineLayer.layer(transport).oneshot(upload);
    assert!(timeout(ms(50), call).await.is_err());
    assert_eq!(log.entries(), ["dropped: deadline"]);
}

#[tokio::test(start_paused = true)]
async fn upload_fails_on_expiry_or_drop() {
    for (drop_after, cause) in [(50, Cause::REQUESTED), (500, Cause::DEADLINE)] {
        let (sender, mut readers) = tokio::sync::mpsc::unbounded_channel();
        let peer = BoxCloneService::new(service_fn(move |request: Request<AnyBody>| {
            sender.send(tokio::spawn(Received::collect(request.into_body()))).unwrap();
            pending()
        }));
        let clean_end = stream::once(sleep(ms(100))).filter_map(|()| async { None });
        let upload = stream::iter([Frame::data(Bytes::from("start"))]).chain(clean_end);
        let layer = PropagateDeadlineLayer.max_timeout(ms(100));
        let sent = call_peer(layer, peer, make_request(&[]).map(|_| make_stream_body(upload)));
        let _ = tokio::time::timeout(ms(drop_after), sent).await;
        let received = readers.recv().await.unwrap().await.unwrap();
        assert_eq!(
            (received.text().as_str(), find_cancelled(received.error.unwrap()).cause()),
            ("start", cause)
        );
    }
}
