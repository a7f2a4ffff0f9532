//! The caller's request body, which belongs to the whole call and not to one attempt.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body as _, Frame};
use tonic::{Status, body::Body};
use tower_deadline_core::raw::{Limits, Node};

pub(super) type Item = Result<Frame<Bytes>, Status>;

pub(super) struct Source {
    body: Body,
    /// The scope that the call was made in.
    scope: Option<Arc<Node>>,
}

impl Source {
    pub(super) fn new(body: Body) -> Self {
        Self { body, scope: Node::current() }
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    /// The client layer polls an upload in its attempt's scope. A stream that saw that scope could
    /// stop when the attempt is cancelled, and the next attempt would send the part as the whole.
    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let mut poll = || Pin::new(&mut self.body).poll_frame(cx);
        if Node::current().is_none() {
            return poll();
        }
        self.scope.get_or_insert_with(|| Node::new(None, Limits::default())).enter(poll)
    }
}
