//! Names a request's route for the metrics, in a way that callers cannot use to add names.

use http::{HeaderMap, Request, StatusCode, Uri, header::CONTENT_TYPE};

use super::policy::Policy;
use crate::{
    names::{BoundedNames, OTHER},
    wire::{self, Protocol},
};

/// A proxy may answer any gRPC path, so methods must not take the room of the router's patterns.
static METHODS: BoundedNames = BoundedNames::new();
static PATTERNS: BoundedNames = BoundedNames::new();

pub(super) struct Route {
    name: &'static str,
    /// A gRPC path that is not known to be one of this server's methods.
    unproven: Option<Uri>,
}

impl Route {
    pub(super) fn of<B>(request: &Request<B>, protocol: Protocol, policy: &Policy) -> Self {
        let method = protocol.is_grpc().then(|| METHODS.get(request.uri().path()));
        #[cfg(feature = "axum")]
        let matched = || request.extensions().get().map(axum::extract::MatchedPath::as_str);
        #[cfg(not(feature = "axum"))]
        let matched = || None;
        let name = method
            .flatten()
            .or_else(|| matched().map(|pattern| PATTERNS.get_or_add(pattern)))
            .or(policy.route);
        Self {
            name: name.unwrap_or(OTHER),
            unproven: (method == Some(None)).then(|| request.uri().clone()),
        }
    }

    /// A gRPC path becomes a route once the service has answered it successfully, and in gRPC.
    pub(super) fn learn_from(&mut self, status: StatusCode, headers: &HeaderMap) {
        let is_grpc = || {
            headers
                .get(CONTENT_TYPE)
                .is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
        };
        if let Some(uri) = self.unproven.take()
            && status.is_success()
            && is_grpc()
            && wire::describe_failure(status, headers).is_none()
            && let method = METHODS.get_or_add(uri.path())
            && method != OTHER
        {
            self.name = method;
        }
    }

    pub(super) fn name(&self) -> &'static str {
        self.name
    }
}
