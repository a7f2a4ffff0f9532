//! The deadline in other tasks, on other threads and on messages.

mod inherit;
mod message;

use std::time::Duration;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
