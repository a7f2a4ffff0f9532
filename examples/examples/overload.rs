//! Two tonic servers get three times the calls that they can compute. One of them has admission.
//!
//! Run it with `--release`: a debug build spends much of its time on the calls that it refuses.

use std::{
    hint::spin_loop,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{runtime::Builder, time::interval};
use tonic::{
    Request, Response, Status,
    transport::{Channel, Server},
};
use tower::BoxError;
use tower_deadline::{DeadlineLayer, admission::AdmissionLayer};
use tower_deadline_examples::{incoming, listen};
use tower_deadline_proto::shop::{
    Order, Receipt,
    stock_client::StockClient,
    stock_server::{Stock, StockServer},
};

const WORK: Duration = Duration::from_millis(5);
const BUDGET: Duration = Duration::from_millis(200);
const CALLS_A_SECOND: u32 = 600;
const SECONDS: u32 = 4;

struct Computes;

#[tonic::async_trait]
impl Stock for Computes {
    async fn reserve(&self, _: Request<Order>) -> Result<Response<Receipt>, Status> {
        let start = Instant::now();
        while start.elapsed() < WORK {
            spin_loop();
        }
        Ok(Response::new(Receipt::default()))
    }
}

async fn serve(has_admission: bool) -> Result<String, BoxError> {
    let (listener, url) = listen().await?;
    let (service, incoming) = (StockServer::new(Computes), incoming(listener));
    // Otherwise h2 closes the connection of a server that falls behind its callers' resets.
    let server = Server::builder().http2_max_pending_accept_reset_streams(Some(10_000));
    if has_admission {
        let server = server.layer(DeadlineLayer).layer(AdmissionLayer::adaptive());
        tokio::spawn(server.serve_with_incoming(service, incoming));
    } else {
        tokio::spawn(server.serve_with_incoming(service, incoming));
    }
    Ok(url)
}

/// Calls at a steady rate, and counts the calls of each second that are answered in time.
async fn load(url: String) -> Result<Vec<usize>, BoxError> {
    let client = StockClient::new(Channel::from_shared(url)?.connect().await?);
    let (mut ticks, mut calls) = (interval(Duration::from_secs(1) / CALLS_A_SECOND), Vec::new());
    for _ in 0..SECONDS * CALLS_A_SECOND {
        ticks.tick().await;
        let (mut client, mut request) = (client.clone(), Request::new(Order::default()));
        request.set_timeout(BUDGET);
        calls.push(tokio::spawn(async move { client.reserve(request).await }));
    }
    let answers = join_all(calls).await;
    let successes = |second: &[_]| second.iter().filter(|it| matches!(it, Ok(Ok(_)))).count();
    Ok(answers.chunks(CALLS_A_SECOND as usize).map(successes).collect())
}

fn measure(has_admission: bool) -> Result<Vec<usize>, BoxError> {
    let server = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let url = server.block_on(serve(has_admission))?;
    Builder::new_current_thread().enable_all().build()?.block_on(load(url))
}

fn main() -> Result<(), BoxError> {
    let capacity = Duration::from_secs(1).div_duration_f64(WORK);
    println!("{CALLS_A_SECOND} calls a second, to a server that can compute {capacity:.0}.");
    println!("Calls answered within their {BUDGET:?}:\n");
    println!("second  {:<30}with AdmissionLayer::adaptive()", "stock tonic");
    let bar = |answered: usize| format!("{answered:>3} {}", "#".repeat(answered / 10));
    for (second, (stock, ours)) in (1..).zip(measure(false)?.into_iter().zip(measure(true)?)) {
        println!("{second:>6}  {:<30}{}", bar(stock), bar(ours));
    }
    Ok(())
}
