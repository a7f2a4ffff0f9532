//! A caller's deadline stops a query in PostgreSQL.
//!
//! `interop-tests/postgres cargo run --example postgres` runs it against a throwaway server.

use std::{env, error::Error, time::Duration};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Path, State},
    routing::get,
};
use http::Request;
use sqlx::{PgPool, postgres::PgPoolOptions};
use tokio::time::Instant;
use tower::ServiceExt;
use tower_deadline::{DeadlineLayer, Tracker, postgres};

async fn report(
    State(pool): State<PgPool>,
    Path(seconds): Path<f64>,
) -> Result<String, postgres::Error> {
    let query = sqlx::query_scalar("SELECT 'the report' FROM pg_sleep($1)").bind(seconds);
    // With `query.fetch_one(&pool)`, a slow report would keep its connection to the end.
    postgres::run(&pool, async |db| query.fetch_one(db).await).await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL to a PostgreSQL server")?;
    let pool = PgPoolOptions::new().max_connections(1).connect(&url).await?;
    let app =
        Router::new().route("/report/{seconds}", get(report)).layer(DeadlineLayer).with_state(pool);

    // The second request is in time only because the first has given up the one connection.
    for path in ["/report/30", "/report/0.01"] {
        let started = Instant::now();
        let request = Request::get(path).header("grpc-timeout", "200m").body(Body::empty())?;
        let (head, body) = app.clone().oneshot(request).await?.into_parts();
        let body = to_bytes(body, 1024).await?;
        let text = String::from_utf8_lossy(&body);
        println!("{path}: {} after {:.0?}: {}", head.status, started.elapsed(), text.trim());
    }
    Ok(Tracker::global().drain(Duration::from_secs(5)).await?)
}
