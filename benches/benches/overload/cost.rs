//! What the adaptive layer adds to a call that finds a free slot.

use std::{convert::Infallible, time::Instant};

use http::{Request, Response};
use tokio::task::yield_now;
use tower::{Layer, Service, service_fn};
use tower_deadline::{admission::AdmissionLayer, with_deadline};
use tower_deadline_benches::rounds::runtime;

use crate::cases::ms;

const TASKS: u32 = 64;
const CALLS: u32 = 500;
const ROUNDS: usize = 21;

/// Nanoseconds of one worker's time: the median over interleaved rounds.
pub fn added_nanos(workers: usize) -> f64 {
    let bare = service_fn(async |_: Request<()>| {
        yield_now().await;
        Ok::<_, Infallible>(Response::new(()))
    });
    let limited = AdmissionLayer::adaptive().layer(bare);
    let runtime = runtime(workers);
    let mut added = [(); ROUNDS].map(|()| {
        runtime.block_on(async { nanos_a_call(limited.clone()).await - nanos_a_call(bare).await })
    });
    added.sort_by(f64::total_cmp);
    added[ROUNDS / 2] * workers as f64
}

/// `service` must be always ready.
async fn nanos_a_call<S>(service: S) -> f64
where
    S: Service<Request<()>, Future: Send> + Clone + Send + 'static,
{
    let start = Instant::now();
    let tasks = (0..TASKS).map(|_| {
        let mut service = service.clone();
        tokio::spawn(with_deadline(ms(60_000), async move {
            for _ in 0..CALLS {
                let mut request = Request::new(());
                *request.uri_mut() = http::Uri::from_static("/probe.Probe/Unary");
                assert!(service.call(request).await.is_ok());
            }
        }))
    });
    futures_util::future::try_join_all(tasks).await.expect("no task panics");
    start.elapsed().as_nanos() as f64 / f64::from(TASKS * CALLS)
}
