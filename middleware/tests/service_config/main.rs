//! Timeouts, retries and hedging from a service config, against a scripted channel.

#![cfg(all(feature = "retry", feature = "tonic"))]

mod budget;
mod compatibility;
mod hedging;
mod json;
mod layered;
mod recv_timeout;
mod replay;
mod retries;
mod support;
mod wait_for_ready;
