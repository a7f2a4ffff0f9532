//! The heap that calls hold while they wait for an answer, with and without the replay buffer.

use std::{future::pending, sync::Arc};

use stats_alloc::Region;
use tokio::{sync::Semaphore, time::sleep};
use tonic::transport::Channel;
use tower::Layer;
use tower_deadline::PropagateDeadlineLayer;
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};

use crate::{
    ALLOCATOR, alone,
    support::{Method, config, ms},
};

const KIB: usize = 1024;

const SETTINGS: &str = r#""retryPolicy": {"maxAttempts": 4, "initialBackoff": "0.1s",
    "maxBackoff": "1s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}"#;

fn without_retries(channel: Channel) -> Method {
    let client = ProbeClient::new(PropagateDeadlineLayer.layer(channel));
    Method::new(move |task| {
        let mut client = client.clone();
        async move { client.unary(task).await.map(drop) }
    })
}

/// The growth of the heap, in MiB, once a server that never answers has read every request.
async fn held(calls: u32, payload: usize, client: fn(Channel) -> Method) -> f64 {
    let arrivals = Arc::new(Semaphore::new(0));
    let arrived = arrivals.clone();
    let server = Method::new(move |_| {
        arrived.add_permits(1);
        pending()
    });
    let client = client(server.serve(false).await);
    let region = Region::new(ALLOCATOR);
    for _ in 0..calls {
        tokio::spawn(client.call(Task { payload: vec![0; payload], ..Task::default() }));
        arrivals.acquire().await.expect("it is never closed").forget();
    }
    sleep(ms(100)).await;
    let change = region.change();
    (change.bytes_allocated as f64 - change.bytes_deallocated as f64) / (KIB * KIB) as f64
}

pub fn run() {
    println!(
        "| calls in flight | payload, bytes | replay buffer, MiB | the rest of the layer, KiB a call |\n|--:|--:|--:|--:|"
    );
    let rows = [
        (1, 1000 * KIB),
        (1, 2000 * KIB),
        (200, 64 * KIB),
        (2000, 64 * KIB),
        (1000, 100),
        (10_000, 100),
    ];
    for (calls, payload) in rows {
        let with =
            alone(held(calls, payload, |channel| Method::configured(channel, &config(SETTINGS))));
        let without = alone(held(calls, payload, without_retries));
        let unbuffered = alone(held(calls, payload, |channel| {
            Method::configured(channel, &config(SETTINGS).max_buffer_per_channel(0))
        }));
        let rest = (unbuffered - without) * KIB as f64 / f64::from(calls);
        // One call's share is lost in the connection's own buffers.
        let rest = if calls > 1 { format!("{rest:.1}") } else { String::new() };
        println!("| {calls} | {payload} | {:.2} | {rest} |", with - unbuffered);
    }
}
