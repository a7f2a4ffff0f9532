//! Why settings were rejected.

use std::fmt;

/// A layer's settings, or a gRPC service config, that cannot be used.
///
/// The message names the invalid keys, and the route if there is one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(pub(crate) String);

impl Error {
    pub(super) fn for_route(pattern: &str, cause: impl fmt::Display) -> Self {
        Self(format!("route {pattern:?}: {cause}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
