//! A body whose first frames have been read, to find out whether it is complete.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, StreamBody};
use sync_wrapper::SyncWrapper;

use super::{BoxedBody, Next, boxed::dispatch};
use crate::BoxError;

/// Yields the frames that were read ahead, and then the rest of the body.
///
/// Two frames are enough for a unary reply: its message, and its status.
pub(crate) struct ReadAhead {
    chunks: [Option<Bytes>; 2],
    rest: Rest,
    /// The bytes still to come, if the body declared its length.
    length: Option<u64>,
}

#[derive(Default)]
enum Rest {
    /// Nothing follows, and `is_end_stream` says so.
    #[default]
    Ended,
    /// Nothing follows, which only a poll shows. hyper frames that differently.
    Exhausted,
    Trailers(HeaderMap),
    Failed(BoxError),
    Unread(Unread),
}

/// `BoxBody` and reqwest need a body that is `Sync`, which tonic's and axum's are not.
///
/// The wrapper allows no shared access, so the hints are copied after each poll.
struct Unread {
    body: SyncWrapper<BoxedBody>,
    size_hint: SizeHint,
    is_end_stream: bool,
}

impl Unread {
    /// `body` must not be empty.
    #[inline(always)]
    fn new(body: BoxedBody) -> Self {
        Self { size_hint: body.size_hint(), is_end_stream: false, body: SyncWrapper::new(body) }
    }
}

impl ReadAhead {
    /// Reads nothing yet.
    #[inline(always)]
    pub(crate) fn new(body: BoxedBody) -> Self {
        let unread = Unread::new(body);
        Self { chunks: [None, None], length: unread.size_hint.exact(), rest: Rest::Unread(unread) }
    }

    #[inline(always)]
    pub(crate) fn empty() -> Self {
        Self { chunks: [None, None], rest: Rest::Ended, length: Some(0) }
    }

    /// Makes a complete body.
    pub(crate) fn from_bytes(bytes: Bytes) -> Self {
        let length = Some(bytes.len() as u64);
        Self {
            chunks: [Some(bytes).filter(|bytes| !bytes.is_empty()), None],
            rest: Rest::Ended,
            length,
        }
    }

    /// Takes up to two chunks, and the end if it comes among them, without waiting.
    pub(crate) fn read(&mut self, cx: &mut Context<'_>) {
        let Rest::Unread(unread) = &mut self.rest else { return };
        match dispatch!(unread.body.get_mut(), |body| read_frames(body, &mut self.chunks, cx)) {
            Some(end) => self.rest = end,
            None => unread.size_hint = unread.body.get_mut().size_hint(),
        }
    }

    /// Whether the end of the body was read.
    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        !matches!(self.rest, Rest::Unread(_))
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.rest, Rest::Failed(_))
    }

    #[inline]
    pub(crate) fn has_declared_length(&self) -> bool {
        self.length.is_some()
    }

    #[inline]
    pub(crate) fn chunks(&self) -> impl Iterator<Item = &Bytes> {
        self.chunks.iter().flatten()
    }

    #[inline]
    pub(crate) fn trailers_mut(&mut self) -> Option<&mut HeaderMap> {
        if let Rest::Trailers(trailers) = &mut self.rest { Some(trailers) } else { None }
    }

    /// Takes the part that has not been read, if there is any. The body then ends without it.
    pub(crate) fn take_unread(&mut self) -> Option<BoxedBody> {
        match mem::take(&mut self.rest) {
            Rest::Unread(unread) => return Some(unread.body.into_inner()),
            rest => self.rest = rest,
        }
        None
    }

    /// Replaces what follows the chunks with `body`.
    pub(crate) fn set_unread<B>(&mut self, body: B)
    where
        B: Body<Data = Bytes, Error = BoxError> + Send + 'static,
    {
        self.rest = Rest::Unread(Unread::new(BoxedBody::Unsync(body.boxed_unsync())));
    }

    fn poll_unread(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let Rest::Unread(unread) = &mut self.rest else { return Poll::Ready(None) };
        let body = unread.body.get_mut();
        let polled = Pin::new(&mut *body).poll_frame(cx);
        if let Poll::Ready(next) = &polled {
            (unread.size_hint, unread.is_end_stream) = (body.size_hint(), body.is_end_stream());
            next.iter().flatten().filter_map(Frame::data_ref).for_each(|chunk| self.count(chunk));
        }
        polled
    }

    #[inline]
    fn count(&mut self, chunk: &Bytes) {
        if let Some(length) = &mut self.length {
            *length = length.saturating_sub(chunk.len() as u64);
        }
    }

    /// Keeps the first `chunk_count` chunks, and ends the body with `ending`.
    pub(crate) fn truncate(&mut self, chunk_count: usize, ending: Result<Frame<Bytes>, BoxError>) {
        self.chunks.iter_mut().skip(chunk_count).for_each(|chunk| *chunk = None);
        self.length = None;
        self.set_unread(StreamBody::new(stream::iter([ending])));
    }
}

/// Fills the free slots of `chunks`. Returns the end of `body`, if that was reached.
#[inline(always)]
fn read_frames<B>(
    body: &mut B,
    chunks: &mut [Option<Bytes>; 2],
    cx: &mut Context<'_>,
) -> Option<Rest>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    for slot in chunks.iter_mut().filter(|slot| slot.is_none()) {
        match Pin::new(&mut *body).poll_frame(cx) {
            Poll::Pending => break,
            Poll::Ready(Some(Ok(frame))) if frame.is_data() => *slot = frame.into_data().ok(),
            Poll::Ready(Some(Ok(frame))) => {
                return Some(frame.into_trailers().map_or(Rest::Ended, Rest::Trailers));
            }
            Poll::Ready(Some(Err(error))) => return Some(Rest::Failed(error.into())),
            Poll::Ready(None) => return Some(Rest::Exhausted),
        }
        if body.is_end_stream() {
            return Some(Rest::Ended);
        }
    }
    None
}

impl Body for ReadAhead {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let this = self.get_mut();
        if let Some(chunk) = this.chunks.iter_mut().find_map(Option::take) {
            this.count(&chunk);
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        if !this.is_complete() {
            return this.poll_unread(cx);
        }
        Poll::Ready(match mem::take(&mut this.rest) {
            Rest::Trailers(trailers) => Some(Ok(Frame::trailers(trailers))),
            Rest::Failed(error) => Some(Err(error)),
            _ => None,
        })
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.chunks().next().is_none()
            && match &self.rest {
                Rest::Unread(body) => body.is_end_stream,
                rest => matches!(rest, Rest::Ended),
            }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match (self.length, &self.rest) {
            (Some(length), _) => SizeHint::with_exact(length),
            (None, Rest::Unread(body)) if self.chunks().next().is_none() => body.size_hint,
            (None, _) => SizeHint::default(),
        }
    }
}
