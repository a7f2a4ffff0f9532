//! The `sqlx` and `tokio-postgres` features against a real PostgreSQL. Run them with `interop-tests/postgres`.

#[macro_use]
mod setup;

mod abandoned;
mod baseline;
mod commit;
mod comparison;
mod connecting;
mod copy;
mod database;
mod drop_in;
mod guard;
mod guarded;
mod handlers;
mod interruptions;
mod pooler;
mod relay;
mod restart;
mod round_trips;
mod sessions;
mod stopping;
mod transfers;
