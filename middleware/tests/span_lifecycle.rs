//! A subscriber that logs closed spans and exports none. The layer detects that once a process.

use std::{
    convert::Infallible,
    future::pending,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use http::{Request, Response};
use tower::{ServiceBuilder, ServiceExt};
use tower_deadline::DeadlineLayer;
use tracing::{Subscriber, info_span, level_filters::LevelFilter, span::Id};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

static CLOSED_SPAN_COUNT: AtomicUsize = AtomicUsize::new(0);

struct CloseCounter;

impl<S: Subscriber> Layer<S> for CloseCounter {
    fn on_close(&self, _: Id, _: Context<'_, S>) {
        CLOSED_SPAN_COUNT.fetch_add(1, Relaxed);
    }
}

#[tokio::test(start_paused = true)]
async fn requests_without_a_span_close_no_span() {
    tracing_subscriber::registry().with(LevelFilter::INFO).with(CloseCounter).init();
    for expected_status in [200, 504].repeat(100) {
        let service = ServiceBuilder::new().layer(DeadlineLayer).service_fn(move |_| async move {
            if expected_status == 504 {
                pending::<()>().await;
            }
            Ok::<_, Infallible>(Response::new(String::new()))
        });
        let request = Request::builder().header("grpc-timeout", "100m").body(String::new());
        assert_eq!(service.oneshot(request.unwrap()).await.unwrap().status(), expected_status);
    }
    assert_eq!(CLOSED_SPAN_COUNT.load(Relaxed), 0);
    drop(info_span!("control"));
    assert_eq!(CLOSED_SPAN_COUNT.load(Relaxed), 1);
}
