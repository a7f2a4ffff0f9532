//! Probe's handlers. They only read the deadline, to report it: stopping them is the layer's job.

use std::{sync::Arc, time::Duration};

use futures_util::{
    StreamExt, TryStreamExt, future,
    stream::{self, BoxStream},
};
use tonic::{Request, Response, Status, Streaming, metadata::MetadataMap};
use tower_deadline::Deadline;
use tower_deadline_proto::probe::{Reply, Task, probe_client::ProbeClient, probe_server::Probe};

use super::{client::Client, metadata::text};
use crate::protocol::{CALL_ID, Event, FAIL_WITH, NEXT_HOPS, REPLY_SIZES, onward_id};

type Answer<T> = Result<Response<T>, Status>;
type Tasks = BoxStream<'static, Result<Task, Status>>;
type Replies = BoxStream<'static, Result<Reply, Status>>;

pub struct Handlers {
    pub onward: Client,
}

#[tonic::async_trait]
impl Probe for Handlers {
    type DownloadStream = Replies;
    type ChatStream = Replies;

    async fn unary(&self, request: Request<Task>) -> Answer<Reply> {
        let (run, script) = Run::start(request.metadata());
        let (metadata, _, task) = request.into_parts();
        let task = wait(script.receive(task)?).await?;
        let reply = match text(&metadata, NEXT_HOPS).filter(|hops| !hops.is_empty()) {
            Some(hops) => self.forward(task, &script.id, hops).await?,
            None => script.reply(0),
        };
        run.finish();
        Ok(Response::new(reply))
    }

    async fn download(&self, request: Request<Task>) -> Answer<Replies> {
        let (run, script) = Run::start(request.metadata());
        let task = script.receive(request.into_inner())?;
        let rounds = stream::iter(0..task.count).then(move |_| wait(task.clone()));
        Ok(Response::new(run.reply_to_each(rounds.boxed())))
    }

    async fn upload(&self, request: Request<Streaming<Task>>) -> Answer<Reply> {
        let (run, script) = Run::start(request.metadata());
        let tasks = script.perform_each(request.into_inner());
        let count = tasks.try_fold(0, |count, _| future::ok(count + 1)).await?;
        run.finish();
        Ok(Response::new(Reply { count, ..Reply::default() }))
    }

    async fn chat(&self, request: Request<Streaming<Task>>) -> Answer<Replies> {
        let (run, script) = Run::start(request.metadata());
        Ok(Response::new(run.reply_to_each(script.perform_each(request.into_inner()))))
    }
}

impl Handlers {
    async fn forward(&self, task: Task, id: &str, hops: &str) -> Result<Reply, Status> {
        let (next, later) = hops.split_once(' ').unwrap_or((hops, ""));
        let malformed = || Status::invalid_argument(format!("malformed {NEXT_HOPS} or {CALL_ID}"));
        let mut request = Request::new(task);
        for (name, value) in [(CALL_ID, onward_id(id).as_str()), (NEXT_HOPS, later)] {
            request.metadata_mut().insert(name, value.parse().map_err(|_| malformed())?);
        }
        let connection = self.onward.connection(next.parse().map_err(|_| malformed())?);
        Ok(ProbeClient::new(connection).unary(request).await?.into_inner())
    }
}

async fn wait(task: Task) -> Result<Task, Status> {
    tokio::time::sleep(Duration::from_millis(task.wait_ms)).await;
    Ok(task)
}

/// What a call's metadata asks of its handler.
struct Script {
    id: String,
    reply_sizes: Vec<usize>,
    failure: Option<String>,
}

impl Script {
    fn read(metadata: &MetadataMap) -> Self {
        let sizes = text(metadata, REPLY_SIZES).unwrap_or_default().split_whitespace();
        let failure = metadata.get_bin(FAIL_WITH).and_then(|message| message.to_bytes().ok());
        Self {
            id: text(metadata, CALL_ID).unwrap_or_default().to_owned(),
            reply_sizes: sizes.map(|size| size.parse().expect("the runner wrote it")).collect(),
            failure: failure.map(|message| String::from_utf8_lossy(&message).into_owned()),
        }
    }

    fn receive(&self, task: Task) -> Result<Task, Status> {
        Event::Received { id: self.id.clone(), size: task.payload.len() }.report();
        self.failure.as_ref().map_or(Ok(task), |message| Err(Status::unknown(message)))
    }

    fn perform_each(self: Arc<Self>, tasks: Streaming<Task>) -> Tasks {
        tasks.map(move |task| self.receive(task?)).and_then(wait).boxed()
    }

    fn reply(&self, index: usize) -> Reply {
        let size = self.reply_sizes.get(index).copied().unwrap_or(0);
        Reply { payload: vec![0; size], ..Reply::default() }
    }
}

/// Reports a handler's start, and its end however that comes.
struct Run {
    script: Arc<Script>,
    finished: bool,
}

impl Run {
    fn start(metadata: &MetadataMap) -> (Self, Arc<Script>) {
        let script = Arc::new(Script::read(metadata));
        let budget_ms =
            Deadline::current().map(|deadline| deadline.remaining().as_secs_f64() * 1e3);
        Event::Started { id: script.id.clone(), budget_ms }.report();
        (Self { script: script.clone(), finished: false }, script)
    }

    fn finish(mut self) {
        self.finished = true;
    }

    fn reply_to_each(self, tasks: Tasks) -> Replies {
        stream::try_unfold((self, tasks, 0), async |(run, mut tasks, index)| {
            if tasks.try_next().await?.is_none() {
                run.finish();
                return Ok(None);
            }
            Ok(Some((run.script.reply(index), (run, tasks, index + 1))))
        })
        .boxed()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        Event::Ended { id: self.script.id.clone(), finished: self.finished }.report();
    }
}
