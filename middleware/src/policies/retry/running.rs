//! The attempts of one call that are in flight.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::Map};

use super::outcome::{Outcome, Watched};
use crate::{CancelScope, Cancelled, Cause, future::Run, telemetry::retry as telemetry};

pub(super) enum Running<'a, F, T, E> {
    /// One at a time, in the caller's scope, with no allocation.
    Single { index: usize, slot: Pin<&'a mut Option<Watched<F>>> },
    /// Several at once, each in a scope of its own.
    Hedged(Vec<Hedge<F, T, E>>),
}

type Scoped<F, T, E> = Map<Run<F>, fn(Result<Result<T, E>, Cancelled>) -> Result<T, E>>;

pub(super) struct Hedge<F, T, E> {
    index: usize,
    scope: CancelScope,
    attempt: Pin<Box<Watched<Scoped<F, T, E>>>>,
}

impl<'a, F, T, E> Running<'a, F, T, E>
where
    F: Future<Output = Result<T, E>>,
    E: From<Cancelled>,
{
    pub(super) fn new(slot: Pin<&'a mut Option<Watched<F>>>, is_hedged: bool) -> Self {
        if is_hedged { Self::Hedged(Vec::new()) } else { Self::Single { index: 0, slot } }
    }

    pub(super) fn is_empty(&self) -> bool {
        match self {
            Self::Single { slot, .. } => slot.is_none(),
            Self::Hedged(hedges) => hedges.is_empty(),
        }
    }

    /// Adds the attempt that `start` makes. False if it makes none.
    pub(super) fn start(
        &mut self,
        index: usize,
        start: impl FnOnce(Option<&CancelScope>) -> Option<F>,
    ) -> bool {
        match self {
            Self::Single { index: current, slot } => {
                *current = index;
                slot.set(Watched::start(|| start(None)));
                slot.is_some()
            }
            Self::Hedged(hedges) => {
                let scope = crate::policies::new_local_scope(None);
                let attempt = Watched::start(|| {
                    let flatten: fn(Result<Result<T, E>, Cancelled>) -> _ = |raced| raced?;
                    Some(scope.run(scope.enter(|| start(Some(&scope)))?).map(flatten))
                });
                let Some(attempt) = attempt else { return false };
                hedges.push(Hedge { index, scope, attempt: Box::pin(attempt) });
                true
            }
        }
    }

    /// Waits for an attempt to end. With none in flight it is pending, and nothing wakes it.
    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<(usize, Outcome<T, E>)> {
        match self {
            Self::Single { index, slot } => {
                let Some(attempt) = slot.as_mut().as_pin_mut() else { return Poll::Pending };
                let outcome = ready!(attempt.poll(cx));
                slot.set(None);
                Poll::Ready((*index, outcome))
            }
            Self::Hedged(hedges) => {
                for at in 0..hedges.len() {
                    if let Poll::Ready(outcome) = hedges[at].attempt.as_mut().poll(cx) {
                        return Poll::Ready((hedges.remove(at).index, outcome));
                    }
                }
                Poll::Pending
            }
        }
    }

    /// Cancels the attempts that have lost, and drops them.
    ///
    /// Each gets one more poll for its error path. The winner does not wait for their shields,
    /// which finish on tasks of their own.
    pub(super) async fn supersede(&mut self) {
        let Self::Hedged(hedges) = self else { return };
        poll_fn(|cx| {
            for mut loser in hedges.drain(..) {
                loser.scope.cancel(Cause::SUPERSEDED);
                drop(loser.attempt.as_mut().poll(cx));
                telemetry::attempt_ended(loser.index, telemetry::SUPERSEDED, None);
            }
            Poll::Ready(())
        })
        .await;
    }
}
