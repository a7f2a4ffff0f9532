//! Adopts tower-deadline as its README says, then finds the slow hop from the exported trace.
//!
//! ```text
//! caller → gateway (axum) → reqwest → prices (axum)
//!                         → hyper   → reviews (axum)
//!                         → tonic   → orders (tonic) → stock (tonic)
//! ```
//!
//! The gateway and stock also query the PostgreSQL server at `DATABASE_URL`.

mod gateway;
mod orders;
mod slow_hop;
mod stock;
mod supplier;
mod traces;

mod shop {
    tonic::include_proto!("shop");
}

use anyhow::{Context, ensure};
use http::StatusCode;
use sqlx::PgPool;
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let exported = traces::install();
    let pool = PgPool::connect(&std::env::var("DATABASE_URL").context("DATABASE_URL")?).await?;
    let gateway = start_services(pool).await?;

    // Each case: the hop to slow down, and the hops on the way to it.
    let cases: [(&str, &[&str]); 6] = [
        ("nobody", &[]),
        ("gateway", &["gateway"]),
        ("prices", &["gateway", "prices"]),
        ("reviews", &["gateway", "reviews"]),
        ("orders", &["gateway", "orders"]),
        ("stock", &["gateway", "orders", "stock"]),
    ];
    for (slow, expected_path) in cases {
        let (budget, expected_status) = match expected_path {
            [] => ("10S", StatusCode::OK),
            _ => ("700m", StatusCode::GATEWAY_TIMEOUT),
        };
        let request = reqwest::Client::new().get(format!("{gateway}/checkout/{slow}"));
        let status = request.header("grpc-timeout", budget).send().await?.status();
        let spans = traces::take_finished(&exported).await?;
        let path = slow_hop::path_to(&spans)?;
        println!("{slow} is slow: the caller hears {status}, and the trace leads to {path:?}");
        ensure!(status == expected_status, "expected {expected_status}");
        ensure!(path == expected_path, "expected {expected_path:?}");
    }
    Ok(())
}

/// Returns the gateway's URL.
async fn start_services(pool: PgPool) -> anyhow::Result<String> {
    let (listener, stock) = listen().await?;
    tokio::spawn(stock::serve(listener, pool.clone()));
    let (listener, orders) = listen().await?;
    tokio::spawn(orders::serve(listener, stock));
    let (listener, prices) = listen().await?;
    tokio::spawn(supplier::serve(listener, "prices"));
    let (listener, reviews) = listen().await?;
    tokio::spawn(supplier::serve(listener, "reviews"));
    let (listener, gateway) = listen().await?;
    tokio::spawn(gateway::serve(listener, gateway::Urls { orders, prices, reviews }, pool));
    Ok(gateway)
}

async fn listen() -> anyhow::Result<(TcpListener, String)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    Ok((listener, url))
}
