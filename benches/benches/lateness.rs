//! How late expiry comes with 100,000 calls in flight.

use std::{future::pending, time::Duration};

use futures_util::future::join_all;
use tokio::time::Instant;
use tower_deadline_benches::rounds::{quantile, runtime};

const CALLS: u32 = 100_000;
const ROUNDS: usize = 7;
/// Long enough for every call to be waiting before the first expires.
const SET_UP: Duration = Duration::from_millis(400);

/// The 99th percentile, in milliseconds, of deadlines scattered over `spread`.
fn p99<F: Future + Send + 'static>(spread: Duration, expire: fn(Instant) -> F) -> f64 {
    runtime(2).block_on(async {
        let first = Instant::now() + SET_UP;
        let calls = (0..CALLS).map(|index| {
            let deadline = first + spread * (index * 7919 % CALLS) / CALLS;
            tokio::spawn(async move {
                expire(deadline).await;
                deadline.elapsed().as_secs_f64() * 1000.0
            })
        });
        let calls: Vec<_> = calls.collect();
        tokio::time::sleep_until(first + spread + SET_UP / 2).await;
        quantile(join_all(calls).await.into_iter().map(Result::unwrap), 0.99)
    })
}

fn main() {
    println!("| p99 lateness, {CALLS} calls | ours, ms | tokio, ms | ratio |\n|---|--:|--:|--:|");
    for (name, spread) in
        [("expiring over a second", Duration::from_secs(1)), ("expiring at once", Duration::ZERO)]
    {
        let round = |_| {
            let ours = p99(spread, |deadline| tower_deadline::timeout(deadline, pending::<()>()));
            (ours, p99(spread, |deadline| tokio::time::timeout_at(deadline, pending::<()>())))
        };
        let (ours, tokio): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        let (ours, tokio) = (quantile(ours, 0.5), quantile(tokio, 0.5));
        println!("| {name} | {ours:.2} | {tokio:.2} | {:.2} |", ours / tokio);
    }
}
