//! A scope as a value.

use std::{
    fmt,
    future::Future,
    iter,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio_util::sync::CancellationToken;

use crate::{
    cause::Cause,
    deadline::Deadline,
    error::Cancelled,
    limit::Limit,
    race::Race,
    spans::Spans,
    token::token_of,
    tree::{Link, Listener, Node, ScopeOptions},
    wait::WaitForCancellation,
};

/// A scope as a value, for actors, threads and tests.
///
/// [`CancelScope::new`] makes a child of the current scope, so it is also how to carry the current
/// deadline and cancellation somewhere else. No handle can cancel a scope above it. Clones are the
/// same scope: to let others watch without letting them cancel, give them a [`child`](Self::child).
///
/// Dropping a handle cancels no work. A handle that is live when its request is cancelled counts as
/// a possible stream producer, so the server layer ends a late gRPC reply with an error.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// use tower_deadline::{CancelScope, Cause};
///
/// let hedge = CancelScope::new();
/// let slower = tokio::spawn(hedge.run(std::future::pending::<()>()));
///
/// hedge.cancel(Cause::SUPERSEDED);
/// assert_eq!(slower.await.unwrap().unwrap_err().cause(), Cause::SUPERSEDED);
/// # }
/// ```
#[derive(Clone)]
pub struct CancelScope {
    node: Arc<Node>,
    hides_spans: bool,
}

impl CancelScope {
    /// A child of the current scope, or a scope with no deadline if there is none.
    #[must_use]
    pub fn new() -> Self {
        Self::start(ScopeOptions::default(), Node::current())
    }

    /// A child of the current scope, if there is one.
    #[must_use]
    pub fn current() -> Option<Self> {
        Node::current().map(|parent| Self::start(ScopeOptions::default(), Some(parent)))
    }

    /// A scope that inherits nothing: no deadline, no cancellation and no span.
    ///
    /// Use it for whatever outlives the request that happens to start it: a connection, a watch, a
    /// lazily built client.
    ///
    /// ```
    /// # use tower_deadline_core as tower_deadline;
    /// # async fn connect() {}
    /// # async fn example() -> Result<(), tower_deadline::Cancelled> {
    /// let client = tower_deadline::CancelScope::root().run(connect()).await?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn root() -> Self {
        Self { hides_spans: true, ..Self::start(ScopeOptions::default(), None) }
    }

    /// A child of the current scope that is also cancelled, with `cause`, when `token` is.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime: a task watches the token for as long as the scope lives.
    #[must_use]
    pub fn from_token(token: CancellationToken, cause: Cause) -> Self {
        let scope = Self::new();
        if token.is_cancelled() {
            scope.cancel(cause);
        }
        let (node, is_over) = (Arc::downgrade(&scope.node), CancellationToken::new());
        // The guard is dropped when the scope is cancelled or freed, which ends the task.
        drop(scope.node.listen(Listener::Guard(Box::new(is_over.clone().drop_guard()))));
        tokio::spawn(async move {
            if is_over.run_until_cancelled(token.cancelled()).await.is_some()
                && let Some(node) = node.upgrade()
            {
                node.cancel(cause);
            }
        });
        scope
    }

    pub(crate) fn start(options: ScopeOptions, parent: Option<Arc<Node>>) -> Self {
        // A handle may go to another task or thread. One that is born cancelled has started no work.
        let is_concurrent = parent.as_ref().is_some_and(|parent| !parent.is_cancelled());
        let node = ScopeOptions { is_handle: true, is_concurrent, ..options }.start(parent);
        Self { node, hides_spans: false }
    }

    /// A child of this scope.
    #[must_use]
    pub fn child(&self) -> Self {
        self.child_with(ScopeOptions::default())
    }

    /// A child of this scope that ends no later than `limit`.
    #[must_use]
    pub fn child_until(&self, limit: impl Into<Deadline>) -> Self {
        self.child_with(ScopeOptions::limited(Limit::local(limit.into())))
    }

    /// A child that, like a [`shield`](crate::shield), only `limit` or its own handle can cancel.
    ///
    /// It is for cleanup that you drive yourself: no race waits for it, and no ceiling shortens it.
    #[must_use]
    pub fn shielded_child(&self, limit: impl Into<Deadline>) -> Self {
        let limited = ScopeOptions::limited(Limit::local(limit.into()));
        self.child_with(ScopeOptions { link: Link::Shielded, ..limited })
    }

    fn child_with(&self, options: ScopeOptions) -> Self {
        Self { hides_spans: self.hides_spans, ..Self::start(options, Some(self.node.clone())) }
    }

    /// Cancels this scope and all below it. Nothing changes if it is cancelled already.
    pub fn cancel(&self, cause: Cause) {
        self.node.cancel(cause);
    }

    /// The earliest deadline at or above this scope.
    #[must_use]
    pub fn deadline(&self) -> Option<Deadline> {
        self.node.deadline()
    }

    /// Why this scope is cancelled, if it is. Reading it changes no result.
    #[must_use]
    pub fn cause(&self) -> Option<Cause> {
        self.peek().map(|cancelled| cancelled.cause())
    }

    /// Returns the scope's cancellation, for bookkeeping that does not change any result.
    ///
    /// After [`check`](Self::check) has failed, an enclosing [`timeout`](crate::timeout) returns
    /// `Err` even if the work finishes. After this method it still keeps a late value.
    #[must_use]
    pub fn peek(&self) -> Option<Cancelled> {
        self.node.peek()
    }

    /// Like [`check`](crate::check), for this scope.
    ///
    /// # Errors
    ///
    /// The scope's [`Cancelled`].
    pub fn check(&self) -> Result<(), Cancelled> {
        self.node.check()
    }

    /// Waits until this scope is cancelled.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub fn cancelled(&self) -> WaitForCancellation {
        WaitForCancellation::of(self.node.clone())
    }

    /// Whether `other` is this scope or was started inside it, through shields too.
    #[must_use]
    pub fn contains(&self, other: &Self) -> bool {
        iter::successors(Some(&other.node), |node| node.parent())
            .any(|node| Arc::ptr_eq(node, &self.node))
    }

    /// Runs `future` inside this scope, by the rules of [`timeout`](crate::timeout).
    ///
    /// # Cancel safety
    ///
    /// Dropping this drops `future` at once. It does not cancel the scope.
    pub fn run<F: IntoFuture>(&self, future: F) -> Run<F::IntoFuture> {
        let race = Race::new(None, future.into_future());
        Run {
            // A handle's owner has asked to hear of every cancellation.
            race: if self.node.is_handle() { race.into_root() } else { race },
            scope: self.node.clone(),
            grace: Duration::ZERO,
            spans: self.hides_spans.then(|| Box::new(Spans::root())),
        }
    }

    /// Calls `work` with this as the current scope, on any thread.
    pub fn enter<R>(&self, work: impl FnOnce() -> R) -> R {
        let work = || self.node.enter(work);
        if self.hides_spans { Spans::root().in_scope(work) } else { work() }
    }

    /// A token that is cancelled with this scope, for code that takes one.
    ///
    /// A stream's producer that stops on the token must keep this handle too. A token cannot show
    /// whether it is still held, so the server layer could take the truncated stream for a unary reply.
    ///
    /// After this handle is dropped, the token still follows the scope's deadline and its ancestors,
    /// and that of a [`root`](Self::root) stays live. It is also cancelled once the enclosing request
    /// or `timeout` has ended and no handle to that is left. A scope from
    /// [`child_until`](Self::child_until) that has given out a token stays in memory until its deadline.
    ///
    /// # Panics
    ///
    /// If the scope has a deadline, outside a tokio runtime with timers enabled.
    #[must_use]
    pub fn token(&self) -> CancellationToken {
        token_of(&self.node)
    }
}

impl Node {
    /// Returns a handle to this scope, for code that keeps the handle on the current task.
    #[must_use]
    pub fn into_handle(self: Arc<Self>) -> CancelScope {
        CancelScope { node: self, hides_spans: false }
    }
}

impl Default for CancelScope {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for CancelScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt(f)
    }
}

pin_project! {
    /// The future of [`CancelScope::run`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct Run<F> {
        #[pin]
        race: Race<F>,
        scope: Arc<Node>,
        grace: Duration,
        spans: Option<Box<Spans>>,
    }
}

impl<F> Run<F> {
    /// See [`Timeout::grace`](crate::future::Timeout::grace).
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }
}

impl<F: Future> Future for Run<F> {
    type Output = Result<F::Output, Cancelled>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        this.race.as_mut().start(|| Some(this.scope.clone()));
        let poll = || this.race.poll_result(cx, *this.grace);
        match this.spans {
            Some(spans) => spans.in_scope(poll),
            None => poll(),
        }
    }
}
