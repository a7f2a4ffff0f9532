//! A job queue that shows how many items a response stream has taken.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use tokio::sync::mpsc;

use super::*;

#[derive(Clone)]
pub struct JobQueue(Arc<Mutex<mpsc::UnboundedReceiver<()>>>);

pub fn make_job_queue() -> (mpsc::UnboundedSender<()>, JobQueue) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (sender, JobQueue(Arc::new(Mutex::new(receiver))))
}

impl JobQueue {
    /// Returns a stream that takes each job and yields the message `job` for it.
    pub fn stream(&self) -> impl Stream<Item = Frame<Bytes>> + Send + use<> {
        let receiver = self.0.clone();
        stream::poll_fn(move |cx| receiver.lock().unwrap().poll_recv(cx))
            .map(|()| Frame::data(encode_message(b"job")))
    }

    pub fn count_queued(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}
