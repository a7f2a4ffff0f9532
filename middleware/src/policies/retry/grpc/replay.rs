//! Lets several attempts send one request body.
//!
//! Each attempt has a reader. A reader that has caught up polls the source, and the chunk is kept
//! for the others by reference count. Nothing is read ahead.
//!
//! Invariants:
//!
//! - Once the call is committed, at most one reader is open, and `chunks` is what it has yet to read.
//! - A closed reader fails. It never ends cleanly, which would pass for a whole upload.
//! - The source knows only the waker of the reader that polled it last. So whenever a reader gets
//!   something, is closed or is dropped, the others are woken.
//! - The source is not polled or dropped, and no scope is cancelled, under the lock.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use tonic::{Status, body::Body};

use super::{
    buffer::Reservation,
    source::{Item, Source},
};
use crate::{CancelScope, Cause, lock::lock};

/// A call's handle on its request body. Attempts are numbered in the order of their readers.
#[derive(Clone)]
pub(super) struct Replay(Arc<Mutex<State>>);

struct State {
    /// `None` while a reader polls it, and after its end.
    source: Option<Source>,
    length: Option<u64>,
    chunks: VecDeque<Bytes>,
    reservation: Reservation,
    /// An error or trailers. Neither can be replayed, so either commits the call.
    last: Option<Box<Item>>,
    has_ended: bool,
    /// Whether the source's `is_end_stream` said so, which decides the frame that ends the stream.
    has_announced_end: bool,
    is_committed: bool,
    reader_count: usize,
    /// Only of the open readers, because a call that waits for a connection can open any number.
    cursors: Vec<Cursor>,
}

struct Cursor {
    index: usize,
    position: usize,
    waker: Option<Waker>,
    scope: Option<CancelScope>,
}

/// What must wait until the lock is released.
#[derive(Default)]
struct Deferred {
    losers: Vec<CancelScope>,
    closed: Vec<Cursor>,
    wakers: Vec<Waker>,
    chunks: VecDeque<Bytes>,
}

/// Where a call stands after one of its attempts has failed.
#[derive(Clone, Copy)]
pub(super) enum Standing {
    CanReplay,
    /// It was committed to that attempt.
    Committed,
    /// It was committed to another.
    Superseded,
}

impl Replay {
    pub(super) fn new(source: Body, reservation: Reservation) -> Self {
        let is_empty = source.is_end_stream();
        Self(Arc::new(Mutex::new(State {
            length: source.size_hint().exact(),
            source: Some(Source::new(source)),
            chunks: VecDeque::new(),
            reservation,
            last: None,
            has_ended: is_empty,
            has_announced_end: is_empty,
            is_committed: false,
            reader_count: 0,
            cursors: Vec::new(),
        })))
    }

    /// The body for the next attempt, unless the call is committed. If it is later committed to
    /// another attempt, `scope` is cancelled.
    pub(super) fn open(&self, scope: Option<&CancelScope>) -> Option<Body> {
        let reader = self.update(|state, _| {
            if state.is_committed {
                return None;
            }
            let (index, scope) = (state.reader_count, scope.cloned());
            state.reader_count += 1;
            state.cursors.push(Cursor { index, position: 0, waker: None, scope });
            let (is_at_end, remaining) = (state.is_at_end(index), state.length);
            Some(Reader { replay: self.clone(), index, is_at_end, remaining, has_source: false })
        });
        reader.map(Body::new)
    }

    /// Commits the call to attempt `index`. False if it is already committed to another.
    pub(super) fn commit(&self, index: usize) -> bool {
        self.update(|state, deferred| {
            let is_open = state.find_cursor(index).is_some();
            if is_open {
                state.commit(Some(index), deferred);
            }
            is_open
        })
    }

    /// Stops attempt `index` from sending any more.
    pub(super) fn close(&self, index: usize) -> Standing {
        self.update(|state, deferred| {
            state.wake_all(deferred);
            deferred.closed.extend(state.cursors.extract_if(.., |cursor| cursor.index == index));
            match (!deferred.closed.is_empty(), state.is_committed) {
                (false, _) => Standing::Superseded,
                (true, true) => Standing::Committed,
                (true, false) => Standing::CanReplay,
            }
        })
    }

    fn update<R>(&self, change: impl FnOnce(&mut State, &mut Deferred) -> R) -> R {
        let mut deferred = Deferred::default();
        let result = change(&mut lock(&self.0), &mut deferred);
        deferred.losers.iter().for_each(|scope| scope.cancel(Cause::SUPERSEDED));
        deferred.wakers.into_iter().for_each(Waker::wake);
        result
    }
}

impl State {
    /// What reader `index` yields next, if that is known without the source.
    fn next(&mut self, index: usize) -> Poll<Option<Item>> {
        let Some(cursor) = self.cursors.iter_mut().find(|cursor| cursor.index == index) else {
            return Poll::Ready(Some(Err(Status::aborted("the attempt was superseded"))));
        };
        let chunk = match self.is_committed {
            true => self.chunks.pop_front(),
            false => self.chunks.get(cursor.position).cloned(),
        };
        cursor.position += usize::from(chunk.is_some());
        self.release_if_sent();
        match chunk.map(|chunk| Ok(Frame::data(chunk))).or_else(|| self.last.take().map(|it| *it)) {
            None if !self.has_ended => Poll::Pending,
            next => Poll::Ready(next),
        }
    }

    fn find_cursor(&self, index: usize) -> Option<&Cursor> {
        self.cursors.iter().find(|cursor| cursor.index == index)
    }

    fn set_waker(&mut self, index: usize, waker: Option<Waker>) {
        if let Some(cursor) = self.cursors.iter_mut().find(|cursor| cursor.index == index) {
            cursor.waker = waker;
        }
    }

    fn is_at_end(&self, index: usize) -> bool {
        let Some(cursor) = self.find_cursor(index) else { return false };
        let read = if self.is_committed { 0 } else { cursor.position };
        self.has_announced_end && read == self.chunks.len() && self.last.is_none()
    }

    /// Keeps what the source gave to reader `index`.
    fn store(&mut self, index: usize, item: Item, deferred: &mut Deferred) {
        let can_replay = match item.map(Frame::into_data) {
            Ok(Ok(mut chunk)) => {
                let fits = !self.is_committed && self.reservation.grow(&mut chunk);
                self.chunks.push_back(chunk);
                fits
            }
            Ok(Err(trailers)) => self.end_with(Ok(trailers)),
            Err(error) => self.end_with(Err(error)),
        };
        if !can_replay {
            // The attempt that has sent the most goes on. That is this one, unless it has failed.
            let rank = |cursor: &&Cursor| (cursor.position, cursor.index == index);
            self.commit(self.cursors.iter().max_by_key(rank).map(|cursor| cursor.index), deferred);
        }
    }

    fn end_with(&mut self, last: Item) -> bool {
        (self.last, self.has_ended) = (Some(Box::new(last)), true);
        false
    }

    fn commit(&mut self, winner: Option<usize>, deferred: &mut Deferred) {
        if mem::replace(&mut self.is_committed, true) {
            return;
        }
        self.wake_all(deferred);
        let losers = self.cursors.extract_if(.., |cursor| Some(cursor.index) != winner);
        deferred.losers.extend(losers.filter_map(|cursor| cursor.scope));
        let sent = self.cursors.first().map_or(self.chunks.len(), |winner| winner.position);
        let unsent = self.chunks.split_off(sent);
        deferred.chunks = mem::replace(&mut self.chunks, unsent);
        self.release_if_sent();
    }

    fn release_if_sent(&mut self) {
        if self.is_committed && self.chunks.is_empty() {
            self.reservation.release();
        }
    }

    fn wake_all(&mut self, deferred: &mut Deferred) {
        deferred.wakers.extend(self.cursors.iter_mut().filter_map(|cursor| cursor.waker.take()));
    }
}

/// The request body of one attempt.
struct Reader {
    replay: Replay,
    index: usize,
    is_at_end: bool,
    remaining: Option<u64>,
    /// Still set on drop only if the source has panicked.
    has_source: bool,
}

impl Reader {
    /// Yields what is known. Failing that it takes the source, if `may_poll` and no other has it.
    fn read(
        &mut self,
        state: &mut State,
        waker: &Waker,
        may_poll: bool,
    ) -> (Poll<Option<Item>>, Option<Source>) {
        let next = state.next(self.index);
        let source = state.source.take_if(|_| may_poll && next.is_pending());
        (self.is_at_end, self.has_source) = (state.is_at_end(self.index), source.is_some());
        if next.is_pending() && source.is_none() {
            state.set_waker(self.index, Some(waker.clone()));
        }
        if let Poll::Ready(Some(Ok(frame))) = &next {
            let sent = frame.data_ref().map_or(0, |chunk| chunk.len() as u64);
            self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(sent));
        }
        (next, source)
    }
}

impl http_body::Body for Reader {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let replay = self.replay.clone();
        let (next, source) = replay.update(|state, _| self.read(state, cx.waker(), true));
        let Some(mut source) = source else { return next };

        let polled = source.poll_frame(cx);
        let has_announced_end = polled.is_ready() && source.is_end_stream();
        let has_ended = has_announced_end || matches!(polled, Poll::Ready(None));
        let source = (!has_ended).then_some(source);
        replay.update(|state, deferred| {
            (state.source, state.has_ended) = (source, has_ended);
            state.has_announced_end = has_announced_end;
            state.set_waker(self.index, None);
            if polled.is_ready() || state.find_cursor(self.index).is_none() {
                state.wake_all(deferred);
            }
            if let Poll::Ready(Some(item)) = polled {
                state.store(self.index, item, deferred);
            }
            self.read(state, cx.waker(), false).0
        })
    }

    fn is_end_stream(&self) -> bool {
        self.is_at_end
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.replay.update(|state, deferred| {
            state.set_waker(self.index, None);
            if self.has_source {
                let panicked = Status::internal("the request stream panicked");
                state.store(self.index, Err(panicked), deferred);
            }
            state.wake_all(deferred);
        });
    }
}
