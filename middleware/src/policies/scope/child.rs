//! A scope's child: the handle that the body awaits, and the task that runs it.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::FutureExt;
use tokio::task::JoinHandle;

use super::{Scope, ended, members::Membership};
use crate::{Cancelled, Cause};

/// A child's value, for a body that needs it.
///
/// It gives [`Cancelled`] if the child did not succeed. The child's own error goes to the scope.
///
/// # Cancel safety
///
/// It is cancel safe. Dropping it leaves the child running, and the scope still waits for it.
#[derive(Debug)]
pub struct Child<T>(pub(super) Option<JoinHandle<Result<T, Cancelled>>>);

impl<T> Future for Child<T> {
    type Output = Result<T, Cancelled>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let task = self.0.as_mut().ok_or_else(ended)?;
        // Panics are caught on the task, so only the end of the runtime can lose it.
        let joined = ready!(task.poll_unpin(cx)).map_err(|_| Cancelled::new(Cause::SHUTDOWN));
        Poll::Ready(joined?)
    }
}

/// What a child's task holds. Dropping it unfinished fails the scope, before its membership ends.
pub(super) struct ChildTask<E: From<Cancelled> + Send + 'static> {
    scope: Scope<E>,
    membership: Membership,
    is_done: bool,
}

impl<E: From<Cancelled> + Send + 'static> ChildTask<E> {
    pub(super) fn new(scope: Scope<E>, membership: Membership) -> Self {
        Self { scope, membership, is_done: false }
    }

    pub(super) async fn run<T>(
        mut self,
        child: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Cancelled> {
        let result = self.scope.supervise(&self.membership, child).await;
        self.is_done = true;
        result
    }
}

impl<E: From<Cancelled> + Send + 'static> Drop for ChildTask<E> {
    fn drop(&mut self) {
        if !self.is_done {
            let cancelled = self.scope.cancel_with(Cause::SHUTDOWN);
            self.scope.fail(cancelled.into());
        }
    }
}
