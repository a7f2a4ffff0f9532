//! Deadlines on messages, for Kafka, NATS or a table of jobs.
//!
//! Time in a queue must count, so a message carries an instant on the wall clock and not a budget.
//! The producer puts [`stamp`] in a header or a column, and the consumer passes it to [`run`]:
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! use std::{collections::HashMap, time::Duration};
//! use tower_deadline::{Deadline, message, with_deadline};
//!
//! let mut headers = HashMap::new();
//! with_deadline(Duration::from_secs(60), async {
//!     headers.extend(message::stamp().map(|value| (message::HEADER, value)));
//! })
//! .await;
//!
//! let value = headers.get(message::HEADER).map(String::as_str);
//! let job = async { Deadline::current().is_some() };
//! assert_eq!(message::run(value, Duration::from_millis(100), job).await, Ok(true));
//! # }
//! ```
//!
//! The types are those of OpenTelemetry's `Injector::set` and `Extractor::get`, so a carrier that
//! you have written for trace context serves here too.

use std::{
    error, fmt,
    num::NonZero,
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;
use tower_deadline_core::{
    Outcome,
    raw::{Limit, Node},
};

use crate::{Cancelled, Deadline, Origin};

/// The name for the header. Its value is the milliseconds since the Unix epoch, in 13 digits.
pub const HEADER: &str = "deadline-unix-ms";

/// The years 2001 to 2286. A budget, or an instant in another unit, falls outside them.
const UNIX_MILLIS: RangeInclusive<u64> = 1_000_000_000_000..=9_999_999_999_999;

/// Returns the current deadline as the value for [`HEADER`], or `None` if there is no deadline.
///
/// Only the deadline travels. A disconnect or any other cancellation does not reach the consumer.
#[must_use]
pub fn stamp() -> Option<String> {
    let scope = Node::current()?;
    let deadline = scope.deadline()?;
    let (now, since_epoch) = now();
    let at = (since_epoch + (deadline.instant() - now)).saturating_sub(now - deadline.instant());
    // The allowance for skew is not passed on, or a job that queues itself again would never expire.
    let received = scope.find_job_deadline().filter(|&(received, _)| deadline <= received);
    let at = received.map_or(at, |(_, unix_ms)| at.min(Duration::from_millis(unix_ms.get())));
    // A later instant would be read as malformed, and its job would be lost.
    Some(at.as_millis().min((*UNIX_MILLIS.end()).into()).to_string())
}

/// Runs `job` until the deadline in `value`, by the rules of [`timeout`](crate::timeout).
///
/// `skew` is how far this machine's clock may be ahead of the producer's. It is added to the
/// deadline, so that no job is given up early. The wall clock is read once, at this call.
///
/// With no value the job gets no deadline of its own. The current scope applies in either case.
/// A job that expires is reported in a `deadline.expired` event with the label `message`.
///
/// # Errors
///
/// See [`Error`]. A job that is malformed or has already expired is never polled.
///
/// # Cancel safety
///
/// Dropping this drops `job` at once.
pub fn run<F: IntoFuture>(
    value: Option<&str>,
    skew: Duration,
    job: F,
) -> impl Future<Output = Result<F::Output, Error>> + use<F> {
    let received = value.map(|value| Received::parse(value, skew)).transpose();
    let job = job.into_future();
    async move {
        let received = received?;
        let limit = received.map(Received::limit);
        let unix_ms = received.and_then(|job| NonZero::new(job.since_epoch.as_millis() as u64));
        let node = Node::for_job(limit, unix_ms);
        let scope = node.clone().into_handle();
        let budget = limit.map(|limit| limit.deadline.remaining());

        let (error, outcome) = match scope.check() {
            Err(error) => (error.record_refusal(), Outcome::Refused),
            Ok(()) => {
                let mut has_returned = false;
                let job = async {
                    let output = job.await;
                    has_returned = true;
                    output
                };
                let result = scope.run(job).await;
                match result {
                    Ok(output) => return Ok(output),
                    Err(error) if has_returned => (error, Outcome::LateError),
                    Err(error) => (error, Outcome::Dropped),
                }
            }
        };
        let expiry = node.cancellation().filter(|cancellation| cancellation.is_expiry());
        if let Some(expiry) =
            expiry.filter(|expiry| limit.is_some_and(|own| own.deadline == expiry.at))
        {
            expiry.report_expiry(budget, outcome, false);
        }
        Err(Error::Cancelled(error))
    }
}

/// Reads tokio's clock and the wall clock.
fn now() -> (Instant, Duration) {
    (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// The deadline of the message that a job is running under.
#[derive(Clone, Copy)]
struct Received {
    /// As it was written.
    since_epoch: Duration,
    /// On this machine, with the allowance for skew.
    deadline: Deadline,
}

impl Received {
    fn parse(value: &str, skew: Duration) -> Result<Self, Error> {
        let millis =
            value.parse::<u64>().ok().filter(|it| value.len() == 13 && UNIX_MILLIS.contains(it));
        let since_epoch = Duration::from_millis(millis.ok_or(Error::Malformed)?);
        let (due, (now, wall)) = (since_epoch.saturating_add(skew), now());
        let deadline = Deadline::at(now) + due.saturating_sub(wall) - wall.saturating_sub(due);
        Ok(Self { since_epoch, deadline })
    }

    fn limit(self) -> Limit {
        Limit { deadline: self.deadline, origin: Origin::Caller, label: Some("message") }
    }
}

/// Why [`run`] has no result for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The value is not an instant as [`stamp`] writes one. The job was not run.
    Malformed,
    /// The deadline passed, or the consumer's own scope was cancelled.
    ///
    /// If the job was skipped, [`Cancelled::never_started`] is true.
    Cancelled(Cancelled),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed => write!(
                f,
                "malformed `{HEADER}`: expected the milliseconds since the Unix epoch in 13 digits, \
                 such as 1767225600000"
            ),
            Self::Cancelled(cancelled) => cancelled.fmt(f),
        }
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        match self {
            Self::Malformed => None,
            Self::Cancelled(cancelled) => cancelled.source(),
        }
    }
}
