//! Tasks that stay inside the current scope, and tasks that leave it.

use std::{
    future::Future,
    panic::Location,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio::task::JoinHandle;

use crate::{
    cause::Cause,
    current::{self, Role},
    deadline::Deadline,
    error::Cancelled,
    event,
    limit::Limit,
    race::Race,
    registry::TaskKind,
    spans::Spans,
    tree::{Link, Node, ScopeOptions},
};

/// Spawns a task that inherits the current deadline, cancellation and span.
///
/// When the scope that spawned it ends, a task still running is cancelled with
/// [`Cause::SCOPE_ENDED`], and a warning says so. For work that should go on, use [`detach`]. A
/// request's scope ends with its response body, so a stream's producer can be spawned this way.
///
/// The result follows the rule of [`timeout`](crate::timeout). A client's disconnect drops the task
/// without another poll, as it drops a handler.
///
/// # Cancel safety
///
/// Dropping the handle leaves the task running, as with `tokio::spawn`.
///
/// # Panics
///
/// Outside a tokio runtime.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use std::time::Duration;
/// use tower_deadline::{Deadline, spawn, timeout};
///
/// let limit = Deadline::after(Duration::from_secs(1));
/// let seen = timeout(limit, async { spawn(async { Deadline::current() }).await.unwrap() });
/// assert_eq!(seen.await, Ok(Ok(Some(limit))));
/// # }
/// ```
#[track_caller]
pub fn spawn<F>(future: F) -> JoinHandle<Result<F::Output, Cancelled>>
where
    F: Future<Output: Send> + Send + 'static,
{
    let parent = Node::current();
    let link = if current::get_role() == Role::Inherited { Link::Nested } else { Link::Spawned };
    let scope = ScopeOptions { link, is_concurrent: true, ..ScopeOptions::default() };
    spawn_in(scope.start(parent), TaskKind::Spawned, Spans::current(), future)
}

/// Spawns a task that outlives the current scope, on a budget of its own.
///
/// Use it for the audit record or the cache refresh that the caller should not wait for. Nothing
/// but `limit` cancels it, and [`Tracker::drain`](crate::Tracker::drain) waits for it. It runs in
/// a span of its own, in the current trace.
///
/// The result follows the rule of [`timeout`](crate::timeout).
///
/// # Cancel safety
///
/// Dropping the handle leaves the task running, as with `tokio::spawn`.
///
/// # Panics
///
/// Outside a tokio runtime.
#[track_caller]
pub fn detach<F>(limit: impl Into<Deadline>, future: F) -> JoinHandle<Result<F::Output, Cancelled>>
where
    F: Future<Output: Send> + Send + 'static,
{
    let settings = Node::current().and_then(|scope| scope.custom_settings());
    let scope = ScopeOptions { settings, ..ScopeOptions::limited(Limit::local(limit.into())) };
    spawn_in(scope.start(None), TaskKind::Detached, Spans::detached(), future)
}

#[track_caller]
fn spawn_in<F>(
    scope: Arc<Node>,
    kind: TaskKind,
    spans: Spans,
    future: F,
) -> JoinHandle<Result<F::Output, Cancelled>>
where
    F: Future<Output: Send> + Send + 'static,
{
    let tracked = scope.settings().registry.track(kind);
    let race = Race::starting_now(scope, future);
    tokio::spawn(tracked.until_dropped(Task { race, spans, spawned_at: Location::caller() }))
}

pin_project! {
    // An async block would reserve room for the future twice: once captured, and once pinned.
    struct Task<F> {
        #[pin]
        race: Race<F>,
        spans: Spans,
        spawned_at: &'static Location<'static>,
    }
}

impl<F: Future> Future for Task<F> {
    type Output = Result<F::Output, Cancelled>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.spans.in_scope(|| {
            let result = ready!(this.race.poll_result(cx, Duration::ZERO));
            if result.as_ref().is_err_and(|error| error.cause() == Cause::SCOPE_ENDED) {
                event::spawn_outlived_scope(this.spawned_at);
            }
            Poll::Ready(result)
        })
    }
}
