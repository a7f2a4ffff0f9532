//! Retries stop when the next would not fit, and the caller hears what really went wrong.

use std::{io, time::Duration};

use tower_deadline::{
    Deadline,
    retry::{ExponentialBuilder, Retry},
    with_deadline,
};

#[tokio::main]
async fn main() {
    let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50));
    let retry = Retry::new(backoff.with_max_times(10)).min_attempt(Duration::from_millis(20));

    let deadline = Deadline::after(Duration::from_millis(500));
    let connect = || async {
        println!("connecting, with {:.0?} left", deadline.remaining());
        Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionRefused))
    };
    if let Err(error) = with_deadline(deadline, retry.run(connect)).await {
        println!("{error}, with {:.0?} left for a fallback", deadline.remaining());
    }
}
