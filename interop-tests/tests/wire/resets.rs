//! When streams are reset: by a peer a moment before our timer, and by us after it.

use bytes::Bytes;
use tokio::{net::TcpStream, time::sleep};
use tonic::{Code, service::Routes, transport::Channel};
use tower::Layer;
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer};
use tower_deadline_interop::{Served, TestProbe, layered_client, ms, serve_axum, serve_tonic};
use tower_deadline_proto::probe::probe_client::ProbeClient;

use crate::{FOREVER_MS, grpc_web::framed, waiting, within};

#[tokio::test]
async fn the_servers_reset_near_the_deadline_is_still_deadline_exceeded() {
    for (reset_after, code) in [(1950, Code::DeadlineExceeded), (10, Code::Cancelled)] {
        let server = Served::start(|listener| async move {
            let mut connection =
                h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
            while let Some(Ok((request, mut respond))) = connection.accept().await {
                tokio::spawn(async move {
                    sleep(ms(reset_after)).await;
                    respond.send_reset(h2::Reason::CANCEL);
                    drop(request);
                });
            }
        });
        let server = server.await;
        let status =
            layered_client(&server).await.unary(within(2000, waiting(0))).await.unwrap_err();
        assert_eq!(status.code(), code);
    }
}

#[tokio::test]
async fn the_clients_reset_near_the_deadline_is_still_recorded_as_the_deadline() {
    let probe = TestProbe::default();
    let server = serve_tonic(DeadlineLayer, probe.clone()).await;
    let socket = TcpStream::connect(server.address).await.unwrap();
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    for (reset_after, cause) in [(1970, "deadline"), (300, "caller_gone")] {
        let head = http::Request::post(server.url("/probe.Probe/Unary"))
            .header("content-type", "application/grpc")
            .header("grpc-timeout", "2S");
        let (_response, mut upload) = client.send_request(head.body(()).unwrap(), false).unwrap();
        upload.send_data(Bytes::from(framed(&waiting(FOREVER_MS))), true).unwrap();
        sleep(ms(reset_after)).await;
        upload.send_reset(h2::Reason::CANCEL);
        assert_eq!(probe.journal.next().await, cause);
    }
}

#[tokio::test]
async fn a_server_that_ignores_the_deadline_still_gets_every_reset() {
    const CALLS: usize = 50;
    let probe = TestProbe::default();
    // Unlike tonic's server, axum's has no timer. The scope only lets the handler name its end.
    let scoped = DeadlineLayer.trust(|_| false);
    let server = serve_axum(Routes::from(probe.clone()).into_axum_router().layer(scoped)).await;
    let client = layered_client(&server).await;
    let calls =
        (0..CALLS).map(async |_| client.clone().unary(within(500, waiting(FOREVER_MS))).await);
    for result in futures_util::future::join_all(calls).await {
        assert_eq!(result.unwrap_err().code(), Code::DeadlineExceeded);
        assert_eq!(probe.journal.next().await, "caller_gone");
    }
}

#[tokio::test]
async fn a_call_that_expires_in_the_channels_queue_is_never_sent() {
    let probe = TestProbe::default();
    let server = serve_tonic(DeadlineLayer, probe.clone()).await;
    let channel = Channel::from_shared(server.url("")).unwrap().concurrency_limit(1).connect_lazy();
    let mut client = ProbeClient::new(PropagateDeadlineLayer.layer(channel));
    let (mut first, mut second) = (client.clone(), client.clone());
    let (in_time, queued) = tokio::join!(
        first.unary(within(20_000, waiting(500))),
        second.unary(within(50, waiting(FOREVER_MS))),
    );
    in_time.unwrap();
    assert_eq!(queued.unwrap_err().code(), Code::DeadlineExceeded);

    // This one is behind it in the queue, and outlasts its budget.
    client.unary(waiting(200)).await.unwrap();
    assert_eq!(probe.journal.take_all().await, [""; 0]);
}
