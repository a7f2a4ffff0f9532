//! PostgreSQL queries under the current deadline, through tokio-postgres.
//!
//! This is the `tokio-postgres` feature. Dropping a query's future stops nothing: the server works
//! on, and the connection's next borrower waits for it. A [`Guard`] sends the protocol's cancel
//! request, and keeps the connection out of its pool until it is idle and the request has arrived.
//!
//! ```
//! use std::sync::Arc;
//!
//! use tokio::sync::{Mutex, OwnedMutexGuard};
//! use tokio_postgres::{Client, Config, NoTls};
//! use tower_deadline::tokio_postgres::Guard;
//!
//! # async fn example(config: Config) -> Result<(), Box<dyn std::error::Error>> {
//! let (client, connection) = config.connect(NoTls).await?;
//! tokio::spawn(connection);
//! // A mutex is a pool of one.
//! let pool = Arc::new(Mutex::new(client));
//! let guard = Guard::<OwnedMutexGuard<Client>>::new(&config, NoTls, |client| client);
//!
//! let client = guard.acquire(|| pool.clone().lock_owned()).await?;
//! let rows = guard.run(client, async |client| client.query("SELECT 1", &[]).await).await??;
//! # Ok(())
//! # }
//! ```

mod cancel;
mod guard;

pub use self::{
    cancel::CancelStream,
    guard::{Guard, protect_commit},
};
