//! The stand-in's request body, which it forwards as it arrives and buffers for retries.

use std::future::pending;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use tokio::{sync::watch, time::Instant};

#[derive(Default)]
struct Buffer {
    chunks: Vec<Bytes>,
    ended_at: Option<Instant>,
}

#[derive(Clone)]
pub struct Upload(watch::Receiver<Buffer>);

impl Upload {
    /// Reads `body` into the buffer on a task.
    pub fn spawn(body: Body) -> Self {
        let ended_at = http_body::Body::is_end_stream(&body).then(Instant::now);
        let (sender, receiver) = watch::channel(Buffer { ended_at, ..Buffer::default() });
        tokio::spawn(async move {
            let mut chunks = body.into_data_stream();
            while let Some(chunk) = chunks.try_next().await? {
                sender.send_modify(|buffer| buffer.chunks.push(chunk));
            }
            sender.send_modify(|buffer| _ = buffer.ended_at.get_or_insert_with(Instant::now));
            Ok::<_, axum::Error>(())
        });
        Self(receiver)
    }

    /// Returns the body from its first chunk. It fails if the client's body fails.
    pub fn replay(&self) -> Body {
        if self.ended_at().is_some() {
            return Body::from(self.0.borrow().chunks.concat());
        }
        Body::from_stream(stream::try_unfold((self.0.clone(), 0), async |(mut receiver, index)| {
            let is_ready =
                |buffer: &Buffer| index < buffer.chunks.len() || buffer.ended_at.is_some();
            let chunk = receiver.wait_for(is_ready).await?.chunks.get(index).cloned();
            Ok::<_, watch::error::RecvError>(chunk.map(|chunk| (chunk, (receiver, index + 1))))
        }))
    }

    pub fn ended_at(&self) -> Option<Instant> {
        self.0.borrow().ended_at
    }

    /// Returns the instant at which the body ended. It never returns if the body fails.
    pub async fn wait_for_end(mut self) -> Instant {
        _ = self.0.wait_for(|buffer| buffer.ended_at.is_some()).await;
        match self.ended_at() {
            Some(instant) => instant,
            None => pending().await,
        }
    }
}
