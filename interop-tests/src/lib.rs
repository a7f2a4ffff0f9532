//! What the tests on real sockets share: a service to call, and servers to put it on.

mod loopback;
mod probe;

pub use self::{
    loopback::{Served, channel, hyper_client, layered_client, listen, serve_axum, serve_tonic},
    probe::{Journal, TestProbe},
};

/// Shorthand for a duration.
#[must_use]
pub const fn ms(millis: u64) -> std::time::Duration {
    std::time::Duration::from_millis(millis)
}

/// Far longer than anything in a test should take, even on a busy machine.
pub const PATIENCE: std::time::Duration = ms(20_000);
