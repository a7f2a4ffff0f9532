//! What a sweep says about the run that failed.

use std::{error::Error, fmt};

use super::{Ending, waits::Wait};
use crate::Cause;

/// The run of a [`Sweep`](super::Sweep) that failed. Its message says how to replay it.
#[derive(Clone, PartialEq, Eq)]
pub struct Failure {
    pub(super) stopped: Option<(Wait, Ending)>,
    pub(super) problem: String,
}

impl Failure {
    pub(super) fn endless(waits: usize) -> Self {
        let problem = format!(
            "the work was still running after {waits} waits; set `max_waits` to how many to try"
        );
        Self { stopped: None, problem }
    }

    pub(super) fn no_waits() -> Self {
        let problem = "no wait was tried, so nothing was tested; make each mock sleep or yield";
        Self { stopped: None, problem: problem.to_owned() }
    }

    pub(super) fn unreached(wait: usize) -> Self {
        Self { stopped: None, problem: format!("the work ended without reaching wait {wait}") }
    }

    /// The wait at which the work was stopped, from 1, or `None` if it failed without being stopped.
    #[must_use]
    pub fn wait(&self) -> Option<usize> {
        self.stopped.as_ref().map(|(wait, _)| wait.number)
    }

    /// How the work was stopped, if it was.
    #[must_use]
    pub fn ending(&self) -> Option<Ending> {
        self.stopped.as_ref().map(|(_, ending)| *ending)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((Wait { number, span, label }, ending)) = &self.stopped else {
            return write!(f, "with no cancellation, {}", self.problem);
        };
        match ending {
            Ending::Expiry => write!(f, "cancelled by `{}`", Cause::DEADLINE)?,
            Ending::HangUp => write!(f, "cancelled by `{}`", Cause::CALLER_GONE)?,
            Ending::Shutdown => write!(f, "cancelled by `{}`", Cause::SHUTDOWN)?,
            Ending::Drop => f.write_str("dropped")?,
        }
        write!(f, " at wait {number}")?;
        if let Some(span) = span {
            write!(f, ", in the span {span}")?;
        }
        if let Some(label) = label {
            write!(f, ", under the label `{label}`")?;
        }
        write!(f, "\n{}\n", self.problem)?;
        write!(f, "to run only this case, add `.replay({number}, Ending::{ending:?})`")
    }
}

// `unwrap` prints this form.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Failure {}
