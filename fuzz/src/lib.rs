//! What the targets share.

use tokio::runtime::Builder;

/// Runs `work` on a clock that moves only when everything waits, so that budgets are exact.
pub fn on_a_paused_clock<F: Future>(work: F) -> F::Output {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(work)
}
