//! Open-loop load on one channel: reads, commits, finite streams and endless streams.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures_util::TryStreamExt;
use tokio::{
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Status, body::Body, client::GrpcService};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::BoxError;
use tower_deadline_interop::ms;
use tower_deadline_proto::{
    probe::{Task, probe_client::ProbeClient},
    shop::{Order, stock_client::StockClient},
};

use crate::TEST_TIMEOUT;

const CALL_INTERVAL: Duration = ms(10);
/// This bounds the load if a test hangs. It is 5 minutes' worth.
const MAX_CALLS: usize = 30_000;
const WATCHER_COUNT: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Read,
    Commit,
    /// A commit whose caller disconnects before it ends.
    AbandonedCommit,
    Stream,
    EndlessStream,
}

/// The result of each call. An endless stream is `Ok` if the server ended it with UNAVAILABLE.
pub type Results = BTreeMap<Kind, Vec<Result<(), Status>>>;

/// A tonic channel, with or without layers.
pub trait Transport:
    GrpcService<
        Body,
        Error: Into<BoxError>,
        Future: Send,
        ResponseBody: http_body::Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + 'static,
    > + Clone
    + Send
    + 'static
{
}

impl Transport for tonic::transport::Channel {}
impl Transport for crate::LayeredChannel {}

/// Makes calls until `stop` is cancelled, and waits for those in flight.
pub async fn generate_load(channel: impl Transport, stop: CancellationToken) -> Results {
    use Kind::{AbandonedCommit, Commit, Read, Stream};
    let (mut calls, mut watchers) = (JoinSet::new(), JoinSet::new());
    for _ in 0..WATCHER_COUNT {
        watchers.spawn(watch_health(channel.clone(), stop.clone()));
    }
    let mut ticks = interval(CALL_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let kinds = [Read, Commit, Read, Stream, Read, Commit, Read, AbandonedCommit];
    for (index, kind) in kinds.into_iter().cycle().take(MAX_CALLS).enumerate() {
        if stop.run_until_cancelled(ticks.tick()).await.is_none() {
            break;
        }
        let call = timeout(TEST_TIMEOUT, send_call(channel.clone(), kind, index));
        calls.spawn(async move { (kind, call.await.unwrap_or(Err(Status::unknown("it hung")))) });
    }
    let mut results = Results::from([(Kind::EndlessStream, watchers.join_all().await.concat())]);
    for (kind, result) in calls.join_all().await {
        results.entry(kind).or_default().push(result);
    }
    results
}

async fn send_call(channel: impl Transport, kind: Kind, index: usize) -> Result<(), Status> {
    fn create_request<T>(message: T, id: &str) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("call-id", id.parse().unwrap());
        request
    }

    let id = format!("{kind:?}-{index}");
    let task = |wait_ms| create_request(Task { wait_ms, ..Task::default() }, &id);
    let order = create_request(Order { commit_ms: 200, ..Order::default() }, &id);
    let (mut probe, mut stock) = (ProbeClient::new(channel.clone()), StockClient::new(channel));
    match kind {
        Kind::Read => probe.unary(task(20)).await.map(drop),
        Kind::Commit => stock.reserve(order).await.map(drop),
        Kind::AbandonedCommit => {
            timeout(ms(50), stock.reserve(order)).await.map_or(Ok(()), |result| result.map(drop))
        }
        Kind::Stream | Kind::EndlessStream => {
            let replies: Vec<_> =
                probe.download(task(300)).await?.into_inner().try_collect().await?;
            if replies.len() == 2 { Ok(()) } else { Err(Status::data_loss("it was truncated")) }
        }
    }
}

/// Keeps one endless stream open. Returns how each stream that it opened has ended.
async fn watch_health(channel: impl Transport, stop: CancellationToken) -> Vec<Result<(), Status>> {
    let (mut client, mut results) = (HealthClient::new(channel), Vec::new());
    let watch = async {
        loop {
            if let Ok(response) = client.watch(HealthCheckRequest::default()).await {
                results.push(match response.into_inner().try_collect::<Vec<_>>().await {
                    Ok(_) => Err(Status::data_loss("it ended with OK")),
                    Err(status) if status.code() == Code::Unavailable => Ok(()),
                    Err(status) => Err(status),
                });
            }
            sleep(ms(50)).await;
        }
    };
    stop.run_until_cancelled(watch).await;
    results
}
