//! A request body that fails when its request is cancelled, so that it never looks complete.

use std::{
    any::Any,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, SizeHint};
use tower_deadline_core::{
    Phase,
    raw::{Node, Waiter},
};

use super::{call::Call, caller::Caller, envoy::UploadEnd};
use crate::{
    BoxError,
    body::{BoxedBody, FrameClock, Next, Releasable, errors, is_last_frame, rebox},
    request::record_phase,
};

/// Makes `body` fail when the request is cancelled, if it is of a boxed type.
#[inline(always)]
pub(super) fn guard_upload(body: &mut impl Any, call: &mut Call, end: Option<&UploadEnd>) {
    rebox!(body, |inner| Upload::new(BoxedBody::new(inner), call, end));
}

struct Upload {
    body: Releasable,
    scope: Arc<Node>,
    waiter: Waiter,
    clock: FrameClock,
    caller: Caller,
    end: Option<UploadEnd>,
}

impl Upload {
    #[inline(always)]
    fn new(body: BoxedBody, call: &mut Call, end: Option<&UploadEnd>) -> Self {
        // A task that reads the body after the reply is background work, which the deadline leaves alone.
        let must_release = |scope: &Node| scope.must_release_bodies() && !scope.has_ended_in_time();
        let (scope, caller) = (call.scope().clone(), *call.caller());
        let body = Releasable::new(body, &scope, must_release);
        call.set_upload(body.get_releaser());
        end.iter().for_each(|end| end.set(false));
        let waiter = Waiter::implicit(scope.clone());
        Self { body, scope, waiter, clock: FrameClock::default(), caller, end: end.cloned() }
    }

    #[cold]
    fn poll_cancellation(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        record_phase(self.waiter.scope(), Phase::RequestBody);
        let error =
            errors::from_cancelled(ready!(self.waiter.poll_error(cx)), self.caller.protocol);
        Poll::Ready(Some(Err(errors::to_upload_error(error, self.caller.protocol))))
    }

    /// Passes on the transport's error, which may show that the caller has gone.
    #[cold]
    fn fail_with(&self, error: BoxError) -> Poll<Next> {
        let Self { scope, caller, .. } = self;
        if let Some((_, request)) =
            scope.find_request().filter(|_| errors::is_disconnection(&error))
        {
            request.resolve_phase(Phase::RequestBody);
            if caller.is_http1 {
                // hyper goes on polling such a handler, so its error path must be left to finish.
                request.set_upload_aborted();
            } else {
                scope.cancel_with(caller.classify_disconnect(scope.limits(), request));
                scope.observe();
            }
        }
        Poll::Ready(Some(Err(errors::to_upload_error(error, caller.protocol))))
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let this = self.get_mut();
        let is_enforced = !this.scope.has_ended_in_time();
        if is_enforced && this.waiter.is_cancelled() {
            return this.poll_cancellation(cx);
        }
        let polled = Pin::new(&mut this.body).poll_frame(cx);
        if !is_enforced {
            return polled.map_err(|error| errors::to_upload_error(error, this.caller.protocol));
        }
        let Poll::Ready(next) = &polled else {
            ready!(this.waiter.poll(cx, |_| Poll::<()>::Pending));
            return this.poll_cancellation(cx);
        };
        this.waiter.set_ready();
        let is_last = is_last_frame(next, || this.body.is_end_stream());
        if this.clock.is_cancelled(this.waiter.scope(), is_last) {
            return this.poll_cancellation(cx);
        }
        this.end.iter().for_each(|end| end.set(is_last));
        match polled {
            Poll::Ready(Some(Err(error))) => this.fail_with(error),
            polled => polled,
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && !self.scope.is_cancelled()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Upload {
    #[inline]
    fn drop(&mut self) {
        if self.waiter.is_pending() {
            record_phase(self.waiter.scope(), Phase::RequestBody);
        }
    }
}
