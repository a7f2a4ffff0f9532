//! A message's deadline is on the wall clock, which does not pause. So the margins here are wide.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use tokio::time::Instant;
use tower_deadline::{
    CancelScope, Cancelled, Cause, Deadline, Origin,
    message::{self, Error},
    shield, timeout, with_deadline,
};
use tracing::{Dispatch, Event, Subscriber, subscriber::NoSubscriber};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::ms;

const HOUR: Duration = Duration::from_secs(3600);
const MARGIN: Duration = Duration::from_secs(60);

fn value_at(instant: SystemTime) -> String {
    instant.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis().to_string()
}

async fn budget(value: Option<&str>, skew: Duration) -> Result<Option<Duration>, Error> {
    message::run(value, skew, async { Deadline::current().map(Deadline::remaining) }).await
}

fn assert_about(budget: Duration, expected: Duration) {
    assert!((expected - MARGIN..=expected).contains(&budget), "{budget:?} for {expected:?}");
}

#[tokio::test(start_paused = true)]
async fn the_deadline_arrives_with_the_allowance_added() {
    let value = with_deadline(HOUR, async { message::stamp() }).await;
    assert_about(budget(value.as_deref(), ms(0)).await.unwrap().unwrap(), HOUR);
    assert_about(budget(value.as_deref(), HOUR).await.unwrap().unwrap(), 2 * HOUR);
    assert!(budget(value.as_deref(), Duration::MAX).await.unwrap() > Some(1000 * HOUR));
}

#[tokio::test(start_paused = true)]
async fn no_deadline_is_no_value_and_the_reverse() {
    assert_eq!((message::stamp(), CancelScope::new().enter(message::stamp)), (None, None));
    assert_eq!(budget(None, HOUR).await, Ok(None));
    assert_eq!(with_deadline(ms(5), budget(None, HOUR)).await, Ok(Some(ms(5))));
}

#[tokio::test(start_paused = true)]
async fn the_longest_deadline_can_be_read_back() {
    let in_a_thousand_years = Deadline::at(Instant::now() + 1000 * 365 * 24 * HOUR);
    for limit in [Deadline::after(Duration::MAX), in_a_thousand_years] {
        let value = with_deadline(limit, async { message::stamp() }).await;
        assert!(budget(value.as_deref(), ms(0)).await.unwrap() > Some(1000 * HOUR));
    }
}

#[tokio::test(start_paused = true)]
async fn an_expiry_is_reported_only_by_the_job_whose_deadline_it_was() {
    struct CountEvents(Arc<AtomicUsize>);

    impl<S: Subscriber> Layer<S> for CountEvents {
        fn on_event(&self, _: &Event<'_>, _: Context<'_, S>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    // While there is only one subscriber, a test on another thread can turn an event off for all.
    let _second = Dispatch::new(NoSubscriber::new());
    let events = Arc::new(AtomicUsize::new(0));
    let _default = tracing_subscriber::registry().with(CountEvents(events.clone())).set_default();
    let [sooner, later] = [HOUR, 2 * HOUR].map(|budget| value_at(SystemTime::now() + budget));
    for (outer, inner) in [(&sooner, &later), (&later, &sooner)] {
        let inner = message::run(Some(inner), ms(0), pending::<()>());
        assert!(!matches!(message::run(Some(outer), ms(0), inner).await, Ok(Ok(()))));
        assert_eq!(events.swap(0, Relaxed), 1);
    }
}

#[tokio::test]
async fn a_job_that_expired_in_the_queue_is_skipped() {
    let value = with_deadline(ms(5), async { message::stamp() }).await;
    std::thread::sleep(ms(20));
    let error = message::run(value.as_deref(), ms(0), async { unreachable!() }).await;
    let cancelled = Cancelled::find(&error.unwrap_err()).unwrap();
    assert!(cancelled.never_started());
    assert_eq!((cancelled.cause(), cancelled.origin()), (Cause::DEADLINE, Some(Origin::Caller)));
}

#[tokio::test(start_paused = true)]
async fn a_job_is_skipped_only_past_the_allowance() {
    let value = with_deadline(Deadline::after(ms(0)) - HOUR, async { message::stamp() }).await;
    assert_about(budget(value.as_deref(), 2 * HOUR).await.unwrap().unwrap(), HOUR);
    assert!(matches!(budget(value.as_deref(), HOUR / 2).await, Err(Error::Cancelled(_))));
}

#[tokio::test(start_paused = true)]
async fn a_running_job_is_stopped_at_the_deadline() {
    let (start, value) = (Instant::now(), value_at(SystemTime::now() + HOUR));
    let result = message::run(Some(&value), ms(0), pending::<()>()).await;
    assert!(matches!(result, Err(Error::Cancelled(it)) if !it.never_started()));
    assert_about(start.elapsed(), HOUR + ms(1));
}

#[tokio::test]
async fn the_allowance_is_not_passed_on_to_the_next_message() {
    let value = value_at(SystemTime::now() + HOUR);
    let stamp = || async { message::stamp().unwrap() };
    let job = async {
        assert_eq!(stamp().await, value);
        assert_eq!(timeout(HOUR + HOUR / 2, stamp()).await.unwrap(), value);
        assert!(timeout(HOUR / 2, stamp()).await.unwrap() < value);
        assert!(shield(3 * HOUR, stamp()).await.unwrap() > value);
    };
    message::run(Some(&value), HOUR, job).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_malformed_value_is_an_error_and_runs_nothing() {
    let (seconds, micros) = ("1767225600", "1767225600000000");
    let others =
        ["", "500", "500m", "-767225600000", "+1767225600000", "0001767225600", "１７６７2"];
    for value in [seconds, micros, "2026-01-01T00:00:00Z"].into_iter().chain(others) {
        let result = message::run(Some(value), ms(0), async { unreachable!() }).await;
        assert_eq!(result, Err::<(), _>(Error::Malformed), "{value}");
    }
    assert!(Error::Malformed.to_string().starts_with("malformed `deadline-unix-ms`: expected"));
}
