//! Streams that pass through both layers.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn empty_stream_has_no_exact_size() {
    let is_announced = |body: &dyn Body<Data = Bytes, Error = tower::BoxError>| {
        body.is_end_stream() || body.size_hint().exact().is_some()
    };
    let peer = service_fn(|request: Request<AnyBody>| async move {
        assert!(!request.body().is_end_stream() && request.body().size_hint().exact().is_none());
        Ok::<_, Infallible>(make_ok_response())
    });
    let empty = || make_stream_body(stream::empty());
    PropagateDeadlineLayer
        .layer(peer)
        .oneshot(make_request(&[GRPC]).map(|_| empty()))
        .await
        .unwrap();
    for headers in [&[][..], &[GRPC]] {
        let response = serve_request(DeadlineLayer, make_request(headers), move |_| async move {
            Response::new(empty())
        });
        assert!(!is_announced(response.await.body()));
    }
}

#[tokio::test(start_paused = true)]
async fn default_is_cleared_at_next_hop() {
    let ticks = || async {
        let ticks = stream::iter(0..10).then(|_| sleep(secs(1)));
        Response::new(make_stream_body(ticks.map(|()| Frame::data("tick ".into()))))
    };
    for (cap, received) in [(None, 10), (Some(Duration::from_millis(3500)), 3)] {
        let layer = DeadlineLayer.default_timeout(ms(500)).max_timeout(cap);
        let relay = move |_| async move {
            call_through_layers(DeadlineLayer, make_request(&[]), ticks).await.unwrap()
        };
        assert_eq!(
            read_text(serve_request(layer, make_request(&[]), relay).await).await,
            "tick ".repeat(received)
        );
    }
}
