//! The layers on either side of a stand-in for Envoy, on real sockets.
//!
//! No test here runs Envoy itself. [`stand_in`] says which of its rules the stand-in follows.

mod client;
mod server;
mod stand_in;
mod upload;

use std::convert::Infallible;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tonic::transport::Channel;
use tower::{BoxError, Layer, ServiceExt};
use tower_deadline::{DeadlineLayer, PropagateDeadline, PropagateDeadlineLayer, TimeoutHeader};
use tower_deadline_interop::{Served, channel, hyper_client, ms};
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};

type LayeredClient = ProbeClient<PropagateDeadline<Channel>>;

/// Longer than any test runs.
const FOREVER_MS: u64 = 600_000;

fn server_preset() -> DeadlineLayer {
    DeadlineLayer.header(TimeoutHeader::envoy())
}

fn client_preset() -> PropagateDeadlineLayer {
    PropagateDeadlineLayer.header(TimeoutHeader::envoy())
}

async fn preset_client(proxy: &Served) -> LayeredClient {
    ProbeClient::new(client_preset().layer(channel(proxy).await))
}

/// Makes a plain HTTP call with the client's preset, and reads the whole response.
async fn fetch(proxy: &Served) -> Result<Response<String>, BoxError> {
    let request = Request::get(proxy.url("/")).body(Body::empty())?;
    let (head, body) = client_preset().layer(hyper_client()).oneshot(request).await?.into_parts();
    Ok(Response::from_parts(head, String::from_utf8(body.collect().await?.to_bytes().into())?))
}

/// Returns a body of the digits 0 to 4, each after 500 ms.
fn make_slow_body() -> Body {
    Body::from_stream(stream::iter(0..5).then(async |index| {
        sleep(ms(500)).await;
        Ok::<_, Infallible>(index.to_string())
    }))
}

/// Asks for `count` replies, each after `wait_ms`.
fn task(count: u64, wait_ms: u64) -> Task {
    Task { count, wait_ms, ..Task::default() }
}
