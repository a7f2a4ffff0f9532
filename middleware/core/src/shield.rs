//! Work that must finish once it has started.

use std::{
    fmt,
    future::{Future, poll_fn},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::runtime::Handle;

use crate::{
    deadline::Deadline,
    error::Cancelled,
    event,
    hold::Hold,
    limit::Limit,
    race::Race,
    registry::TaskKind,
    spans::Spans,
    tree::{Link, Node, ScopeOptions},
};

/// Runs `future` on a budget of its own, hidden from every outer cancellation.
///
/// Use it for the commit, the unlock, the refund. Races around it wait for it, while the server
/// layer still answers its caller on time. A [`timeout`](crate::timeout) inside still fires. A
/// duration counts from the first poll.
///
/// After a client's disconnect, the handler is kept until its shields end. If it waits for an
/// unshielded outgoing call meanwhile, it is dropped, and its running shields finish on tasks.
///
/// A shield that is entered after a cancellation ends at most 30 s after that cancellation (the
/// server layer's `shield_ceiling`), so a chain of them cannot run forever. No shield survives the
/// end of its runtime or its process.
///
/// # Task-locals
///
/// A shield can outlive the middleware around it. It then runs on another task, together with the
/// rest of its handler, and keeps the current span but none of your task-locals. Carry one in with
/// `KEY.scope(KEY.get(), future)`, and put any later code that reads it inside the shield too. The
/// same goes for a handler that is in a grace period, or in the cleanup of `scope::run`.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # use std::time::Duration;
/// tokio::task_local!(static TENANT: u32);
///
/// # async fn commit(_: u32) {}
/// # async fn example() -> Result<(), tower_deadline::Cancelled> {
/// let work = async { commit(TENANT.get()).await };
/// tower_deadline::shield(Duration::from_secs(5), TENANT.scope(TENANT.get(), work)).await
/// # }
/// ```
///
/// # Errors
///
/// [`Cancelled`], if the shield's own limit passes.
///
/// # Cancel safety
///
/// Once polled, it finishes: if `select!`, `try_join!` or anything else drops it, `future` moves
/// to a task that [`Tracker::drain`](crate::Tracker::drain) waits for, and its output is discarded.
/// Before the first poll nothing has started, and nothing runs.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use std::time::Duration;
/// use tower_deadline::{shield, timeout};
///
/// let commit = async {
///     tokio::time::sleep(Duration::from_secs(2)).await;
///     "committed"
/// };
/// let result = timeout(Duration::from_secs(1), shield(Duration::from_secs(5), commit)).await;
/// assert_eq!(result, Ok(Ok("committed")));
/// # }
/// ```
pub fn shield<L, F>(limit: L, future: F) -> Shield<F, L>
where
    L: Into<Deadline>,
    F: Future + Send + 'static,
{
    Shield { unstarted: Some((limit, future)), label: None, running: None, hold: None }
}

/// The future of [`shield`].
#[must_use = "futures do nothing unless polled"]
pub struct Shield<F: Future + Send + 'static, L = Duration> {
    unstarted: Option<(L, F)>,
    label: Option<&'static str>,
    running: Option<Running<F>>,
    hold: Option<Hold>,
}

// The future is pinned only once it is in its box.
impl<F: Future + Send + 'static, L> Unpin for Shield<F, L> {}

impl<F: Future + Send + 'static, L> Shield<F, L> {
    /// Names the limit, in its error and in its events.
    pub fn label(mut self, label: &'static str) -> Self {
        self.label = Some(label);
        self
    }
}

impl<F: Future + Send + 'static, L: Into<Deadline>> Future for Shield<F, L> {
    type Output = Result<F::Output, Cancelled>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // It is taken out while it is polled, so that a panic drops it and no task resumes it.
        let mut running = match self.running.take() {
            Some(running) => running,
            None => {
                let (limit, future) = self.unstarted.take().expect("polled after it finished");
                let limit = Limit { label: self.label, ..Limit::local(limit.into()) };
                Running::start(limit, future)
            }
        };
        let polled = running.poll(cx);
        self.running = polled.is_pending().then_some(running);
        let until = self.running.as_ref().and_then(Running::latest_end);
        Hold::update(&mut self.hold, until);
        polled
    }
}

impl<F: Future + Send + 'static, L> Drop for Shield<F, L> {
    fn drop(&mut self) {
        let Some(mut running) = self.running.take() else { return };
        let Ok(runtime) = Handle::try_current() else { return };
        let tracked = running.race.scope().settings().registry.track(TaskKind::Shield);
        let spans = running.spans.clone();
        let finish = poll_fn(move |cx| spans.in_scope(|| running.poll(cx).map(drop)));
        runtime.spawn(tracked.until_dropped(finish));
    }
}

impl<F: Future + Send + 'static, L> fmt::Debug for Shield<F, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shield").field("label", &self.label).finish_non_exhaustive()
    }
}

struct Running<F> {
    race: Pin<Box<Race<F>>>,
    spans: Spans,
    /// The ceiling, if that is what ends this shield.
    ceiling: Option<Duration>,
}

impl<F: Future> Running<F> {
    fn start(mut limit: Limit, future: F) -> Self {
        let parent = Node::current();
        let ceiling = parent.as_ref().filter(|parent| parent.check_deadline()).and_then(|parent| {
            let ceiling = parent.settings().shield_ceiling;
            let end = parent.cancellation()?.at + ceiling;
            (end < limit.deadline).then(|| {
                limit.deadline = end;
                ceiling
            })
        });
        let scope = ScopeOptions { link: Link::Shielded, ..ScopeOptions::limited(limit) };
        let race = Box::pin(Race::starting_now(scope.start(parent), future));
        Self { race, spans: Spans::current(), ceiling }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<F::Output, Cancelled>> {
        // The race outside stops waiting at this shield's limit, perhaps before the timer fires.
        self.race.scope().check_deadline();
        let result = ready!(self.race.as_mut().poll_result(cx, Duration::ZERO));
        if let (Err(error), Some(ceiling)) = (&result, self.ceiling) {
            event::shield_ceiling_reached(error.label(), ceiling);
        }
        Poll::Ready(result)
    }

    /// The shield's own limit, or that of a longer shield inside it.
    fn latest_end(&self) -> Option<Deadline> {
        self.race.scope().deadline().max(self.race.scope().held_until())
    }
}
