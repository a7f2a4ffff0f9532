//! Chooses which attempt's result the caller gets.
//!
//! It is the last one that says something about the dependency. Above all, an error whose
//! `never_started()` is true must not stand for a call of which another attempt ran.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use pin_project_lite::pin_project;
use tower_deadline_core::raw::capture_refusal;

use crate::{Cancelled, policies::is_cancelled};

/// How much a result says about the dependency, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    /// The attempt got no connection, and the call is waiting for one.
    #[cfg_attr(not(feature = "tonic"), allow(dead_code, reason = "it arises only in gRPC"))]
    Unconnected,
    /// The attempt was refused before it could have any effect.
    Refused,
    /// The attempt was cancelled, or something in it was refused earlier on.
    Unclear,
    /// The result is the dependency's own.
    Real,
}

/// How one attempt ended.
pub(super) struct Outcome<T, E> {
    pub(super) result: Result<T, E>,
    pub(super) evidence: Evidence,
    /// The refusal that the result may hold.
    pub(super) refusal: Option<Cancelled>,
    /// For the attempt's event.
    pub(super) grpc_status: Option<i32>,
}

pin_project! {
    /// An attempt, watched for refusals.
    pub(super) struct Watched<F> {
        #[pin]
        attempt: F,
        refusal: Option<Cancelled>,
        has_waited_since: bool,
    }
}

impl<F> Watched<F> {
    pub(super) fn start(start: impl FnOnce() -> Option<F>) -> Option<Self> {
        let (attempt, refusal) = capture_refusal(start);
        Some(Self { attempt: attempt?, refusal, has_waited_since: false })
    }
}

impl<F: Future<Output = Result<T, E>>, T, E> Future for Watched<F> {
    type Output = Outcome<T, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (polled, refusal) = capture_refusal(|| this.attempt.poll(cx));
        if refusal.is_some() {
            (*this.refusal, *this.has_waited_since) = (refusal, false);
        }
        let Poll::Ready(result) = polled else {
            *this.has_waited_since = true;
            return Poll::Pending;
        };
        let refusal = this.refusal.filter(|_| result.is_err());
        let evidence = match refusal {
            Some(_) if *this.has_waited_since => Evidence::Unclear,
            Some(_) => Evidence::Refused,
            None if result.is_err() && is_cancelled() => Evidence::Unclear,
            None => Evidence::Real,
        };
        Poll::Ready(Outcome { result, evidence, refusal, grpc_status: None })
    }
}

/// The best outcome so far.
pub(super) struct Best<T, E> {
    outcome: Option<Outcome<T, E>>,
    /// Whether an attempt whose outcome is not kept may have run.
    has_discarded: bool,
}

impl<T, E: From<Cancelled>> Best<T, E> {
    pub(super) fn new() -> Self {
        Self { outcome: None, has_discarded: false }
    }

    pub(super) fn offer(&mut self, new: Outcome<T, E>) {
        // Of two refusals the earlier is kept: it had more time, so it may have done more.
        let is_better = |old: &Outcome<T, E>| {
            new.evidence > old.evidence
                || (new.evidence == old.evidence && new.evidence != Evidence::Refused)
        };
        if self.outcome.as_ref().is_none_or(is_better) {
            self.outcome = Some(new);
        }
    }

    /// Notes an attempt that another took the call from. It may have run.
    pub(super) fn note_superseded(&mut self) {
        self.has_discarded = true;
    }

    /// Drops an `Ok` that is being retried, which may hold a connection that the retry needs.
    pub(super) fn drop_response(&mut self) {
        self.has_discarded |= self.outcome.take_if(|it| it.result.is_ok()).is_some();
    }

    pub(super) fn into_result(self) -> Result<T, E> {
        let outcome = self.outcome.expect("an attempt has ended");
        match outcome.refusal {
            Some(refusal) if self.has_discarded => Err(refusal.may_have_started().into()),
            refusal => {
                // This leaves the note again, for a `Retry` around this one.
                let _ = refusal.map(Cancelled::record_refusal);
                outcome.result
            }
        }
    }
}
