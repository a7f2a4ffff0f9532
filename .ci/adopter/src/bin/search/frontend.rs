//! A service that passes its work around, with the two layers added and nothing else.
//!
//! `carry.sed` has the edits that keep the deadline.

use std::sync::Mutex;

use futures_util::future::{BoxFuture, FutureExt, Shared};
use rayon::prelude::*;
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tonic::{
    Request, Response, Status,
    service::interceptor::InterceptedService,
    transport::{Channel, Endpoint},
};
use tower_deadline::{Layer, PropagateDeadline, PropagateDeadlineLayer, client::MissingDeadline};

use crate::proto::{Empty, backend_client::BackendClient, frontend_server};

type Reply = Result<Response<Empty>, Status>;
type Fill = Shared<BoxFuture<'static, Result<(), Status>>>;
type AddToken = fn(Request<()>) -> Result<Request<()>, Status>;
type Backend = BackendClient<InterceptedService<PropagateDeadline<Channel>, AddToken>>;

pub struct Frontend {
    backend: Backend,
    auditor: mpsc::Sender<Audit>,
    schema: Mutex<Option<Fill>>,
}

struct Audit {
    reply: oneshot::Sender<Reply>,
}

impl Frontend {
    pub fn new(backends: Vec<Endpoint>) -> Self {
        let layer = PropagateDeadlineLayer.missing_deadline(MissingDeadline::Warn);
        let channel = layer.layer(Channel::balance_list(backends.into_iter()));
        let backend = BackendClient::with_interceptor(channel, add_token as AddToken);
        let (auditor, mailbox) = mpsc::channel(8);
        #[allow(clippy::disallowed_methods, reason = "the actor belongs to no request")]
        tokio::spawn(run_auditor(backend.clone(), mailbox));
        Self { backend, auditor, schema: Mutex::default() }
    }

    /// Every caller awaits the one fill.
    async fn schema(&self) -> Result<(), Status> {
        let mut backend = self.backend.clone();
        let start = || {
            let fill = async move { backend.schema(Empty {}).await.map(drop) };
            let task = tokio::spawn(fill);
            task.map(|joined| joined.map_err(internal)?).boxed().shared()
        };
        let fill = self.schema.lock().unwrap().get_or_insert_with(start).clone();
        fill.await
    }

    /// It is spawned so that a hang-up cannot drop it halfway.
    async fn plan(&self) -> Reply {
        let mut backend = self.backend.clone();
        let plan = async move { backend.plan(Empty {}).await };
        tokio::spawn(plan).await.map_err(internal)?
    }

    async fn scan(&self) -> Result<(), Status> {
        let mut shards = JoinSet::new();
        for mut backend in vec![self.backend.clone(); 3] {
            let scan = async move { backend.scan(Empty {}).await };
            shards.spawn(scan);
        }
        shards.join_all().await.into_iter().try_for_each(|reply| reply.map(drop))
    }

    async fn rank(&self) -> Result<u64, Status> {
        let (mut backend, runtime) = (self.backend.clone(), Handle::current());
        let (reply, ranked) = oneshot::channel();
        let rank = move || {
            let weights = runtime.block_on(backend.weights(Empty {}));
            drop(reply.send(weights.map(|_| (0..1000_u64).into_par_iter().sum())));
        };
        rayon::spawn(rank);
        ranked.await.map_err(internal)?
    }

    async fn audit(&self) -> Reply {
        let (reply, audited) = oneshot::channel();
        self.auditor.send(Audit { reply }).await.map_err(internal)?;
        audited.await.map_err(internal)?
    }
}

#[tonic::async_trait]
impl frontend_server::Frontend for Frontend {
    async fn search(&self, _: Request<Empty>) -> Reply {
        self.backend.clone().authorize(Empty {}).await?;
        self.schema().await?;
        self.plan().await?;
        self.scan().await?;
        self.rank().await?;
        self.audit().await
    }
}

async fn run_auditor(mut backend: Backend, mut mailbox: mpsc::Receiver<Audit>) {
    while let Some(message) = mailbox.recv().await {
        let audit = backend.audit(Empty {});
        drop(message.reply.send(audit.await));
    }
}

fn add_token(mut request: Request<()>) -> Result<Request<()>, Status> {
    request.metadata_mut().insert("x-client", "frontend".parse().map_err(internal)?);
    Ok(request)
}

fn internal(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}
