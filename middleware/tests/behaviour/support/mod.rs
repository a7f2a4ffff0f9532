//! Helpers that several test modules use.

mod jobs;
mod log;
mod messages;
mod runtime;
mod services;
mod shutdown;
mod spans;

pub use self::{jobs::*, log::*, messages::*, runtime::*, services::*, shutdown::*, spans::*};
