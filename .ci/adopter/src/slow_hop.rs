//! The README's rule: the slow hop is the deepest whose `cancellation.phase` is not `outbound`.

use std::borrow::Cow;

use anyhow::{Context, ensure};
use opentelemetry::SpanId;
use opentelemetry_sdk::trace::SpanData;

/// The hops from the root to the slow one, or none if nothing was cancelled.
pub fn path_to(spans: &[SpanData]) -> anyhow::Result<Vec<&str>> {
    let mut path = Vec::new();
    let mut parent = SpanId::INVALID;
    let mut callers_budget = f64::INFINITY;
    let mut phase = None;
    while let Some(span) = cancelled_child(spans, parent) {
        path.push(&*span.name);
        let cause = attribute(span, "cancellation.cause")?;
        ensure!(cause == "deadline", "{path:?} was cancelled by {cause}");
        let budget = attribute(span, "deadline.budget_ms")?.parse()?;
        ensure!(budget < callers_budget, "{path:?} got {budget} ms out of {callers_budget}");
        (parent, callers_budget) = (span.span_context.span_id(), budget);
        phase = Some(attribute(span, "cancellation.phase")?);
    }
    ensure!(phase.as_deref() != Some("outbound"), "the trace breaks off after {path:?}");
    Ok(path)
}

fn cancelled_child(spans: &[SpanData], parent: SpanId) -> Option<&SpanData> {
    let mut children = spans.iter().filter(|span| span.parent_span_id == parent);
    children.find(|span| attribute(span, "cancellation.cause").is_ok())
}

fn attribute<'span>(span: &'span SpanData, key: &str) -> anyhow::Result<Cow<'span, str>> {
    let pair = span.attributes.iter().find(|pair| pair.key.as_str() == key);
    Ok(pair.with_context(|| format!("{} has no {key}", span.name))?.value.as_str())
}
