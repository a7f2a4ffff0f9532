//! Three hops that each retry, while the last loses some or all of its capacity.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::{Code, Status, transport::Channel};

use crate::{
    alone,
    support::{Call, Method, config, load, ms},
};

/// Calls a second.
const CAPACITY: f64 = 500.0;
const LOAD: f64 = 0.7;
const OUTAGE_START: Duration = ms(1000);
/// How long the load goes on after the outage.
const RECOVERY: Duration = ms(2000);
/// The last hop answers UNAVAILABLE when its queue is longer than this.
const MAX_QUEUE: Duration = ms(100);
const BUDGET: Duration = ms(1000);
/// Goodput is scored for the calls that begin in each span of this length.
const WINDOW: Duration = ms(100);

const SETTINGS: &str = r#""timeout": "1s", "retryPolicy": {"maxAttempts": 4,
    "initialBackoff": "0.01s", "maxBackoff": "0.1s", "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE"]}"#;

#[derive(Clone, Copy)]
struct Outage {
    length: Duration,
    /// Whether the last hop refuses every call. Otherwise it keeps a tenth of its capacity.
    is_total: bool,
}

impl Outage {
    fn get_range(self) -> Range<Duration> {
        OUTAGE_START..OUTAGE_START + self.length
    }
}

/// An ordinary loop, with the attempts, backoff, jitter and timeout of `SETTINGS`.
fn retry_loop(channel: Channel) -> Method {
    let once = Method::stock(channel, BUDGET);
    Method::new(move |task| {
        let once = once.clone();
        let attempts = async move {
            for pause in [10, 20, 40] {
                match once.call(task.clone()).await {
                    Err(status) if status.code() == Code::Unavailable => {}
                    result => return result,
                }
                sleep(ms(pause).mul_f64(0.8 + 0.4 * fastrand::f64())).await;
            }
            once.call(task).await
        };
        async { timeout(BUDGET, attempts).await.map_err(|_| Status::deadline_exceeded("late"))? }
    })
}

/// Serves one call at a time, in order, and counts the attempts of calls that began in the outage.
fn last_hop(start: Instant, outage: Outage, attempts: Arc<AtomicU32>) -> Method {
    let (free_at, range) = (Mutex::new(start), outage.get_range());
    Method::new(move |task| {
        attempts.fetch_add(range.contains(&ms(task.count)).into(), Relaxed);
        let (now, mut free_at) = (Instant::now(), free_at.lock().expect("nothing panics"));
        let turn = now.max(*free_at);
        let capacity = if range.contains(&(turn - start)) { CAPACITY / 10.0 } else { CAPACITY };
        let is_down = outage.is_total && range.contains(&(now - start));
        let done = (!is_down && turn - now <= MAX_QUEUE).then(|| {
            *free_at = turn + Duration::from_secs_f64(1.0 / capacity);
            *free_at
        });
        async move {
            sleep_until(done.ok_or_else(|| Status::unavailable("the queue is full"))?).await;
            Ok(())
        }
    })
}

async fn print_row(outage: Outage, name: &str, is_layered: bool, client: fn(Channel) -> Method) {
    let (start, attempts) = (Instant::now() + ms(100), Arc::new(AtomicU32::new(0)));
    let mut hop = last_hop(start, outage, attempts.clone());
    for _ in 0..3 {
        hop = client(hop.serve(is_layered).await);
    }
    let range = outage.get_range();
    let load_end = range.end + RECOVERY;
    let calls = load(&hop, start, LOAD * CAPACITY, load_end).await;

    let within = |span: Range<Duration>| calls.iter().filter(move |call| span.contains(&call.at));
    let has_failed = |call: &&Call| call.latency.is_none_or(|latency| latency > BUDGET);
    let goodput = |span: Range<Duration>| {
        1.0 - within(span.clone()).filter(has_failed).count() as f64 / within(span).count() as f64
    };
    let windows = (0..).map(|n| range.end + n * WINDOW).take_while(|&from| from < load_end);
    let last_bad = windows.filter(|&from| goodput(from..from + WINDOW) <= 0.95).last();
    let recovery = match last_bad.map_or(Duration::ZERO, |from| from + WINDOW - range.end) {
        RECOVERY => format!("not in {RECOVERY:?}"),
        time => format!("{:.1} s", time.as_secs_f64()),
    };
    let attempts = f64::from(attempts.load(Relaxed)) / within(range.clone()).count() as f64;
    let (failed, during) = (calls.iter().filter(has_failed).count(), goodput(range));
    let capacity = if outage.is_total { "none" } else { "a tenth" };
    let length = outage.length;
    println!(
        "| {length:?}, {capacity} | {name} | {attempts:.2} | {failed} | {during:.2} | {recovery} |"
    );
}

pub fn run() {
    println!(
        "| outage, and capacity left | at each hop | attempts at the last hop, for each call in the outage | calls failed | goodput during | back above 0.95 after |"
    );
    println!("|---|---|--:|--:|--:|--:|");
    for (length, is_total) in [(250, false), (250, true), (3000, false), (15_000, false)] {
        let outage = Outage { length: ms(length), is_total };
        let single_attempt = |channel| Method::stock(channel, BUDGET);
        let configured = |channel| Method::configured(channel, &config(SETTINGS));
        alone(print_row(outage, "baseline, no retries", false, single_attempt));
        alone(print_row(outage, "baseline, a retry loop", false, retry_loop));
        alone(print_row(outage, "`ServiceConfig`", true, configured));
    }
}
