//! The response body.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, SizeHint};

use crate::{
    BoxError,
    body::{BoxedBody, Next, ReadAhead},
};

/// The body of a [`DeadlineService`](super::DeadlineService)'s response.
///
/// A reply that was complete in memory is sent as it is. A stream is polled with the deadline
/// current, and on cancellation ends with its protocol's error status or, failing that, with an error.
pub struct ResponseBody(ReadAhead);

impl ResponseBody {
    #[inline]
    pub(super) fn new(body: ReadAhead) -> Self {
        Self(body)
    }

    #[inline(always)]
    pub(super) fn from_body(
        body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Self {
        match body.is_end_stream() {
            true => Self::default(),
            false => Self(ReadAhead::new(BoxedBody::new(body))),
        }
    }

    #[inline]
    pub(super) fn get_mut(&mut self) -> &mut ReadAhead {
        &mut self.0
    }

    pub(super) fn into_inner(self) -> ReadAhead {
        self.0
    }
}

impl Default for ResponseBody {
    fn default() -> Self {
        Self(ReadAhead::empty())
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
