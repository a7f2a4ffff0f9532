//! `default_timeout` is cleared at the response head.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Response;
use http_body::Frame;
use tokio::{sync::mpsc, time::sleep};
use tower_deadline::{Cancelled, DeadlineLayer, spawn};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn stream_ends_at_max_timeout_not_default() {
    let layer = DeadlineLayer.default_timeout(secs(1)).max_timeout(ms(5500));
    let response = serve_request(layer, make_request(&[]), |_| async {
        let (sender, mut receiver) = mpsc::channel(1);
        spawn(async move {
            loop {
                sleep(secs(1)).await;
                let _ = sender.send(Frame::data(Bytes::from("tick "))).await;
            }
        });
        sleep(ms(10)).await;
        Response::new(make_stream_body(stream::poll_fn(move |cx| receiver.poll_recv(cx))))
    });
    let received = Received::collect(response.await.into_body()).await;
    assert_eq!(received.text(), "tick ".repeat(5));
    let origin = Cancelled::find(received.error.unwrap().as_ref()).unwrap().origin();
    assert_eq!(origin, Some(tower_deadline::Origin::Max));
}

#[tokio::test(start_paused = true)]
async fn copied_default_does_not_truncate_stream() {
    let response =
        serve_request(DeadlineLayer.default_timeout(secs(1)), make_request(&[]), |_| async {
            let copy = tower_deadline::Deadline::current().unwrap();
            spawn(tower_deadline::timeout(copy, std::future::pending::<()>()));
            run_ready_tasks().await;
            Response::new(make_stream_body(
                stream::once(sleep(secs(2))).map(|()| Frame::data("end".into())),
            ))
        });
    assert_eq!(read_text(response.await).await, "end");
}

#[tokio::test(start_paused = true)]
async fn default_is_cleared_before_first_item() {
    let response =
        serve_request(DeadlineLayer.default_timeout(ms(200)), make_request(&[GRPC]), |_| async {
            let first =
                stream::once(async { Frame::data(format!("{:?}", get_remaining_budget()).into()) });
            make_response("application/grpc", make_stream_body(first))
        });
    assert_eq!(read_text(response.await).await, "None");
}
