//! A probe service that tells the test what its handlers saw.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use tokio::{
    sync::{Mutex, mpsc},
    time::{sleep, timeout},
};
use tonic::{Request, Response, Status, Streaming, service::Routes};
use tower_deadline::{Cause, Deadline};
use tower_deadline_proto::probe::{
    Reply, Task,
    probe_server::{Probe, ProbeServer},
};

use crate::{PATIENCE, ms};

/// Notes from the server's side, in order.
#[derive(Clone, Debug)]
pub struct Journal {
    sender: mpsc::UnboundedSender<String>,
    receiver: Arc<Mutex<mpsc::UnboundedReceiver<String>>>,
}

impl Default for Journal {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, receiver: Arc::new(Mutex::new(receiver)) }
    }
}

impl Journal {
    /// Adds a note.
    pub fn note(&self, note: impl ToString) {
        self.sender.send(note.to_string()).expect("the journal holds its own receiver");
    }

    /// Waits for the next note.
    pub async fn next(&self) -> String {
        let mut receiver = self.receiver.lock().await;
        let note = timeout(PATIENCE, receiver.recv()).await.expect("no note came");
        note.expect("the journal holds its own sender")
    }

    /// Takes the notes that have come so far.
    pub async fn take_all(&self) -> Vec<String> {
        let mut receiver = self.receiver.lock().await;
        std::iter::from_fn(|| receiver.try_recv().ok()).collect()
    }

    /// Notes the cause, if the result is dropped under one.
    #[must_use]
    pub fn on_cancelled_drop(&self) -> impl Send + Sync + use<> {
        struct OnDrop(Journal);

        impl Drop for OnDrop {
            fn drop(&mut self) {
                if let Some(cause) = Cause::current() {
                    self.0.note(cause);
                }
            }
        }
        OnDrop(self.clone())
    }
}

/// Handlers that know nothing of deadlines, beyond reporting the one that they see.
#[derive(Clone, Debug, Default)]
pub struct TestProbe {
    /// Gets the cause of each dropped handler, and how each upload ended.
    pub journal: Journal,
}

impl From<TestProbe> for Routes {
    fn from(probe: TestProbe) -> Self {
        Self::new(ProbeServer::new(probe))
    }
}

impl TestProbe {
    async fn perform(self, task: Task) -> Result<Reply, Status> {
        let budget_us = Deadline::current().map(|it| it.remaining().as_micros() as u64);
        if task.wait_ms > 0 {
            let _guard = self.journal.on_cancelled_drop();
            sleep(ms(task.wait_ms)).await;
        }
        Ok(Reply { budget_us, count: task.count, payload: task.payload })
    }

    async fn count(self, mut tasks: Streaming<Task>) -> Result<Reply, Status> {
        let mut count = 0;
        loop {
            match tasks.message().await {
                Ok(Some(task)) => sleep(ms(task.wait_ms)).await,
                Ok(None) => {
                    self.journal.note(format!("upload complete after {count}"));
                    return Ok(Reply { count, ..Reply::default() });
                }
                Err(status) => {
                    self.journal.note(format!("upload failed: {:?}", status.code()));
                    return Err(status);
                }
            }
            count += 1;
        }
    }
}

type Replies = BoxStream<'static, Result<Reply, Status>>;

#[tonic::async_trait]
impl Probe for TestProbe {
    type DownloadStream = Replies;
    type ChatStream = Replies;

    async fn unary(&self, request: Request<Task>) -> Result<Response<Reply>, Status> {
        self.clone().perform(request.into_inner()).await.map(Response::new)
    }

    async fn download(&self, request: Request<Task>) -> Result<Response<Replies>, Status> {
        let (probe, task) = (self.clone(), request.into_inner());
        let replies =
            stream::iter(0..task.count).then(move |_| probe.clone().perform(task.clone()));
        Ok(Response::new(replies.boxed()))
    }

    async fn upload(&self, request: Request<Streaming<Task>>) -> Result<Response<Reply>, Status> {
        // On a plain task, which outlives the handler as a shield would, on a stock server too.
        let reader = tokio::spawn(self.clone().count(request.into_inner()));
        reader.await.expect("the reader does not panic").map(Response::new)
    }

    async fn chat(&self, request: Request<Streaming<Task>>) -> Result<Response<Replies>, Status> {
        let probe = self.clone();
        let replies = request.into_inner().and_then(move |task| probe.clone().perform(task));
        Ok(Response::new(replies.boxed()))
    }
}
