//! Scopes whose children all end, and whose cleanup always runs.
//!
//! Cancellation drops a future at whatever `.await` it has reached, so the unlock written after
//! that wait is never sent. Registered as a finalizer, it is sent however the scope ends:
//!
//! ```
//! # use std::{io, time::Duration};
//! # async fn lock(_: &str) -> io::Result<u64> { Ok(7) }
//! # async fn unlock(_: u64) -> io::Result<()> { Ok(()) }
//! # async fn reprice(_: u64) -> io::Result<()> { Ok(()) }
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! use tower_deadline::scope;
//!
//! let repriced = scope::run(|scope| async move {
//!     let release = |lease, _exit| async move { Ok(unlock(lease).await?) };
//!     let lease = scope.acquire(Duration::from_secs(1), lock("prices"), "unlock", release).await?;
//!     scope.spawn(reprice(lease));
//!     Ok(())
//! });
//! repriced.await.unwrap();
//! # }
//! ```
//!
//! For a single step that must not be interrupted, a [`shield`](crate::shield) is enough.

mod child;
mod error;
mod finalizer;
mod handle;
mod members;

use std::{
    future::poll_fn,
    panic::resume_unwind,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;

use self::members::Members;
pub use self::{
    child::Child,
    error::{CleanupError, Error},
    finalizer::{Exit, Finalizer},
    handle::Scope,
};
use super::{Panic, check_before_start};
use crate::{Cancelled, Cause};

/// Why the rest of a scope is cancelled when its body or one of its children fails or panics.
pub const SIBLING_FAILED: Cause = Cause::custom("sibling_failed");

fn ended() -> Cancelled {
    Cancelled::new(Cause::SCOPE_ENDED).record_refusal()
}

/// Runs `body`, waits for its children, and then runs its finalizers, last first.
///
/// The body and the children share the current deadline, each by the rules of
/// [`timeout`](crate::timeout), and the first of them to fail cancels the rest. Races around the
/// scope wait until its cleanup has ended; the server layer still answers its caller on time.
///
/// Only [`Scope::spawn`] makes a child. Finalizers do not wait for other tasks, and a
/// [`shield`](crate::shield) that `select!` or `try_join!` drops in the body becomes one of those.
///
/// # Errors
///
/// The first failure of the body or a child, a cancellation included, together with that of every
/// finalizer that failed. If the caller is already cancelled, `body` is not called.
///
/// # Panics
///
/// Outside a tokio runtime. A panic of the body or a child goes on after the finalizers have run.
///
/// # Cancel safety
///
/// Once polled, it finishes: if it is dropped, the scope is cancelled with [`Cause::REQUESTED`]
/// and winds down in the same order on a task that [`Tracker::drain`](crate::Tracker::drain) waits
/// for. That is why `body` is `'static`: a commit that it has shielded still precedes the unlock.
pub async fn run<B, F, T, E>(body: B) -> Result<T, Error<E>>
where
    B: FnOnce(Scope<E>) -> F + Send + 'static,
    F: Future<Output = Result<T, E>> + Send + 'static,
    T: Send + 'static,
    E: From<Cancelled> + Send + 'static,
{
    check_before_start().await?;
    let (members, body_membership) = Members::new();
    let scope = Scope::new(members.downgrade());
    let (in_enclosing, handle) = (members::join_enclosing(), scope.clone());

    let work_and_cleanup = async move {
        let _in_enclosing = in_enclosing;
        let body = async { body(handle.clone()).await };
        let value = handle.supervise(&body_membership, body).await;
        drop(body_membership);
        let wind_down = async {
            members.all_ended().await;
            handle.finalize().await
        };
        // The grace is unlimited, because every child and finalizer has its own limit.
        let cleanup = handle.cancel_scope().run(wind_down).grace(Duration::MAX).await;
        handle.settle(value, cleanup.unwrap_or_default())
    };
    let mut running = Running { scope, work_and_cleanup: Some(Box::pin(work_and_cleanup)) };
    poll_fn(|cx| running.poll(cx)).await.unwrap_or_else(|panic| resume_unwind(panic))
}

type Ending<T, E> = Result<Result<T, Error<E>>, Panic>;

/// A scope's work and its cleanup, which move to a task if this is dropped unfinished.
struct Running<T: Send + 'static, E: Send + 'static> {
    scope: Scope<E>,
    work_and_cleanup: Option<BoxFuture<'static, Ending<T, E>>>,
}

impl<T: Send, E: Send> Running<T, E> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Ending<T, E>> {
        // It is taken out while it is polled, so that no task resumes it after a panic.
        let mut work_and_cleanup = self.work_and_cleanup.take().expect("polled after it finished");
        let polled = work_and_cleanup.as_mut().poll(cx);
        self.work_and_cleanup = polled.is_pending().then_some(work_and_cleanup);
        polled
    }
}

impl<T: Send, E: Send> Drop for Running<T, E> {
    fn drop(&mut self) {
        if let Some(work_and_cleanup) = self.work_and_cleanup.take() {
            self.scope.cancel_with(Cause::REQUESTED);
            self.scope.finish_on_a_task(work_and_cleanup);
        }
    }
}
