//! The attempt loop, behind every kind of retry and hedge.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::{Either, select};

use super::{
    outcome::{Best, Evidence, Outcome},
    running::Running,
    schedule::{Schedule, Turn},
};
use crate::{CancelScope, Cancelled, Deadline, telemetry::retry as telemetry};

/// A call whose attempts are futures of type `F`.
///
/// Those types are parameters because the compiler cannot prove that a future is `Send` if it
/// holds an associated type of an implementation that has lifetime bounds.
pub(super) trait Call<F, T, E> {
    /// Whether an `Ok` that is being retried can be held while the next attempt waits.
    const KEEPS_RESPONSES: bool = true;

    /// Starts an attempt. Only a later one may be `None`, if the request cannot be sent again.
    ///
    /// A hedged attempt has a `scope` of its own, which is also the current one.
    fn start(&mut self, turn: Turn, scope: Option<&CancelScope>) -> Option<F>;

    /// Decides what follows from the end of attempt `index`. It may correct the outcome.
    fn judge(&mut self, index: usize, outcome: &mut Outcome<T, E>) -> Verdict;

    /// The pause before the next attempt, or `None` if no more are allowed.
    ///
    /// `pushback` is the pause that the server asked for.
    fn next_pause(&mut self, pushback: Option<Duration>) -> Option<Duration>;

    /// Waits until a later attempt can start. False if none can.
    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<bool> {
        Poll::Ready(true)
    }

    /// A deadline of the call itself, beside that of the current scope.
    fn deadline(&self) -> Option<Deadline> {
        None
    }
}

/// What follows from the end of an attempt.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "tonic"), allow(dead_code, reason = "some arise only in gRPC"))]
pub(super) enum Verdict {
    /// The call is over, and the throttle counts a success.
    Succeeded,
    /// The call is over.
    Final,
    /// The throttle counts a failure, and another attempt may follow.
    Retry { pushback: Option<Duration> },
    /// The throttle counts a failure, and no attempt follows. Those in flight go on.
    Stop { reason: &'static str },
    /// The server never saw the attempt, so it is made again when ready and is not counted.
    Resend,
    /// Another attempt had already taken over the call.
    Superseded,
}

impl Verdict {
    fn as_str(self) -> &'static str {
        match self {
            Self::Succeeded => "ok",
            Self::Final => "final",
            Self::Retry { .. } | Self::Stop { .. } => "retryable",
            Self::Resend => "unprocessed",
            Self::Superseded => telemetry::SUPERSEDED,
        }
    }
}

/// Makes attempts until one settles the call, or none is in flight and no other may start.
///
/// It borrows its arguments because a future keeps room for an owned one twice.
pub(super) async fn run<C, F, T, E>(call: &mut C, schedule: &mut Schedule<'_>) -> Result<T, E>
where
    C: Call<F, T, E>,
    F: Future<Output = Result<T, E>>,
    E: From<Cancelled>,
{
    let slot = pin!(None);
    let (mut running, mut best) = (Running::new(slot, schedule.is_hedged()), Best::new());
    let mut ready = Some(schedule.first_turn());
    loop {
        if let Some(turn) = ready.take() {
            match running.start(turn.index, |scope| call.start(turn, scope)) {
                true => schedule.started(turn, || call.next_pause(None)),
                false => schedule.abandon("buffer_full"),
            }
        }
        let next = schedule.next_turn(running.is_empty(), call.deadline());
        if next.is_none() && running.is_empty() {
            schedule.report_giving_up();
            return best.into_result();
        }

        let ended = poll_fn(|cx| {
            let polled = running.poll_next(cx);
            if !C::KEEPS_RESPONSES && polled.is_pending() && !running.is_empty() {
                best.drop_response();
            }
            polled
        });
        let due = async {
            let Some(turn) = next else { return pending().await };
            schedule.wait_for(turn, call.deadline(), |cx| call.poll_ready(cx)).await
        };
        // An attempt that has ended wins a tie with one that is due.
        let (index, mut outcome) = match select(ended, pin!(due)).await {
            Either::Left((ended, _)) => ended,
            Either::Right((turn, _)) => {
                ready = turn;
                continue;
            }
        };

        let verdict = call.judge(index, &mut outcome);
        telemetry::attempt_ended(index, verdict.as_str(), outcome.grpc_status);
        let (is_real, is_response) = (outcome.evidence == Evidence::Real, outcome.result.is_ok());
        match verdict {
            Verdict::Superseded => best.note_superseded(),
            _ => best.offer(outcome),
        }
        schedule.count(verdict, is_real);
        match verdict {
            // A refusal says nothing of the hedges in flight, which may have had an effect.
            Verdict::Final if !is_real && !running.is_empty() => schedule.abandon("cancelled"),
            Verdict::Succeeded | Verdict::Final => {
                if is_response {
                    schedule.report_response();
                }
                running.supersede().await;
                return best.into_result();
            }
            Verdict::Retry { pushback } => schedule.failed(pushback, || call.next_pause(pushback)),
            Verdict::Stop { reason } => schedule.abandon(reason),
            Verdict::Resend => schedule.resend(),
            Verdict::Superseded => {}
        }
    }
}
