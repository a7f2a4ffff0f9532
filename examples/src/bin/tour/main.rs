//! One budget through three services, and the trace that explains it.

mod scenes;
mod services;
mod traces;
mod waterfall;

use std::{error::Error, process::ExitCode, time::Duration};

use clap::Parser;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SpanData};
use tokio::{task::JoinSet, time::sleep};
use tower_deadline::Tracker;
use tower_deadline_examples::listen;

use crate::scenes::SCENES;

/// Sends calls through an axum gateway and two tonic services on loopback, and draws their traces.
///
/// With OTEL_EXPORTER_OTLP_ENDPOINT set, the traces also go there, over OTLP/gRPC.
#[derive(Parser)]
#[command(name = "tour")]
struct Arguments {
    /// Stay up afterwards, and draw the calls that you make with curl or grpcurl.
    #[arg(long)]
    serve: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    match tour(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tour: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn tour(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let exported = InMemorySpanExporter::default();
    let provider = traces::install(exported.clone())?;
    let ((gateway, gateway_url), (orders, orders_url)) = (listen().await?, listen().await?);
    let (stock, stock_url) = listen().await?;
    let mut servers = JoinSet::new();
    servers.spawn(services::stock(stock));
    servers.spawn(services::orders(orders, stock_url));
    servers.spawn(services::gateway(gateway, orders_url.clone()));

    let show = async {
        println!("caller → gateway (axum) → orders (tonic) → stock (tonic)\n{}", waterfall::LEGEND);
        for scene in &SCENES {
            let heard = scene.play(&gateway_url).await?;
            println!("\n{}: the caller hears {heard}", scene.title);
            print!("{}", waterfall::draw(&take_spans(&exported).await?));
        }
        if arguments.serve {
            serve(&exported, &gateway_url, &orders_url).await?;
        }
        Ok::<_, Box<dyn Error>>(())
    };
    tokio::select! {
        shown = show => shown?,
        Some(stopped) = servers.join_next() => stopped?.map_err(|error| error as Box<dyn Error>)?,
    }

    let flushed = tokio::task::spawn_blocking(move || provider.force_flush()).await?;
    let advice = "OTEL_EXPORTER_OTLP_ENDPOINT must speak OTLP/gRPC, usually on port 4317";
    Ok(flushed.map_err(|error| format!("the traces were not exported; {advice}: {error}"))?)
}

/// Waits for every call and its cleanup to end, and takes the spans exported so far.
async fn take_spans(exported: &InMemorySpanExporter) -> Result<Vec<SpanData>, Box<dyn Error>> {
    loop {
        Tracker::global().drain(Duration::MAX).await?;
        let spans = exported.get_finished_spans()?;
        // A request's span closes a moment after its call has left the tracker.
        sleep(Duration::from_millis(100)).await;
        if Tracker::global().remaining().is_empty()
            && exported.get_finished_spans()?.len() == spans.len()
        {
            exported.reset();
            return Ok(spans);
        }
    }
}

async fn serve(
    exported: &InMemorySpanExporter,
    gateway: &str,
    orders: &str,
) -> Result<(), Box<dyn Error>> {
    println!("\nServing until Ctrl-C. Try:\n");
    for scene in &SCENES {
        println!("  {}", scene.curl(gateway));
    }
    let (order, orders) = (r#"'{"lookup_ms": 5000}'"#, orders.trim_start_matches("http://"));
    println!("  grpcurl -plaintext -max-time 0.5 -d {order} {orders} shop.Orders/Place");

    let mut interrupted = std::pin::pin!(tokio::signal::ctrl_c());
    loop {
        let mut spans = tokio::select! {
            spans = take_spans(exported) => spans?,
            interrupted = &mut interrupted => return Ok(interrupted?),
        };
        let is_reflection =
            |it: &opentelemetry::KeyValue| it.value.as_str().starts_with("/grpc.reflection");
        spans.retain(|span| !span.attributes.iter().any(is_reflection));
        spans.sort_by_key(|span| span.span_context.trace_id().to_bytes());
        for trace in spans.chunk_by(|a, b| a.span_context.trace_id() == b.span_context.trace_id()) {
            print!("\n{}", waterfall::draw(trace));
        }
    }
}
