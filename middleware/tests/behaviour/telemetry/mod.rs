//! Spans, attributes and events.

mod attributes;
mod events;
mod spans;
