//! A caller's deadline stops a tokio-postgres query, on a deadpool-postgres pool.
//!
//! `interop-tests/postgres cargo run --example tokio_postgres` runs it against a throwaway server.

use std::{env, error::Error, time::Duration};

use deadpool_postgres::{Manager, Object, Pool};
use tokio::time::Instant;
use tokio_postgres::{Config, NoTls};
use tower_deadline::{tokio_postgres::Guard, with_deadline};

async fn build_report(
    pool: &Pool,
    guard: &Guard<Object>,
    seconds: f64,
) -> Result<String, Box<dyn Error>> {
    let client = guard.acquire(|| pool.get()).await??;
    let sql = "SELECT 'the report' FROM pg_sleep($1)";
    // Without `run`, the connection's next borrower would wait for a slow report to end.
    let row = guard.run(client, async |client| client.query_one(sql, &[&seconds]).await).await??;
    Ok(row.get(0))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL to a PostgreSQL server")?;
    let config: Config = url.parse()?;
    let guard = Guard::<Object>::new(&config, NoTls, |client| client);
    let pool = Pool::builder(Manager::new(config, NoTls)).max_size(1).build()?;

    // The second call is in time only because the first has freed the one connection.
    // In a handler, `DeadlineLayer` sets the deadline.
    for seconds in [30.0, 0.01] {
        let started_at = Instant::now();
        let report = build_report(&pool, &guard, seconds);
        let outcome = with_deadline(Duration::from_millis(200), report).await;
        let text = outcome.unwrap_or_else(|error| error.to_string());
        println!("{seconds} s report, after {:.0?}: {text}", started_at.elapsed());
    }
    Ok(())
}
