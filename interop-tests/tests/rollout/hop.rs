//! One service of the chain, in a process of its own, and the test's handle to it.
//!
//! The process reads one command a line from its standard input, and ends when that closes.

use std::{
    env,
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::{Router, extract::Path, http::StatusCode, response::IntoResponse, routing::get};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, stdin},
    process::{Child, ChildStdout, Command},
    time::{sleep, timeout},
};
use tonic::{Request, Response, Status, service::Routes, transport::Channel};
use tower_deadline::{
    Cancelled, DeadlineLayer, Layer, PropagateDeadline, PropagateDeadlineLayer, Tracker,
};
use tower_deadline_interop::{PATIENCE, Served, ms, serve_axum, serve_tonic};
use tower_deadline_proto::shop::{
    Order, Receipt,
    orders_client::OrdersClient,
    orders_server::{Orders, OrdersServer},
    stock_client::StockClient,
    stock_server::{Stock, StockServer},
};

pub const NAME: &str = "ROLLOUT_HOP";
const NEXT: &str = "ROLLOUT_NEXT_HOP";
/// Tells an answer from what the test harness prints.
const ANSWER: &str = "answer: ";

pub struct Hop {
    pub name: &'static str,
    pub url: String,
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Hop {
    /// Runs this test program again, as the service `name`. It has no settings yet.
    pub async fn start(name: &'static str, next: Option<&Self>) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg("--nocapture").env(NAME, name).envs(next.map(|next| (NEXT, &next.url)));
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let output = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut hop = Self { name, url: String::new(), process, output };
        hop.url = hop.ask("url").await;
        hop
    }

    /// Returns whether the settings were accepted.
    pub async fn reload(&mut self, settings: &Value) -> bool {
        self.ask(&settings.to_string()).await.parse().unwrap()
    }

    /// Waits for its requests to end, and counts those that have expired since the last count.
    pub async fn take_expiries(&mut self) -> usize {
        self.ask("expiries").await.parse().unwrap()
    }

    async fn ask(&mut self, command: &str) -> String {
        let input = self.process.stdin.as_mut().unwrap();
        input.write_all(format!("{command}\n").as_bytes()).await.unwrap();
        loop {
            let line = timeout(PATIENCE, self.output.next_line()).await.unwrap().unwrap();
            if let Some((_, answer)) = line.expect("the process is running").split_once(ANSWER) {
                return answer.to_owned();
            }
        }
    }
}

pub async fn run(name: &str) {
    static EXPIRIES: AtomicUsize = AtomicUsize::new(0);
    let layer = DeadlineLayer.on_report(|report| {
        EXPIRIES.fetch_add(report.is_expired().into(), Relaxed);
    });
    let (layer, reload) = layer.reloadable();
    let served = match name {
        "gateway" => gateway(layer).await,
        "orders" => {
            serve_tonic(layer, Routes::new(OrdersServer::new(OrderDesk(next_hop().await)))).await
        }
        _ => serve_tonic(layer, Routes::new(StockServer::new(Warehouse))).await,
    };
    let mut commands = BufReader::new(stdin()).lines();
    while let Some(command) = commands.next_line().await.unwrap() {
        let answer = match command.as_str() {
            "url" => served.url(""),
            "expiries" => {
                Tracker::global().drain(PATIENCE).await.unwrap();
                EXPIRIES.swap(0, Relaxed).to_string()
            }
            file => serde_json::from_str(file).is_ok_and(|it| reload.set(it).is_ok()).to_string(),
        };
        println!("{ANSWER}{answer}");
    }
}

async fn next_hop() -> PropagateDeadline<Channel> {
    let endpoint = Channel::from_shared(env::var(NEXT).unwrap()).unwrap();
    PropagateDeadlineLayer.layer(endpoint.connect().await.unwrap())
}

async fn gateway(layer: DeadlineLayer) -> Served {
    let orders = OrdersClient::new(next_hop().await);
    let checkout = move |Path(lookup_ms): Path<u64>| {
        let mut orders = orders.clone();
        async move {
            let placed = orders.place(Order { lookup_ms, commit_ms: 0 }).await;
            placed
                .map(drop)
                .map_err(|status| Cancelled::find(&status).ok_or(StatusCode::BAD_GATEWAY))
                .into_response()
        }
    };
    serve_axum(Router::new().route("/checkout/{lookup_ms}", get(checkout)).layer(layer)).await
}

struct OrderDesk(PropagateDeadline<Channel>);

#[tonic::async_trait]
impl Orders for OrderDesk {
    async fn place(&self, request: Request<Order>) -> Result<Response<Receipt>, Status> {
        let receipt = StockClient::new(self.0.clone()).reserve(request.into_inner()).await?;
        Ok(Response::new(receipt.into_inner()))
    }
}

struct Warehouse;

#[tonic::async_trait]
impl Stock for Warehouse {
    async fn reserve(&self, request: Request<Order>) -> Result<Response<Receipt>, Status> {
        sleep(ms(request.get_ref().lookup_ms)).await;
        Ok(Response::new(Receipt { reservation: 1 }))
    }
}
