//! The metadata that names the service at which a deadline ran out.
//!
//! It looks like `deadline-blame: service=stock, budget_ms=437, phase=handler`.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use tower_deadline_core::{Blame, Phase};

use super::expiry::value_of;

static BLAME: HeaderName = HeaderName::from_static("deadline-blame");

/// Replaces the metadata, or removes it if `blame` is `None`.
pub(crate) fn write_blame(headers: &mut HeaderMap, blame: Option<Blame>) {
    let Some(blame) = blame else { return drop(headers.remove(&BLAME)) };
    let (service, budget, phase) =
        (blame.service(), blame.budget().as_millis(), blame.phase().as_str());
    let value = format!("service={service}, budget_ms={budget}, phase={phase}");
    headers.insert(&BLAME, HeaderValue::try_from(value).expect("it is plain ASCII"));
}

/// Returns `None` if the metadata is absent or cannot be read.
pub(crate) fn read_blame(headers: &HeaderMap) -> Option<Blame> {
    let text = headers.get(&BLAME)?.to_str().ok()?;
    let budget = Duration::from_millis(value_of(text, "budget_ms")?.parse().ok()?);
    let phase =
        Phase::ALL.iter().copied().find(|phase| Some(phase.as_str()) == value_of(text, "phase"))?;
    Blame::new(value_of(text, "service")?, budget, phase)
}
