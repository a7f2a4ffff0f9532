//! Graceful shutdown.

mod drain_delay;
mod endless;
mod graceful;
mod half_close;
mod linger;
mod tracker;
mod upgrade;
