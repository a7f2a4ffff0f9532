//! The error as an axum response, and the scope as an axum extractor.

use std::convert::Infallible;

use axum_core::{
    extract::FromRequestParts,
    response::{IntoResponse, Response},
};
use http::request::Parts;

use super::code::Code;
use crate::{error::Cancelled, handle::CancelScope};

impl IntoResponse for Cancelled {
    /// The response keeps the error in its extensions.
    fn into_response(self) -> Response {
        let message = format!("{}\n", self.with_blame(None));
        let mut response = (Code::of(self.cause()).http(), message).into_response();
        response.extensions_mut().insert(self);
        response
    }
}

/// Extracts a child of the call's scope, to hand to an actor, a thread or a plain task.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// use tower_deadline::CancelScope;
///
/// async fn handler(scope: CancelScope) -> String {
///     format!("{:?} left", scope.deadline().map(|deadline| deadline.remaining()))
/// }
/// ```
impl<S: Sync> FromRequestParts<S> for CancelScope {
    type Rejection = Infallible;

    async fn from_request_parts(_head: &mut Parts, _state: &S) -> Result<Self, Infallible> {
        Ok(Self::new())
    }
}
