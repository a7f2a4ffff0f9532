//! What a scope passes to everything that is started inside it, shields included.

use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::Duration,
};

use crate::{
    registry::{Registry, TaskKind},
    tracker::Tracker,
};

/// The tracker that a scope's work reports to, and the ceiling on its shields.
pub struct Settings {
    pub(crate) registry: Arc<Registry>,
    /// How long after a cancellation newly entered shields may still run.
    pub(crate) shield_ceiling: Duration,
}

impl Settings {
    /// The settings of a scope that was given none: the process-wide tracker, and a ceiling of 30 s.
    #[must_use]
    #[inline]
    pub fn standard() -> &'static Self {
        static STANDARD: LazyLock<Settings> = LazyLock::new(|| Settings {
            registry: Arc::default(),
            shield_ceiling: Duration::from_secs(30),
        });
        &STANDARD
    }

    /// Returns a copy in which the settings that are given replace these.
    #[must_use]
    pub fn with(&self, tracker: Option<&Tracker>, shield_ceiling: Option<Duration>) -> Self {
        Self {
            registry: tracker.map_or(&self.registry, |tracker| &tracker.0).clone(),
            shield_ceiling: shield_ceiling.unwrap_or(self.shield_ceiling),
        }
    }

    /// Counts `work` in the tracker from now until it is dropped, whether or not it finished.
    pub fn track<F: Future>(
        &self,
        kind: TaskKind,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        self.registry.track(kind).until_dropped(work)
    }

    /// How many tasks of [`TaskKind::Handler`] the tracker has. It takes no lock.
    #[must_use]
    #[inline]
    pub fn handler_count(&self) -> usize {
        self.registry.handler_count()
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("shield_ceiling", &self.shield_ceiling).finish()
    }
}
