//! A call that is a closure, which makes a new future for each attempt.

use std::time::Duration;

use super::{
    RetryAfter,
    attempts::{Call, Verdict},
    outcome::Outcome,
    schedule::Turn,
};
use crate::CancelScope;

pub(super) struct Plain<'a, A, P, I, W> {
    pub(super) attempt: A,
    pub(super) worth_retrying: P,
    pub(super) pauses: I,
    pub(super) retry_after: &'a W,
}

impl<A, P, I, W, F, T, E> Call<F, T, E> for Plain<'_, A, P, I, W>
where
    A: FnMut() -> F,
    P: FnMut(&E) -> bool,
    I: Iterator<Item = Duration>,
    W: RetryAfter<E>,
{
    fn start(&mut self, _: Turn, _: Option<&CancelScope>) -> Option<F> {
        Some((self.attempt)())
    }

    fn judge(&mut self, _: usize, outcome: &mut Outcome<T, E>) -> Verdict {
        match &outcome.result {
            Ok(_) => Verdict::Succeeded,
            Err(error) if (self.worth_retrying)(error) => {
                Verdict::Retry { pushback: self.retry_after.retry_after(error) }
            }
            Err(_) => Verdict::Final,
        }
    }

    fn next_pause(&mut self, pushback: Option<Duration>) -> Option<Duration> {
        self.pauses.next().map(|pause| pushback.unwrap_or(pause))
    }
}
