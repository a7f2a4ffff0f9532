//! The handle through which a scope gains children and finalizers.

use std::{
    fmt,
    future::poll_fn,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tower_deadline_core::raw::{Node, Spans, TaskKind};

use super::{
    Child, CleanupError, Ending, Error, Exit, Finalizer, SIBLING_FAILED,
    child::ChildTask,
    ended,
    finalizer::Registered,
    members::{Membership, WeakMembership},
};
use crate::{
    BoxError, CancelScope, Cancelled, Cause, Deadline, blocking, detach,
    policies::{Panic, check_before_start, lock},
    shield,
};

/// A running scope, whose body and children fail with `E`. Clones are the same scope.
pub struct Scope<E>(Arc<Shared<E>>);

struct Shared<E> {
    cancel: CancelScope,
    /// The node of `cancel`, which has the tracker, and one timer for all the children.
    node: Arc<Node>,
    members: WeakMembership,
    /// Kept so that a scope dropped on a plain thread is still cleaned up.
    runtime: Handle,
    state: Mutex<State<E>>,
}

struct State<E> {
    exit: Exit,
    error: Option<E>,
    panic: Option<Panic>,
    /// `None` once they have all run.
    finalizers: Option<Vec<Registered>>,
}

impl<E: From<Cancelled> + Send + 'static> Scope<E> {
    /// Starts a child on a task of its own. If it fails, so does the scope.
    ///
    /// The child is not started if the scope is cancelled or has ended.
    pub fn spawn<F, T>(&self, child: F) -> Child<T>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
    {
        Child(self.0.members.join().map(|membership| {
            let task = ChildTask::new(self.clone(), membership);
            // The child's race is in `supervise`, so the task needs no scope of its own.
            let spans = Spans::current();
            let mut child = Box::pin(task.run(child));
            let in_spans = poll_fn(move |cx| spans.in_scope(|| child.as_mut().poll(cx)));
            self.0.runtime.spawn(self.0.node.settings().track(TaskKind::Spawned, in_spans))
        }))
    }

    /// Takes a resource and registers its release, with no moment in between to be cancelled in.
    ///
    /// `acquire` runs in a [`shield`] of `limit`. `release` gets a clone of the resource, so put
    /// one that cannot be cloned in an `Arc`. It is a finalizer, as for [`defer`](Self::defer).
    ///
    /// # Errors
    ///
    /// That of `acquire`, or a [`Cancelled`] if `limit` passes. Nothing is started if the caller
    /// is already cancelled or the scope has ended.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the acquisition finishes. The scope waits for it, and releases what it took.
    pub async fn acquire<R, F>(
        &self,
        limit: impl Into<Deadline>,
        acquire: impl Future<Output = Result<R, E>> + Send + 'static,
        finalizer: impl Into<Finalizer>,
        release: impl FnOnce(R, Exit) -> F + Send + 'static,
    ) -> Result<R, E>
    where
        R: Clone + Send + 'static,
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        check_before_start().await?;
        let membership = self.0.members.join().ok_or_else(ended)?;
        let (scope, finalizer) = (self.clone(), finalizer.into());
        let acquire = async move {
            let resource = membership.enclose(acquire).await?;
            let held = resource.clone();
            scope.defer(finalizer, |exit| release(held, exit));
            Ok(resource)
        };
        shield(limit.into(), acquire).await?
    }

    /// Runs the body or a child, and records how it failed.
    pub(super) async fn supervise<T>(
        &self,
        membership: &Membership,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Cancelled> {
        let work = async {
            check_before_start().await?;
            // The error is recorded in here, because the race discards a result that saw the cancellation.
            work.await.map_err(|error| self.fail(error))
        };
        let raced = membership.enclose(self.0.cancel.run(work));
        match AssertUnwindSafe(raced).catch_unwind().await {
            Ok(Ok(Ok(value))) => Ok(value),
            Ok(Ok(Err(cancelled)) | Err(cancelled)) => {
                self.fail(cancelled.into());
                Err(cancelled)
            }
            Err(panic) => {
                let mut state = lock(&self.0.state);
                state.exit = Exit::Panicked;
                let later =
                    if state.panic.is_some() { Some(panic) } else { state.panic.replace(panic) };
                drop((state, later));
                Err(self.cancel_with(SIBLING_FAILED))
            }
        }
    }

    pub(super) fn fail(&self, error: E) -> Cancelled {
        let exit = self.0.cancel.peek().map_or(Exit::Failed, |it| Exit::Cancelled(it.cause()));
        let mut state = lock(&self.0.state);
        if state.exit == Exit::Succeeded {
            (state.exit, state.error) = (exit, Some(error));
        }
        drop(state);
        self.cancel_with(SIBLING_FAILED)
    }

    pub(super) fn settle<T>(
        &self,
        value: Result<T, Cancelled>,
        cleanup: Vec<CleanupError>,
    ) -> Ending<T, E> {
        self.0.node.end();
        let mut state = lock(&self.0.state);
        let (panic, work) = (state.panic.take(), state.error.take());
        drop(state);
        match (panic, value) {
            (Some(panic), _) => Err(panic),
            (None, Ok(value)) if work.is_none() && cleanup.is_empty() => Ok(Ok(value)),
            (None, _) => Ok(Err(Error { work, cleanup })),
        }
    }
}

impl<E> Scope<E> {
    /// Registers cleanup, to run exactly once after the body and every child have ended.
    ///
    /// Finalizers run one at a time, last first, hidden from cancellation and each on the budget
    /// that [`Finalizer`] describes; a plain label will do for one. A failure or a panic is
    /// reported and stops no other. One registered after the scope has ended runs at once.
    ///
    /// The error is a `Box<dyn Error + Send + Sync>`, so that a block that ends in `Ok(())` needs
    /// no annotation. Call a function with another error type as `async { Ok(close().await?) }`.
    pub fn defer<F>(
        &self,
        finalizer: impl Into<Finalizer>,
        cleanup: impl FnOnce(Exit) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let registered = Registered::new(finalizer.into(), Box::new(|exit| cleanup(exit).boxed()));
        let mut state = lock(&self.0.state);
        if let Some(finalizers) = &mut state.finalizers {
            return finalizers.push(registered);
        }
        let (cancel, exit) = (self.0.cancel.clone(), state.exit);
        drop(state);
        self.finish_on_a_task(async move { registered.run(&cancel, exit).await });
    }

    /// How many [blocking closures](blocking) were abandoned in here and are still running.
    ///
    /// Those of children, finalizers and nested scopes count too.
    #[must_use]
    pub fn abandoned(&self) -> usize {
        blocking::abandoned_in(&self.0.cancel)
    }

    pub(super) fn new(members: WeakMembership) -> Self {
        let finalizers = Some(Vec::new());
        let state = State { exit: Exit::Succeeded, error: None, panic: None, finalizers }.into();
        let (cancel, runtime) = (CancelScope::new(), Handle::current());
        let node = cancel.enter(Node::current).expect("the scope is entered");
        node.start_timer();
        Self(Arc::new(Shared { cancel, node, members, runtime, state }))
    }

    pub(super) fn cancel_scope(&self) -> &CancelScope {
        &self.0.cancel
    }

    pub(super) async fn finalize(&self) -> Vec<CleanupError> {
        let mut errors = Vec::new();
        while let Some((finalizer, exit)) = self.next_finalizer() {
            errors.extend(finalizer.run(&self.0.cancel, exit).await.err());
        }
        errors
    }

    fn next_finalizer(&self) -> Option<(Registered, Exit)> {
        let mut state = lock(&self.0.state);
        state.finalizers.take_if(|finalizers| finalizers.is_empty());
        Some((state.finalizers.as_mut()?.pop()?, state.exit))
    }

    /// Runs `work`, which has limits of its own, on the scope's runtime and under its tracker.
    pub(super) fn finish_on_a_task(&self, work: impl Future<Output: Send> + Send + 'static) {
        let _runtime = self.0.runtime.enter();
        self.0.cancel.enter(|| detach(Duration::MAX, work));
    }

    /// Returns the scope's first cancellation, which may be an earlier one.
    pub(super) fn cancel_with(&self, cause: Cause) -> Cancelled {
        self.0.cancel.cancel(cause);
        self.0.cancel.peek().expect("it was just cancelled")
    }
}

impl<E> Clone for Scope<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E> fmt::Debug for Scope<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.cancel.fmt(f)
    }
}
