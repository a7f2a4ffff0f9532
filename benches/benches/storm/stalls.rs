//! Hedging, against a server on which one attempt in fifty stalls.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use fastrand::Rng;
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;
use tower_deadline_benches::rounds::quantile;

use crate::{
    alone,
    support::{Method, config, load, ms},
};

const SETTINGS: &str =
    r#""timeout": "1s", "hedgingPolicy": {"maxAttempts": 2, "hedgingDelay": "0.025s"}"#;

async fn row(name: &str, is_layered: bool, client: fn(Channel) -> Method) {
    let (attempts, rng) = (Arc::new(AtomicU32::new(0)), Mutex::new(Rng::with_seed(2)));
    let counter = attempts.clone();
    let server = Method::new(move |_| {
        counter.fetch_add(1, Relaxed);
        let mut rng = rng.lock().expect("nothing panics");
        let takes = if rng.f64() < 0.02 { 300 } else { rng.u64(5..=15) };
        async move {
            sleep(ms(takes)).await;
            Ok(())
        }
    });
    let client = client(server.serve(is_layered).await);
    let calls = load(&client, Instant::now(), 1000.0, ms(5000)).await;

    let millis = calls.iter().map(|call| call.latency.expect("none fails").as_secs_f64() * 1e3);
    let [p50, p99] = [0.5, 0.99].map(|fraction| quantile(millis.clone(), fraction));
    let attempts = f64::from(attempts.load(Relaxed)) / calls.len() as f64;
    println!("| {name} | {p50:.1} | {p99:.1} | {attempts:.3} |");
}

pub fn run() {
    println!("| client | p50, ms | p99, ms | attempts for each call |\n|---|--:|--:|--:|");
    alone(row("baseline", false, |channel| Method::stock(channel, ms(1000))));
    alone(row("one hedge after 25 ms", true, |channel| {
        Method::configured(channel, &config(SETTINGS))
    }));
}
