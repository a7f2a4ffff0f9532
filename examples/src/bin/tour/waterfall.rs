//! Draws one trace, from nothing but its exported spans.

use std::{fmt::Write, time::SystemTime};

use opentelemetry::{Value, trace::Event};
use opentelemetry_sdk::trace::SpanData;

const WIDTH: usize = 36;
/// Short traces share one scale, so that they can be compared.
const MIN_SPAN_MS: f64 = 720.0;

pub const LEGEND: &str = "█ working   · budget left over   ✗ cancelled   ▒ cleaning up";

pub fn draw(trace: &[SpanData]) -> String {
    let mut spans: Vec<_> = trace.iter().filter(|span| span.name != "caller").collect();
    spans.sort_by_key(|span| span.start_time);
    let Some(origin) = spans.first().map(|span| span.start_time) else { return String::new() };
    let since_origin =
        |time: SystemTime| time.duration_since(origin).map_or(0.0, |it| it.as_secs_f64() * 1e3);
    let scale = spans.iter().map(|span| since_origin(span.end_time)).fold(MIN_SPAN_MS, f64::max);
    let column = |millis: f64| ((millis / scale * WIDTH as f64).round() as usize).min(WIDTH - 1);

    let mut drawing = String::new();
    for span in &spans {
        let (start, end) = (since_origin(span.start_time), since_origin(span.end_time));
        let mut bar = [' '; WIDTH];
        if let Some(budget) = millis(span, "deadline.budget_ms") {
            bar[column(start)..column(start + budget)].fill('·');
        }
        bar[column(start)..=column(end).saturating_sub(1).max(column(start))].fill('█');
        if let Some(cleanup) = millis(span, "cancellation.cleanup_ms") {
            let cancelled = column((end - cleanup).max(start));
            bar[cancelled..column(end)].fill('▒');
            bar[cancelled] = '✗';
        }
        let name = format!("{}{}", " ".repeat(depth(span, &spans)), span.name);
        let line = format!("  {name:<10}{} {}", String::from_iter(bar), caption(span, end - start));
        writeln!(drawing, "{}", line.trim_end()).expect("a string takes any text");
    }
    for span in &spans {
        let is_blame = |it: &&Event| it.attributes.iter().any(|it| it.key.as_str() == "blamed");
        for event in span.events.iter().filter(is_blame) {
            writeln!(drawing, "  {} logs: {}", span.name, event.name)
                .expect("a string takes any text");
        }
    }
    drawing
}

fn caption(span: &SpanData, took: f64) -> String {
    let Some(budget) = millis(span, "deadline.budget_ms") else {
        return format!("ran {took:.0} ms");
    };
    let text = |key| attribute(span, key).map(Value::as_str);
    let ending = match (
        text("cancellation.cause"),
        text("cancellation.phase"),
        text("cancellation.outcome"),
    ) {
        (Some(cause), Some(phase), Some(outcome)) => {
            let cleanup = millis(span, "cancellation.cleanup_ms").unwrap_or_default();
            format!("{cause} in {phase}, {outcome} after {cleanup:.0} ms")
        }
        _ => format!("{:.0} ms left", millis(span, "deadline.remaining_ms").unwrap_or_default()),
    };
    format!("got {budget:.0} ms; {ending}")
}

fn depth(span: &SpanData, trace: &[&SpanData]) -> usize {
    let parent = trace.iter().find(|it| it.span_context.span_id() == span.parent_span_id);
    parent.map_or(0, |parent| depth(parent, trace) + 1)
}

fn attribute<'a>(span: &'a SpanData, key: &str) -> Option<&'a Value> {
    span.attributes.iter().find(|it| it.key.as_str() == key).map(|it| &it.value)
}

fn millis(span: &SpanData, key: &str) -> Option<f64> {
    match attribute(span, key)? {
        Value::F64(millis) => Some(*millis),
        _ => None,
    }
}
