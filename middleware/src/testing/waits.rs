//! Counts the waits of a run, and finds the span and label of each.

use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;
use tower_deadline_core::raw::Node;
use tracing::{Dispatch, Metadata, span::Id, subscriber::NoSubscriber};
use tracing_subscriber::{Layer, Registry, layer::Context, prelude::*};

use crate::lock::lock;

/// One time that a task of the work returned `Pending`.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Wait {
    pub(super) number: usize,
    pub(super) span: Option<String>,
    pub(super) label: Option<&'static str>,
}

#[derive(Clone, Default)]
pub(super) struct Waits(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    count: usize,
    wanted: Option<(usize, oneshot::Sender<Wait>)>,
    /// The spans entered since the last wait that are still open. The wait is in the last of them.
    entered: Vec<(Id, &'static Metadata<'static>)>,
    /// The label of the innermost limit around the wait.
    label: Option<&'static str>,
}

impl Waits {
    /// Calls `sweep` with a subscriber that follows this thread's spans.
    pub(super) fn follow<R>(sweep: impl FnOnce(&Self) -> R) -> R {
        // While there is only one subscriber, `tracing` lets a thread that has none turn a span
        // off for every thread. A test that runs beside this one would do that.
        let _second = Dispatch::new(NoSubscriber::new());
        let waits = Self::default();
        tracing::subscriber::with_default(Registry::default().with(waits.clone()), || sweep(&waits))
    }

    /// Starts counting from zero. The receiver gets the wait with this number.
    pub(super) fn watch_for(&self, number: usize) -> oneshot::Receiver<Wait> {
        let (sender, receiver) = oneshot::channel();
        *lock(&self.0) = State { wanted: Some((number, sender)), ..State::default() };
        receiver
    }

    pub(super) fn count(&self) -> usize {
        lock(&self.0).count
    }

    /// Notes that the work in `scope` is pending. The scopes around it on its task follow.
    pub(super) fn note(&self, scope: &Node) {
        let mut state = lock(&self.0);
        state.label = state.label.or_else(|| scope.limits().current()?.label);
        if Node::current().is_some() {
            return;
        }
        state.count += 1;
        let (number, label, span) = (state.count, state.label.take(), state.entered.pop());
        state.entered.clear();
        if let Some((_, sender)) = state.wanted.take_if(|(wanted, _)| *wanted == number) {
            drop(sender.send(Wait { number, span: span.map(|(_, span)| describe(span)), label }));
        }
    }
}

fn describe(span: &Metadata<'_>) -> String {
    match span.file().zip(span.line()) {
        Some((file, line)) => format!("`{}` ({file}:{line})", span.name()),
        None => format!("`{}`", span.name()),
    }
}

impl Layer<Registry> for Waits {
    fn on_enter(&self, id: &Id, context: Context<'_, Registry>) {
        if let Some(span) = context.metadata(id).filter(|span| span.target() != "tower_deadline") {
            lock(&self.0).entered.push((id.clone(), span));
        }
    }

    fn on_close(&self, id: Id, _: Context<'_, Registry>) {
        lock(&self.0).entered.retain(|(entered, _)| *entered != id);
    }
}
