//! Merges a layer's settings with those of its routes, and finds the result for a path.

use std::{collections::BTreeMap, fmt, ops::Deref, sync::Arc};

use matchit::Router;

use super::{error::Error, pattern::insert_route};
use crate::names::intern;

/// Maps a path to the pattern that matches it, and to that pattern's value.
type PatternRouter<T> = Router<(&'static str, T)>;

/// A layer's settings as the user gave them. A route inherits what it omits from its layer.
///
/// A *callback* is a setting that only code can hold: `trust`, `tracker` or `on_report`.
pub(crate) trait Settings: Clone + Default + fmt::Debug + Send + Sync + 'static {
    /// The settings of one route, merged and validated.
    type Policy: fmt::Debug + Send + Sync + 'static;

    /// The policy of a layer with no settings.
    fn default_policy() -> &'static Self::Policy;

    fn routes(&self) -> &[(String, Self)];

    /// Applies these settings on top of `base`. `route` is their pattern, if they are a route's.
    fn resolve(
        &self,
        base: &Self::Policy,
        route: Option<&'static str>,
    ) -> Result<Self::Policy, String>;

    /// Copies from `previous` each callback that `self` does not set.
    fn inherit_callbacks(&mut self, previous: &Self);

    /// Yields, for each kind of callback in a fixed order, settings that hold only it, if it is set.
    fn split_callbacks(&self) -> impl Iterator<Item = Option<Self>>;
}

/// The callbacks of a layer and of its routes, which a reload preserves.
#[derive(Clone, Debug, Default)]
pub(super) struct Callbacks<S> {
    layer: S,
    routes: BTreeMap<&'static str, S>,
}

/// The policy of a layer, and those of its routes.
#[derive(Debug)]
pub(crate) struct Policies<S: Settings> {
    layer_policy: Arc<S::Policy>,
    routes: Option<PatternRouter<Arc<S::Policy>>>,
    /// One router for each kind of callback that a route sets. They are separate from `routes`, so
    /// that a more specific route that sets only a timeout does not override `trust`.
    callback_routers: Vec<PatternRouter<S>>,
    pub(super) callbacks: Callbacks<S>,
}

impl<S: Settings> Policies<S> {
    pub(super) fn resolve(settings: &S, mut callbacks: Callbacks<S>) -> Result<Self, Error> {
        let mut settings = settings.clone();
        settings.inherit_callbacks(&callbacks.layer);
        callbacks.layer = S::default();
        callbacks.layer.inherit_callbacks(&settings);
        let layer_policy = settings.resolve(S::default_policy(), None).map_err(Error)?;

        let mut router = Router::new();
        for (pattern, route) in settings.routes() {
            if !route.routes().is_empty() {
                return Err(Error::for_route(pattern, "a route cannot have routes of its own"));
            }
            let (pattern, mut route) = (intern(pattern), route.clone());
            if let Some(previous) = callbacks.routes.get(pattern) {
                route.inherit_callbacks(previous);
            }
            let policy = route
                .resolve(&layer_policy, Some(pattern))
                .map_err(|cause| Error::for_route(pattern, cause))?;
            insert_route(&mut router, pattern, (pattern, Arc::new(policy)))?;
            if route.split_callbacks().any(|callback| callback.is_some()) {
                callbacks.routes.insert(pattern, route);
            }
        }
        Ok(Self {
            layer_policy: Arc::new(layer_policy),
            routes: (!settings.routes().is_empty()).then_some(router),
            callback_routers: callbacks.build_routers()?,
            callbacks,
        })
    }

    #[inline]
    pub(super) fn for_path(&self, path: &str) -> PolicyRef<S> {
        let (pattern, mut policy) = match self.routes.as_ref().map(|routes| routes.at(path)) {
            Some(Ok(route)) => (Some(route.value.0), route.value.1.clone()),
            _ => (None, self.layer_policy.clone()),
        };
        for route in self.callback_routers.iter().filter_map(|router| router.at(path).ok()) {
            let (callback_pattern, callback) = route.value;
            // A route's policy already holds that route's own callbacks.
            if pattern != Some(callback_pattern) {
                let merged = callback.resolve(&policy, pattern.or(Some(callback_pattern)));
                policy = Arc::new(merged.expect("a callback cannot invalidate a valid policy"));
            }
        }
        PolicyRef(Some(policy))
    }
}

impl<S: Settings> Callbacks<S> {
    fn build_routers(&self) -> Result<Vec<PatternRouter<S>>, Error> {
        let mut routers = BTreeMap::new();
        for (&pattern, route) in &self.routes {
            for (kind_index, callback) in route.split_callbacks().enumerate() {
                if let Some(callback) = callback {
                    let router = routers.entry(kind_index).or_default();
                    insert_route(router, pattern, (pattern, callback))?;
                }
            }
        }
        Ok(routers.into_values().collect())
    }
}

/// The policy of one call, which it keeps through a reload. The default needs no reference count.
#[derive(Debug)]
pub(crate) struct PolicyRef<S: Settings>(Option<Arc<S::Policy>>);

impl<S: Settings> PolicyRef<S> {
    pub(crate) const STANDARD: Self = Self(None);
}

impl<S: Settings> Clone for PolicyRef<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Settings> Deref for PolicyRef<S> {
    type Target = S::Policy;

    #[inline]
    fn deref(&self) -> &S::Policy {
        self.0.as_deref().unwrap_or_else(|| S::default_policy())
    }
}
