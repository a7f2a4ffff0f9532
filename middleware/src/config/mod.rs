//! Settings as data, and changing them while serving.
//!
//! With the `serde` feature, both layers implement `Deserialize`. Their keys are the names of their
//! methods, and `routes` maps a pattern to more settings. A [`Reload`] replaces a layer's settings
//! without a restart.
//!
//! ```
//! # #[cfg(feature = "serde")] fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use tower_deadline::DeadlineLayer;
//!
//! let file = r#"{ "default_timeout": "1.5s", "routes": { "/events": { "default_timeout": "off" } } }"#;
//! let (layer, reload) = serde_json::from_str::<DeadlineLayer>(file)?.reloadable();
//! let router: axum::Router = axum::Router::new().layer(layer);
//!
//! // Later, when the file has changed:
//! reload.set(serde_json::from_str(r#"{ "default_timeout": "250ms" }"#)?)?;
//! # Ok(()) }
//! # #[cfg(not(feature = "serde"))] fn main() {}
//! ```

#[cfg(feature = "serde")]
pub(crate) mod de;
mod error;
mod headers;
mod pattern;
mod reload;
mod routes;

use std::{fmt, sync::Arc};

pub use self::{error::Error, reload::Reload};
pub(crate) use self::{
    headers::{HeaderSetting, merge_headers},
    reload::{Config, Source},
    routes::{PolicyRef, Settings},
};

/// How far a server acts on deadlines. A rollout goes through these in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Mode {
    /// It reports what would have expired, and changes nothing.
    ///
    /// Handlers see no deadline. Their outgoing calls carry the budget in a header that nothing
    /// enforces, so that a next hop that is observing can report too.
    #[cfg_attr(feature = "serde", serde(alias = "Observe", alias = "OBSERVE"))]
    Observe,
    /// Handlers see the deadline, and their outgoing calls are stamped and fail at it. But no request
    /// is refused for its budget, and no handler or response stream is dropped at its deadline.
    #[cfg_attr(feature = "serde", serde(alias = "Signal", alias = "SIGNAL"))]
    Signal,
    /// It also refuses a spent request, and drops a handler at its deadline.
    #[default]
    #[cfg_attr(feature = "serde", serde(alias = "Enforce", alias = "ENFORCE"))]
    Enforce,
}

impl Mode {
    /// The value of the `deadline.mode` label.
    #[must_use]
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Observe => "observe",
            Self::Signal => "signal",
            Self::Enforce => "enforce",
        }
    }
}

/// A user-supplied function in a layer's settings.
pub(crate) struct Callback<F: ?Sized>(pub(crate) Arc<F>);

impl<F: ?Sized> Clone for Callback<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> fmt::Debug for Callback<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback(..)")
    }
}
