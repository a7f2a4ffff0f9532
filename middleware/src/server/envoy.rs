//! Envoy starts a route's timer when it has received the whole request body.
//!
//! Its budget is counted here from the request's arrival, which is right only if the body came with
//! the head. For a slower upload the limit is cleared, and Envoy's own timer ends the call.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{Either, select};
use http::{Method, Request};
use tokio::time::sleep_until;
use tower_deadline_core::{Deadline, raw::Node};

use super::readiness::Handler;

/// How long after the head a body may end and still count as having come with it.
const MAX_UPLOAD_TIME: Duration = Duration::from_millis(5);

/// Whether the request's body has been read to its end.
#[derive(Clone)]
pub(super) struct UploadEnd(Arc<AtomicBool>);

impl UploadEnd {
    /// The upload's guard corrects this. A body that cannot be guarded is judged by the head alone.
    pub(super) fn new<B>(request: &Request<B>) -> Self {
        let is_empty = matches!(*request.method(), Method::GET | Method::HEAD | Method::DELETE)
            || request
                .headers()
                .get(http::header::CONTENT_LENGTH)
                .is_some_and(|length| length == "0");
        Self(Arc::new(is_empty.into()))
    }

    pub(super) fn set(&self, has_ended: bool) {
        self.0.store(has_ended, Relaxed);
    }

    /// Wraps `handler`, to clear the head limit of `scope` if the upload is slow.
    pub(super) fn watch<B: 'static, E: 'static>(
        self,
        handler: Handler<B, E>,
        scope: &Arc<Node>,
    ) -> Handler<B, E> {
        if self.0.load(Relaxed) {
            return handler;
        }
        let (limits, due) = (scope.limits().clone(), Deadline::after(MAX_UPLOAD_TIME));
        Box::pin(async move {
            let handler = match select(handler, pin!(sleep_until(due.instant()))).await {
                Either::Left((result, _)) => return result,
                Either::Right(((), handler)) => handler,
            };
            if !self.0.load(Relaxed) {
                limits.clear_head();
            }
            handler.await
        })
    }
}
