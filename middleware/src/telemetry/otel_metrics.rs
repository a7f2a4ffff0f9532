//! The OpenTelemetry instruments, which follow the global meter provider when it is replaced.

use std::{
    cell::Cell,
    collections::BTreeMap,
    iter,
    sync::{Arc, Mutex, OnceLock, Weak},
};

use opentelemetry::{
    KeyValue, global,
    metrics::{self, Meter, MeterProvider},
};
use tower_deadline_core::raw::TaskKind;

use super::instruments::{Counter, Definition, Histogram, Labels, Level};
use crate::lock::lock;

type Provider = dyn MeterProvider + Send + Sync;

const BACKGROUND: [(TaskKind, &str); 4] = [
    (TaskKind::Handler, "handler"),
    (TaskKind::Shield, "shield"),
    (TaskKind::Detached, "detached"),
    (TaskKind::Upload, "upload"),
];

const SECONDS: [f64; 15] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

const SHARES: [f64; 8] = [0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1.0];

/// The levels are kept here and only observed, so that a new provider sees their true values.
static LEVEL_VALUES: Mutex<BTreeMap<(Level, Option<&str>), i64>> = Mutex::new(BTreeMap::new());

struct Instruments {
    provider: Weak<Provider>,
    /// The instruments of the provider that replaced this one. Programs set one once or twice.
    next: OnceLock<Box<Instruments>>,
    /// False for the no-op provider, which is the global one until the program sets another.
    is_enabled: bool,
    counters: Vec<metrics::Counter<u64>>,
    histograms: Vec<metrics::Histogram<f64>>,
}

thread_local! {
    static CACHED: Cell<Option<&'static Instruments>> = const { Cell::new(None) };
    /// How many more times this thread uses `CACHED` before it looks up the provider again.
    static REMAINING_USES: Cell<u8> = const { Cell::new(0) };
}

impl Instruments {
    /// Looking up the global provider takes a lock that all threads share, so it is cached.
    ///
    /// Replacing the provider drops it, which invalidates the cache at once. If the program holds
    /// another reference to it, the periodic lookup finds the new one.
    #[inline]
    fn current() -> &'static Self {
        match (CACHED.get(), REMAINING_USES.get().checked_sub(1)) {
            (Some(cached), Some(remaining_uses)) if cached.provider.strong_count() > 0 => {
                REMAINING_USES.set(remaining_uses);
                cached
            }
            _ => Self::refresh_cache(),
        }
    }

    #[cold]
    fn refresh_cache() -> &'static Self {
        static FIRST: OnceLock<Instruments> = OnceLock::new();

        let first = FIRST.get_or_init(|| Self::new(&global::meter_provider()));
        let chain = iter::successors(Some(first), |previous| previous.next.get().map(Box::as_ref));
        let mut latest = chain.last().unwrap_or(first);
        let provider = global::meter_provider();
        if !Weak::ptr_eq(&latest.provider, &Arc::downgrade(&provider)) {
            latest = latest.next.get_or_init(|| Box::new(Self::new(&provider)));
        }
        CACHED.set(Some(latest));
        REMAINING_USES.set(u8::MAX);
        latest
    }

    #[cold]
    fn new(provider: &Arc<Provider>) -> Self {
        let meter = provider.meter(env!("CARGO_PKG_NAME"));
        let counter = |counter: &Counter| {
            let Definition { name, unit, description, .. } = counter.definition();
            meter.u64_counter(name).with_unit(unit).with_description(description).build()
        };
        let histogram = |histogram: &Histogram| {
            let Definition { name, unit, description, .. } = histogram.definition();
            let boundaries =
                if *histogram == Histogram::BudgetUsed { &SHARES[..] } else { &SECONDS };
            let builder = meter.f64_histogram(name).with_unit(unit).with_description(description);
            builder.with_boundaries(boundaries.into()).build()
        };
        observe_levels(&meter);
        // The API cannot say whether a provider is the no-op one. That one is zero-sized and drops
        // callbacks. Neither test is enough alone: a View also drops a callback, and a zero-sized
        // provider may delegate to a static one.
        let is_enabled = observe_background(&meter) || size_of_val::<Provider>(&**provider) > 0;
        Self {
            provider: Arc::downgrade(provider),
            next: OnceLock::new(),
            is_enabled,
            counters: Counter::ALL.iter().map(counter).collect(),
            histograms: Histogram::ALL.iter().map(histogram).collect(),
        }
    }
}

fn observe_levels(meter: &Meter) {
    for &observed_level in Level::ALL {
        let Definition { name, unit, description, .. } = observed_level.definition();
        let builder = meter
            .i64_observable_up_down_counter(name)
            .with_unit(unit)
            .with_description(description);
        let builder = builder.with_callback(move |observer| {
            let values = lock(&LEVEL_VALUES).clone();
            for ((_, label), value) in
                values.into_iter().filter(|((level, _), _)| *level == observed_level)
            {
                observer.observe(
                    value,
                    label.map(|label| KeyValue::new("deadline.label", label)).as_slice(),
                );
            }
        });
        builder.build();
    }
}

/// Returns whether the provider kept the callback.
fn observe_background(meter: &Meter) -> bool {
    let kinds = Arc::new(BACKGROUND);
    let in_callback = Arc::downgrade(&kinds);
    meter
        .i64_observable_up_down_counter("deadline.background.active")
        .with_unit("{task}")
        .with_description("Work that is running with no caller waiting for it")
        .with_callback(move |observer| {
            for (kind, name) in *kinds {
                let count = i64::try_from(kind.in_background()).unwrap_or(i64::MAX);
                observer.observe(count, &[KeyValue::new("deadline.background.kind", name)]);
            }
        })
        .build();
    in_callback.strong_count() > 0
}

#[inline]
pub(super) fn is_enabled() -> bool {
    Instruments::current().is_enabled
}

fn key_values(labels: Labels<'_>) -> Vec<KeyValue> {
    labels.iter().map(|&(key, value)| KeyValue::new(key, value)).collect()
}

pub(super) fn count(counter: Counter, labels: Labels<'_>) {
    let instruments = Instruments::current();
    if instruments.is_enabled {
        instruments.counters[counter as usize].add(1, &key_values(labels));
    }
}

pub(super) fn observe(histogram: Histogram, value: f64, labels: Labels<'_>) {
    let instruments = Instruments::current();
    if instruments.is_enabled {
        instruments.histograms[histogram as usize].record(value, &key_values(labels));
    }
}

pub(super) fn adjust(level: Level, label: Option<&'static str>, change: i64) {
    *lock(&LEVEL_VALUES).entry((level, label)).or_default() += change;
    // This registers the observers with the provider, if nothing else has.
    Instruments::current();
}
