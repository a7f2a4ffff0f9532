//! An upload that was cut never looks complete, whichever end is stock tonic.

use futures_util::{Stream, StreamExt, stream};
use tokio::{task::JoinSet, time::timeout};
use tonic::{Code, transport::Channel};
use tower::{Layer, layer::util::Identity};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer, Tracker};
use tower_deadline_interop::{PATIENCE, TestProbe, channel, layered_client, ms, serve_tonic};
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};

use crate::{waiting, within};

fn unfinished() -> impl Stream<Item = Task> {
    stream::iter([waiting(0), waiting(0)]).chain(stream::pending())
}

async fn give_up_on_an_upload(channel: Channel) {
    assert!(timeout(ms(500), ProbeClient::new(channel).upload(unfinished())).await.is_err());
}

#[tokio::test]
async fn between_stock_ends_a_cancelled_upload_looks_complete() {
    let probe = TestProbe::default();
    let server = serve_tonic(Identity::new(), probe.clone()).await;
    give_up_on_an_upload(channel(&server).await).await;
    assert_eq!(probe.journal.next().await, "upload complete after 2");
}

#[tokio::test]
async fn a_layered_server_fails_an_upload_that_was_cancelled_or_has_expired() {
    let probe = TestProbe::default();
    let server = serve_tonic(DeadlineLayer, probe.clone()).await;
    give_up_on_an_upload(channel(&server).await).await;
    assert_eq!(probe.journal.next().await, "upload failed: Aborted");

    let result = ProbeClient::new(channel(&server).await).upload(within(500, unfinished())).await;
    assert!(result.is_err());
    assert!(probe.journal.next().await.starts_with("upload failed"));
}

#[tokio::test]
async fn a_layered_client_fails_its_upload_when_it_is_dropped_or_expires() {
    let probe = TestProbe::default();
    let server = serve_tonic(Identity::new(), probe.clone()).await;
    let mut client = layered_client(&server).await;
    assert!(timeout(ms(500), client.upload(unfinished())).await.is_err());
    assert_eq!(probe.journal.next().await, "upload failed: Internal");

    // The producer goes with the work, which ends the stream as if it had finished.
    let (sender, receiver) = tokio::sync::mpsc::channel(1);
    let work = async {
        sender.send(waiting(0)).await.unwrap();
        let _producer = sender;
        client.upload(tokio_stream::wrappers::ReceiverStream::new(receiver)).await
    };
    assert!(tower_deadline::timeout(ms(500), work).await.is_err());
    assert!(probe.journal.next().await.starts_with("upload failed"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_channels_own_timer_never_ends_an_upload_cleanly() {
    const UPLOADS: usize = 300;
    let probe = TestProbe::default();
    let server = serve_tonic(Identity::new(), probe.clone()).await;
    let client = layered_client(&server).await;
    let upload = |mut client: ProbeClient<_>| async move {
        client.upload(within(2000, unfinished())).await.unwrap_err().code()
    };
    let uploads: JoinSet<_> = (0..UPLOADS).map(|_| upload(client.clone())).collect();
    for code in uploads.join_all().await {
        assert_eq!(code, Code::DeadlineExceeded);
        assert_eq!(probe.journal.next().await, "upload failed: Internal");
    }
}

#[tokio::test]
async fn an_upload_cancelled_behind_a_full_window_fails_at_a_layered_server() {
    let probe = TestProbe::default();
    let server = serve_tonic(DeadlineLayer, probe.clone()).await;
    let large = || Task { payload: vec![7; 3_000_000], ..waiting(0) };
    // With one, the body has ended while its tail is still buffered. With three, it has not.
    for large_tasks in [1, 3] {
        let tasks =
            stream::iter([waiting(1500)]).chain(stream::repeat_with(large).take(large_tasks));
        let mut client = ProbeClient::new(PropagateDeadlineLayer.layer(channel(&server).await));
        let tracker = Tracker::new();
        assert!(timeout(ms(500), tracker.scope().run(client.upload(tasks))).await.is_err());

        let ending = probe.journal.next().await;
        assert!(ending.starts_with("upload failed"), "{ending}");
        assert_eq!(tracker.drain(PATIENCE).await, Ok(()));
    }
}

#[tokio::test]
async fn an_upload_in_time_arrives_whole() {
    let server = serve_tonic(DeadlineLayer, TestProbe::default()).await;
    for (count, size) in [(0, 0), (1, 10), (1, 1_000_000), (40, 50_000)] {
        let tasks = stream::repeat(Task { payload: vec![7; size], ..waiting(0) }).take(count);
        let reply = layered_client(&server).await.upload(within(20_000, tasks)).await;
        assert_eq!(reply.unwrap().into_inner().count, count as u64);
    }
}

#[tokio::test]
async fn tonics_cancellation_handle_is_still_cancelled_and_fails_the_upload() {
    let probe = TestProbe::default();
    let server = serve_tonic(Identity::new(), probe.clone()).await;
    let (mut client, mut request) =
        (layered_client(&server).await, tonic::Request::new(unfinished()));
    let handle = request.cancellation_handle();
    let (result, ()) = tokio::join!(client.upload(request), async {
        tokio::time::sleep(ms(500)).await;
        handle.cancel();
    });
    assert_eq!(result.unwrap_err().code(), tonic::Code::Cancelled);
    assert_eq!(probe.journal.next().await, "upload failed: Internal");
}
