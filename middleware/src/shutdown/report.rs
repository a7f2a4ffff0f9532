//! The result of a shutdown.

use std::fmt;

use tower_deadline_core::Remaining;

/// How a shutdown ended. It displays as one line for a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "it says whether work was left unfinished"]
#[non_exhaustive]
pub struct Report {
    /// How many calls were still in flight after [`wait_for_calls`](super::Shutdown::wait_for_calls).
    pub cancelled_calls: usize,
    /// The work that was still running at the end. It is lost if the process exits now.
    pub remaining: Remaining,
    /// Whether the server still had a connection at the end, as it does if a client stops reading.
    ///
    /// tonic and axum have no way to close such a connection. It closes with the runtime.
    pub has_open_connections: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shutdown cancelled {} calls, and left ", self.cancelled_calls)?;
        match self.remaining.is_empty() {
            true => f.write_str("no work running")?,
            false => write!(f, "{}", self.remaining)?,
        }
        if self.has_open_connections {
            f.write_str("; some connections had not closed")?;
        }
        Ok(())
    }
}
