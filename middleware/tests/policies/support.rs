//! What the tests of the policies share.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::{Arc, LazyLock, Mutex, mpsc},
    time::Duration,
};

use tokio::{task::yield_now, time::sleep};
use tower::BoxError;
use tower_deadline::{Cancelled, blocking};
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The error of some work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Own(&'static str),
    Cancelled(Cancelled),
}

impl From<Cancelled> for Fault {
    fn from(cancelled: Cancelled) -> Self {
        Self::Cancelled(cancelled)
    }
}

/// What happened, in order.
#[derive(Debug)]
pub struct Log<T = &'static str>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    pub fn entries(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    /// Logs `entry` when the guard is dropped.
    pub fn on_drop(&self, entry: T) -> OnDrop<T> {
        OnDrop(self.clone(), entry)
    }

    /// Cleanup that has to wait, and then logs `entry`.
    pub fn after_a_wait(&self, entry: T) -> impl Future<Output = Result<(), BoxError>> + use<T> {
        let log = self.clone();
        async move {
            sleep(ms(1)).await;
            log.push(entry);
            Ok(())
        }
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub struct OnDrop<T: Clone>(Log<T>, T);

impl<T: Clone> Drop for OnDrop<T> {
    fn drop(&mut self) {
        self.0.push(self.1.clone());
    }
}

/// A closure that hangs until the sender is dropped.
pub fn hang() -> (mpsc::Sender<()>, impl FnOnce() + Send + 'static) {
    let (release, released) = mpsc::channel();
    (release, move || assert!(released.recv().is_err()))
}

pub fn ledger(label: &str) -> Vec<blocking::Abandoned> {
    blocking::ledger().into_iter().filter(|entry| entry.label == label).collect()
}

/// Waits for other threads, without letting the paused clock move.
pub async fn until(is_so: impl Fn() -> bool) {
    for _ in 0..20_000 {
        if is_so() {
            return;
        }
        std::thread::sleep(ms(1));
        yield_now().await;
    }
    panic!("it never came true");
}

pub type Fields = BTreeMap<&'static str, String>;

/// The labelled events of the whole process, from the first use of this on.
pub struct Events(Log<(&'static str, Fields)>);

impl Events {
    pub fn record() -> &'static Self {
        static EVENTS: LazyLock<Events> = LazyLock::new(|| {
            let log = Log::new();
            tracing_subscriber::registry().with(Events(log.clone())).init();
            Events(log)
        });
        &EVENTS
    }

    pub fn named(&self, name: &str, label: &str) -> Vec<Fields> {
        let matching = |(it, fields): (_, Fields)| {
            (it == name && fields["label"].trim_matches('"') == label).then_some(fields)
        };
        self.0.entries().into_iter().filter_map(matching).collect()
    }
}

impl<S: Subscriber> Layer<S> for Events {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}"));
        });
        if fields.contains_key("label") {
            self.0.push((event.metadata().name(), fields));
        }
    }
}
