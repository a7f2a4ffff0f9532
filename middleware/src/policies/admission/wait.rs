//! What every wait for admission does: it ends with its caller, and telemetry sees it.

use super::request::Queued;
use crate::{
    Cancelled,
    request::{check_before_start, wait_in_scope},
    telemetry::policy as telemetry,
};

pub(super) async fn wait<T>(turn: impl Future<Output = T>) -> Result<T, Cancelled> {
    let _waiting = (Counted::new(), Queued::new());
    let turn = wait_in_scope(turn).await.map_err(Cancelled::record_refusal)?;
    // A turn that comes together with the deadline is of no use.
    check_before_start().await?;
    Ok(turn)
}

/// Counts a call in the metric of waiting calls.
struct Counted;

impl Counted {
    fn new() -> Self {
        telemetry::queue_changed(1);
        Self
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        telemetry::queue_changed(-1);
    }
}
