//! The library's behaviour, in memory and under tokio's paused clock.

mod support;

mod client;
mod core;
mod server;
mod shutdown;
mod telemetry;
mod two_hops;
mod wire;
