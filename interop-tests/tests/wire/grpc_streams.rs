//! Server and bidirectional streams.

use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{Code, Status, Streaming};
use tower::layer::util::Identity;
use tower_deadline::{DeadlineLayer, Tracker, timeout};
use tower_deadline_interop::{PATIENCE, TestProbe, channel, layered_client, ms, serve_tonic};
use tower_deadline_proto::probe::{Reply, Task, probe_client::ProbeClient};

use crate::{FOREVER_MS, waiting, within};

fn endless(wait_ms: u64) -> Task {
    Task { count: u64::MAX, ..waiting(wait_ms) }
}

async fn ending(replies: Streaming<Reply>) -> Result<usize, Code> {
    let count = replies.try_fold(0, |count, _| async move { Ok::<_, Status>(count + 1) });
    count.await.map_err(|status| status.code())
}

#[tokio::test]
async fn streams_that_end_in_time_see_the_deadline_in_every_message() {
    let server = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    let mut client = layered_client(&server).await;
    let download = client.download(within(FOREVER_MS, Task { count: 3, ..waiting(1) })).await;
    let chat = client.chat(within(FOREVER_MS, stream::iter([1, 1, 1].map(waiting)))).await;
    for replies in [download, chat] {
        let replies: Vec<_> = replies.unwrap().into_inner().try_collect().await.unwrap();
        assert_eq!(replies.iter().filter_map(|reply| reply.budget_us).count(), 3);
    }
}

#[tokio::test]
async fn a_layered_server_ends_a_stock_clients_stream_with_deadline_exceeded() {
    let server = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    let mut client = ProbeClient::new(channel(&server).await);
    for wait_ms in [0, 10, FOREVER_MS] {
        let replies = client.download(within(1000, endless(wait_ms))).await.unwrap().into_inner();
        assert_eq!(
            ending(replies).await,
            Err(Code::DeadlineExceeded),
            "a message each {wait_ms} ms"
        );
    }
    let open_ended = stream::iter([waiting(0)]).chain(stream::pending());
    let replies = client.chat(within(1000, open_ended)).await.unwrap().into_inner();
    assert_eq!(ending(replies).await, Err(Code::DeadlineExceeded));
}

#[tokio::test]
async fn a_layered_client_ends_a_stock_servers_stream_with_deadline_exceeded() {
    let server = serve_tonic(Identity::new(), TestProbe::default()).await;
    let mut client = layered_client(&server).await;
    // Large messages are split across frames, where trailers of our own would be corrupt data.
    for task in [endless(FOREVER_MS), Task { payload: vec![7; 100_000], ..endless(0) }] {
        let replies = timeout(ms(1000), client.download(task)).await.unwrap().unwrap().into_inner();
        assert_eq!(ending(replies).await, Err(Code::DeadlineExceeded));
    }
}

#[tokio::test]
async fn a_reader_that_stops_reading_does_not_keep_the_producer() {
    let tracker = Tracker::new();
    let server = serve_tonic(DeadlineLayer.tracker(tracker.clone()), TestProbe::default()).await;
    let flood = Task { payload: vec![7; 100_000], ..endless(0) };
    let mut client = ProbeClient::new(channel(&server).await);
    let unread = client.download(within(1000, flood)).await.unwrap().into_inner();
    assert_eq!(tracker.drain(PATIENCE).await, Ok(()));
    assert_eq!(ending(unread).await, Err(Code::DeadlineExceeded));
}

#[tokio::test]
async fn a_cancelled_chat_reaches_the_server_although_its_upload_is_open() {
    let probe = TestProbe::default();
    let server = serve_tonic(DeadlineLayer, probe.clone()).await;
    let (mut client, scope) = (layered_client(&server).await, tower_deadline::CancelScope::new());
    let tasks = stream::iter([waiting(0), waiting(FOREVER_MS)]).chain(stream::pending());
    let mut replies = scope.run(client.chat(tasks)).await.unwrap().unwrap().into_inner();
    replies.message().await.unwrap();
    scope.cancel(tower_deadline::Cause::REQUESTED);
    assert_eq!(probe.journal.next().await, "caller_gone");
    assert_eq!(ending(replies).await, Err(Code::Cancelled));
}

#[tokio::test]
async fn shutdown_ends_a_stream_with_unavailable() {
    let tracker = Tracker::new();
    let server = serve_tonic(DeadlineLayer.tracker(tracker.clone()), TestProbe::default()).await;
    let mut client = ProbeClient::new(channel(&server).await);
    let replies = client.download(endless(10)).await.unwrap().into_inner();
    tracker.shutdown();
    assert_eq!(ending(replies).await, Err(Code::Unavailable));
    assert_eq!(tracker.drain(PATIENCE).await, Ok(()));
}
