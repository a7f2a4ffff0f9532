//! The Rust peer: tonic as it comes, or tonic with the layers. The handlers are the same in both.

mod client;
mod compression;
mod connect;
mod handlers;
mod metadata;
mod server;
mod telemetry;

use std::{collections::HashMap, net::SocketAddr};

use tokio::io::{AsyncBufReadExt, BufReader, stdin};

use self::{client::Client, telemetry::Export};
use crate::{
    Result,
    protocol::{Event, Order},
};

#[derive(clap::Args)]
pub struct Options {
    /// Use the server and client layers.
    #[arg(long)]
    layers: bool,
    /// Export spans and metrics to this OTLP receiver.
    #[arg(long)]
    otlp: Option<SocketAddr>,
}

pub async fn run(options: Options) -> Result {
    let export = options.otlp.map(Export::start).transpose()?;
    let client = Client::new(options.layers);
    let port = server::start(options.layers, client.clone())?;
    Event::Listening { port: Some(port) }.report();

    let mut cancellers = HashMap::new();
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line)? {
            Order::Call { id, target, metadata, call } => {
                let metadata = http::HeaderMap::try_from(&metadata)?;
                cancellers.insert(id.clone(), client.start(id, target, metadata, call));
            }
            Order::Cancel { id } => cancellers.remove(&id).ok_or("no such call to cancel")?(),
        }
    }
    export.map_or(Ok(()), Export::flush)
}
