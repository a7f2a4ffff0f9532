//! The response body, whose trailers tell the throttle how the call ended.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tonic::Code;
use tower::BoxError;

use super::{headers::Pushback, method::Codes, status};
use crate::policies::retry::Throttle;

pin_project! {
    /// The body of a [`Configured`](super::Configured) channel's response.
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        // Until the call's status is known.
        uncounted: Option<(Throttle, Codes)>,
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn new(inner: B) -> Self {
        Self { inner: Some(inner), uncounted: None }
    }

    pub(super) fn count_in(&mut self, throttle: Throttle, retried: Codes) {
        self.uncounted = Some((throttle, retried));
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self { inner: None, uncounted: None }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        let this = self.project();
        let Some(inner) = this.inner.as_pin_mut() else { return Poll::Ready(None) };
        let mut next = ready!(inner.poll_frame(cx)).map(|frame| frame.map_err(Into::into));
        if this.uncounted.is_some()
            && let Some((code, pushback)) = next.as_mut().and_then(final_status)
            && let Some((throttle, retried)) = this.uncounted.take()
        {
            status::count(&throttle, retried, code, pushback);
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map_or_else(|| SizeHint::with_exact(0), Body::size_hint)
    }
}

/// The status that `frame` ends its call with. The client layer turns an expiry's trailers into an error.
fn final_status<D>(frame: &mut Result<Frame<D>, BoxError>) -> Option<(Code, Pushback)> {
    match frame {
        Ok(frame) => {
            let trailers = frame.trailers_ref()?;
            Some((status::of_trailers(trailers)?, Pushback::read(trailers)))
        }
        Err(error) => {
            Some((status::of_error(error).0, Pushback::read(status::metadata_of(error)?)))
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
