//! The part of a response body that is still being produced.
//!
//! A cancelled producer is dropped and never polled again. Any poll could take another item from
//! its source, such as a job from a queue, and tonic's encoder takes many in one poll. A shield
//! inside the producer finishes on a task of its own.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, header::CONTENT_LENGTH};
use http_body::{Body, Frame, SizeHint};
use tower_deadline_core::{
    Cause, Outcome, Phase,
    raw::{Node, Waiter},
};

use super::{call::Call, caller::Caller, error_response::ExpirySource, policy::PolicyRef};
use crate::{
    BoxError,
    body::{BoxedBody, FrameClock, Next, Slot, is_last_frame},
    wire::{self, FrameTracker},
};

pub(super) struct Stream {
    /// hyper stops polling a body whose reader has stalled, so the producer waits in a slot.
    slot: Slot<Box<Producer>>,
    /// Wakes the reader when the producer must be dropped.
    reader: Waiter,
    clock: FrameClock,
    frames: FrameTracker,
    /// The bytes still due, if a length was declared. That leaves no room for an ending of our own.
    /// At zero, hyper drops the body without asking for its end.
    remaining_length: Option<u64>,
    size_hint: SizeHint,
    has_ended: bool,
    /// These describe an expiry after the call has gone with the producer.
    scope: Arc<Node>,
    caller: Caller,
    policy: PolicyRef,
}

/// Dropping it ends the call.
struct Producer {
    body: Option<BoxedBody>,
    call: Call,
    /// It is `None` until the body has ended or its reader has disconnected.
    outcome: Option<Outcome>,
}

impl Stream {
    /// `frames` and `read_length` describe what has been read from `body` already.
    pub(super) fn new(
        mut call: Call,
        body: BoxedBody,
        frames: FrameTracker,
        headers: &HeaderMap,
        read_length: u64,
    ) -> Self {
        // An observed reply has not been read ahead, so it may still be a unary one.
        if call.observation().is_none() {
            call.record_stream_start();
        }
        let size_hint = body.size_hint();
        let declared = || headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse::<u64>().ok();
        let enforced_scope = call.enforced_scope().clone();
        let (scope, caller, policy) = (call.scope().clone(), *call.caller(), call.policy().clone());
        let producer = Box::new(Producer { body: Some(body), call, outcome: None });
        let slot = Slot::new(producer, &enforced_scope, Node::is_cancelled);
        slot.subscribe();
        Self {
            slot,
            reader: Waiter::new(enforced_scope),
            clock: FrameClock::default(),
            frames,
            remaining_length: size_hint
                .exact()
                .or_else(|| Some(declared()?.saturating_sub(read_length))),
            size_hint,
            has_ended: false,
            scope,
            caller,
            policy,
        }
    }

    /// Returns `None` if the request is cancelled and the producer has been dropped.
    fn poll_producer(&mut self, cx: &mut Context<'_>) -> Poll<Option<Next>> {
        let producer = self.slot.take().filter(|_| !self.reader.scope().is_cancelled());
        let Some(mut producer) = producer else { return Poll::Ready(None) };
        let mut next = match self.reader.poll(cx, |cx| producer.poll_frame(cx)) {
            Poll::Ready(Some(next)) => next,
            Poll::Ready(None) => return Poll::Ready(None),
            Poll::Pending => {
                producer.call.record_stream_start();
                self.slot.put_back(producer);
                return Poll::Pending;
            }
        };

        let body = producer.body.as_ref().expect("it was just polled");
        let was_between_messages = self.frames.is_between_frames();
        let chunk = next.iter().flatten().find_map(Frame::data_ref);
        if let Some(chunk) = chunk {
            self.frames.advance(chunk);
            if let Some(length) = &mut self.remaining_length {
                *length = length.saturating_sub(chunk.len() as u64);
                self.size_hint = body.size_hint();
            }
        }
        let is_last = is_last_frame(&next, || body.is_end_stream()) || self.frames.has_ended();
        // Under a deadline that only signals, an end is suspect only if the producer was given the error.
        let is_truncated = self.clock.is_cancelled(&self.scope, is_last)
            && (self.reader.scope().is_cancelled() || (is_last && self.scope.was_observed()))
            && !(chunk.is_some() && self.remaining_length == Some(0));
        if is_truncated {
            // Data that was taken from the producer is sent, but not a status that came with it.
            let is_sent = chunk.is_some() && !self.frames.has_status();
            if self.frames.has_status() && !(was_between_messages && self.frames.has_ended()) {
                self.frames = FrameTracker::unframed();
            }
            return Poll::Ready(is_sent.then_some(next));
        }

        if let Some(trailers) = next.iter_mut().flatten().find_map(Frame::trailers_mut)
            && !self.caller.is_trusted
        {
            wire::write_blame(trailers, None);
        }
        if is_last || self.remaining_length == Some(0) && self.reader.scope().is_cancelled() {
            self.has_ended = !matches!(next, Some(Err(_)));
            producer.outcome = Some(Outcome::LateOk);
        } else {
            self.slot.put_back(producer);
        }
        Poll::Ready(Some(next))
    }

    /// Ends a cancelled stream with its protocol's error status if one is valid here, or else fails it.
    #[cold]
    fn build_ending(&mut self) -> Next {
        let error = self.reader.scope().cancellation().or(self.scope.cancellation())?.error;
        let ending = self.frames.ending(&error.into()).filter(|_| self.remaining_length.is_none());
        let Some(mut ending) = ending else { return Some(Err(error.into())) };
        if let Some(trailers) = ending.trailers_mut() {
            let source =
                ExpirySource { scope: &self.scope, caller: &self.caller, policy: &self.policy };
            source.write_metadata(trailers, error, Phase::ResponseBody);
        }
        self.has_ended = true;
        Some(Ok(ending))
    }
}

impl Body for Stream {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let this = self.get_mut();
        if this.has_ended {
            return Poll::Ready(None);
        }
        Poll::Ready(ready!(this.poll_producer(cx)).unwrap_or_else(|| this.build_ending()))
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended
    }

    fn size_hint(&self) -> SizeHint {
        self.size_hint
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Some(mut producer) = self.slot.take() else { return };
        if self.remaining_length == Some(0) && !self.scope.is_cancelled() {
            producer.outcome = Some(Outcome::LateOk);
        } else {
            producer.call.record_disconnect();
            producer.outcome = Some(Outcome::CutOff);
        }
    }
}

impl Producer {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let (body, call) = (self.body.as_mut().expect("it is dropped last"), &self.call);
        let poll = || Pin::new(body).poll_frame(cx);
        call.span().in_fallback_span(|| match Arc::ptr_eq(call.scope(), call.enforced_scope()) {
            true => poll(),
            false => call.scope().enter(poll),
        })
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        let call = &mut self.call;
        if self.outcome.is_none() {
            // Unless the producer has panicked, the scope is cancelled already.
            call.scope().cancel(Cause::REQUESTED);
        }
        if call.cancellation().is_some() {
            call.request().resolve_phase(Phase::ResponseBody);
        }
        call.span().in_scope(|| call.scope().enter(|| self.body = None));
        call.finish(Phase::ResponseBody, self.outcome.unwrap_or(Outcome::CutOff), None);
    }
}
