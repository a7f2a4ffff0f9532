//! Where a body waits between polls, so that a cancellation can drop it.
//!
//! Nobody polls the upload of a shielded handler, or the stream of a stalled reader. An unread body
//! fills its connection's window and blocks other calls. A value is never polled or dropped in the
//! slot, so nobody waits for the lock while user code runs.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, OnceLock},
    task::{Context, Poll, Wake, Waker},
};

use bytes::Bytes;
use http_body::{Body, SizeHint};
use tokio::runtime::Handle;
use tower_deadline_core::raw::{Node, Waiter};

use super::{BoxedBody, Next};
use crate::{BoxError, lock::lock};

pub(crate) struct Slot<T>(Arc<Shared<T>>);

struct Shared<T> {
    /// It is `None` during a poll, and once it has been released.
    value: Mutex<Option<T>>,
    scope: Arc<Node>,
    must_release: fn(&Node) -> bool,
    /// These are empty for a slot whose owner calls a [`Releaser`].
    waiter: Mutex<Option<Waiter>>,
    runtime: OnceLock<Handle>,
}

impl<T: Send + 'static> Slot<T> {
    /// Holds `value` until `scope` is cancelled in a way for which `must_release` is true.
    #[inline]
    pub(crate) fn new(value: T, scope: &Arc<Node>, must_release: fn(&Node) -> bool) -> Self {
        let (value, scope) = (Mutex::new(Some(value)), scope.clone());
        Self(Arc::new(Shared {
            value,
            scope,
            must_release,
            waiter: Mutex::new(None),
            runtime: OnceLock::new(),
        }))
    }

    /// Has the cancellation release the value, on a task.
    pub(crate) fn subscribe(&self) {
        if let Ok(runtime) = Handle::try_current() {
            self.0.runtime.get_or_init(|| runtime);
            self.0.register(Some(Waiter::new(self.0.scope.clone())));
        }
    }

    /// Returns `None` if the value has been released.
    #[inline]
    pub(crate) fn take(&self) -> Option<T> {
        lock(&self.0.value).take()
    }

    #[inline]
    pub(crate) fn put_back(&self, value: T) {
        *lock(&self.0.value) = Some(value);
        // The cancellation may just have found the slot empty.
        self.0.release_if_due();
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if self.0.runtime.get().is_some() {
            let waiter = lock(&self.0.waiter).take();
            drop(waiter);
        }
        self.0.release();
    }
}

impl<T> Shared<T> {
    fn release(&self) {
        let value = lock(&self.value).take();
        drop(value);
    }

    #[inline]
    fn release_if_due(&self) {
        if self.scope.is_cancelled() && (self.must_release)(&self.scope) {
            self.release();
        }
    }
}

impl<T: Send + 'static> Shared<T> {
    /// Waits for the cancellation, or acts on it. It is called again if the scope's timer stops.
    fn register(self: &Arc<Self>, first: Option<Waiter>) {
        let mut slot = lock(&self.waiter);
        *slot = first.or(slot.take());
        slot.iter_mut().for_each(|waiter| waiter.register(&Waker::from(self.clone())));
        drop(slot);
        self.release_if_due();
    }
}

/// Releases a [`Releasable`] whose scope is cancelled.
pub(crate) struct Releaser(Arc<Shared<BoxedBody>>);

impl Releaser {
    pub(crate) fn release(&self) {
        self.0.release_if_due();
    }
}

impl<T: Send + 'static> Wake for Shared<T> {
    fn wake(self: Arc<Self>) {
        // Destructors are user code, which must not run inside a timer or another request's poll.
        if let Some(runtime) = self.runtime.get() {
            let shared = self.clone();
            runtime.spawn(async move { shared.register(None) });
        }
    }
}

/// A received body, which is not empty, in a slot. Once it has been released, it fails with the cancellation.
pub(crate) struct Releasable {
    slot: Slot<BoxedBody>,
    /// These are copied after each poll, because the body must not be called under its lock.
    size_hint: SizeHint,
    is_end_stream: bool,
    has_ended: bool,
}

impl Releasable {
    #[inline]
    pub(crate) fn new(body: BoxedBody, scope: &Arc<Node>, must_release: fn(&Node) -> bool) -> Self {
        Self {
            size_hint: body.size_hint(),
            slot: Slot::new(body, scope, must_release),
            is_end_stream: false,
            has_ended: false,
        }
    }

    pub(crate) fn subscribe(&self) {
        self.slot.subscribe();
    }

    pub(crate) fn get_releaser(&self) -> Releaser {
        Releaser(self.slot.0.clone())
    }
}

impl Body for Releasable {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let this = self.get_mut();
        let Some(mut body) = this.slot.take() else {
            let cancellation = this.slot.0.scope.cancellation().filter(|_| !this.has_ended);
            return Poll::Ready(cancellation.map(|cancellation| Err(cancellation.error.into())));
        };
        let polled = Pin::new(&mut body).poll_frame(cx);
        if let Poll::Ready(next) = &polled {
            (this.size_hint, this.is_end_stream) = (body.size_hint(), body.is_end_stream());
            this.has_ended = next.is_none() || this.is_end_stream;
        }
        if !this.has_ended {
            this.slot.put_back(body);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.is_end_stream
    }

    fn size_hint(&self) -> SizeHint {
        self.size_hint
    }
}
