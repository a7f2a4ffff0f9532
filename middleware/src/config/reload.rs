//! Where a layer keeps its settings, and how they are replaced while it serves.

use std::{
    fmt,
    sync::{Arc, Mutex, OnceLock},
};

use arc_swap::ArcSwap;

use super::{
    error::Error,
    pattern::PatternValidator,
    routes::{Callbacks, Policies, PolicyRef, Settings},
};
use crate::lock::lock;

/// Replaces a layer's settings while it is serving. Clones control the same layer.
///
/// Get one from [`DeadlineLayer::reloadable`](crate::DeadlineLayer::reloadable) or
/// [`PropagateDeadlineLayer::reloadable`](crate::PropagateDeadlineLayer::reloadable).
pub struct Reload<L>(Arc<dyn Fn(L) -> Result<(), Error> + Send + Sync>);

impl<L> Reload<L> {
    /// Gives the settings of `layer` to every later call. Calls in flight keep theirs.
    ///
    /// A setting that `layer` omits returns to its default. The exceptions are those
    /// that a file cannot hold: `trust`, `tracker` and `on_report` stay as they are, unless
    /// `layer` sets them.
    ///
    /// # Errors
    ///
    /// If the settings contradict each other. The old ones then stay in effect.
    pub fn set(&self, layer: L) -> Result<(), Error> {
        self.0(layer)
    }
}

impl<L> Clone for Reload<L> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<L> fmt::Debug for Reload<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reload").finish_non_exhaustive()
    }
}

/// What a layer holds. It is empty if nothing is set, so that a layer can be a constant.
#[derive(Clone, Debug, Default)]
pub(crate) struct Config<S: Settings>(Option<Arc<Shared<S>>>);

#[derive(Clone, Debug, Default)]
struct Shared<S: Settings> {
    settings: S,
    patterns: PatternValidator,
    /// axum applies a layer once for each route, and all of those services share this.
    source: OnceLock<Source<S>>,
    is_reloadable: bool,
}

impl<S: Settings> Config<S> {
    pub(crate) const EMPTY: Self = Self(None);

    fn new(shared: Shared<S>) -> Self {
        Self(Some(Arc::new(shared)))
    }

    /// Validates `settings` now, and not when the layer is first used.
    #[cfg(feature = "serde")]
    pub(crate) fn from_settings(settings: S) -> Result<Self, Error> {
        let config = Self::new(Shared { settings, ..Shared::default() });
        config.get_source().map(|_| config)
    }

    /// Clones only if another layer shares the settings, so a chain of builder calls takes linear time.
    fn into_shared(self) -> Shared<S> {
        self.0.map(Arc::unwrap_or_clone).unwrap_or_default()
    }

    #[track_caller]
    fn into_editable(self) -> Shared<S> {
        let shared = self.into_shared();
        assert!(
            !shared.is_reloadable,
            "call `reloadable` last, or its handle would not reach this layer"
        );
        Shared { source: OnceLock::new(), ..shared }
    }

    /// Returns the settings, to make another layer from them.
    #[track_caller]
    pub(crate) fn into_settings(self) -> S {
        self.into_editable().settings
    }

    #[track_caller]
    pub(crate) fn update_settings(self, update: impl FnOnce(&mut S)) -> Self {
        let mut shared = self.into_editable();
        update(&mut shared.settings);
        Self::new(shared)
    }

    /// Validates the layer's own settings, and the patterns that were appended since the last call.
    pub(crate) fn validate_update(self) -> Result<Self, Error> {
        let mut shared = self.into_shared();
        shared.settings.resolve(S::default_policy(), None).map_err(Error)?;
        shared.patterns.validate_appended(shared.settings.routes())?;
        Ok(Self::new(shared))
    }

    #[inline]
    pub(crate) fn get_source(&self) -> Result<Source<S>, Error> {
        let Some(shared) = &self.0 else { return Ok(Source(None)) };
        if let Some(source) = shared.source.get() {
            return Ok(source.clone());
        }
        let policies = Policies::resolve(&shared.settings, Callbacks::default())?;
        let source = Source(Some(Arc::new(ArcSwap::from_pointee(policies))));
        Ok(shared.source.get_or_init(|| source).clone())
    }

    /// `get_config` returns the settings of a layer that is passed to the handle.
    #[track_caller]
    pub(crate) fn into_reloadable<L: 'static>(
        self,
        get_config: fn(L) -> Self,
    ) -> Result<(Self, Reload<L>), Error> {
        let config = Self::new(Shared { is_reloadable: true, ..self.into_editable() });
        let current = config.get_source()?.0.expect("a layer with settings has a source");
        let reload_lock = Mutex::new(());
        let reload = move |layer| {
            // `settings` and `previous` own the user's closures, which are never dropped under a lock.
            let settings = get_config(layer).into_shared().settings;
            let guard = lock(&reload_lock);
            let previous = current.load_full();
            let result = Policies::resolve(&settings, previous.callbacks.clone())
                .map(|policies| current.store(Arc::new(policies)));
            drop(guard);
            result
        };
        Ok((config, Reload(Arc::new(reload))))
    }
}

/// Where a service finds the policy for each call. Reading it takes no lock.
#[derive(Clone, Debug)]
pub(crate) struct Source<S: Settings>(Option<Arc<ArcSwap<Policies<S>>>>);

impl<S: Settings> Source<S> {
    #[inline(always)]
    pub(crate) fn for_path(&self, path: &str) -> PolicyRef<S> {
        self.0.as_ref().map_or(PolicyRef::STANDARD, |policies| policies.load().for_path(path))
    }
}
