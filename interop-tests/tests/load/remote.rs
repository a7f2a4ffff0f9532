//! A probe server on a runtime of its own, so that it can be frozen or killed like a process.

use std::{sync::mpsc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::{runtime::Runtime, sync::oneshot};
use tonic::{Code, Request, Status, transport::Channel};
use tower::layer::util::Identity;
use tower_deadline::{DeadlineLayer, PropagateDeadline};
use tower_deadline_interop::{Journal, Served, TestProbe, serve_tonic};
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};

use crate::harness::{FOREVER, workers};

pub type Client = ProbeClient<PropagateDeadline<Channel>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    Layered,
    Stock,
}

pub struct Remote {
    pub served: Served,
    pub journal: Journal,
    runtime: Option<Runtime>,
}

impl Remote {
    pub async fn start(server: Server) -> Self {
        let (runtime, probe) = (workers(1), TestProbe::default());
        let journal = probe.journal.clone();
        let served = runtime.spawn(async move {
            match server {
                Server::Layered => serve_tonic(DeadlineLayer, probe).await,
                Server::Stock => serve_tonic(Identity::new(), probe).await,
            }
        });
        Self { served: served.await.unwrap(), journal, runtime: Some(runtime) }
    }

    /// Blocks the server's only thread until the result is dropped. Its sockets stay open.
    pub async fn freeze(&self) -> impl Send + use<> {
        let ((thaw, thawed), (freeze, frozen)) = (mpsc::channel::<()>(), oneshot::channel());
        self.runtime.as_ref().unwrap().spawn(async move {
            freeze.send(()).unwrap();
            thawed.recv().unwrap_err();
        });
        frozen.await.unwrap();
        thaw
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let runtime = self.runtime.take().unwrap();
        tokio::task::block_in_place(|| drop(runtime));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Unary,
    Download,
    Upload,
    Chat,
}

pub const METHODS: [Method; 4] = [Method::Unary, Method::Download, Method::Upload, Method::Chat];

impl Method {
    /// Makes a call that never finishes by itself, and returns the status that ends it.
    pub async fn hang(self, mut client: Client, budget: Duration) -> Code {
        let slow = Task { wait_ms: FOREVER.as_millis() as u64, count: 1, ..Task::default() };
        // h2 also closes a connection over some 2,000 unread frames below 256 bytes, expired or not.
        let first = Task { payload: vec![0; 256], ..Task::default() };
        let unfinished = stream::iter([first]).chain(stream::pending());
        let ending = async {
            let replies = match self {
                Self::Unary => return client.unary(within(budget, slow)).await.map(drop),
                Self::Upload => return client.upload(within(budget, unfinished)).await.map(drop),
                Self::Download => client.download(within(budget, slow)).await?,
                Self::Chat => client.chat(within(budget, unfinished)).await?,
            };
            replies.into_inner().try_for_each(async |_| Ok::<_, Status>(())).await
        };
        ending.await.map_or_else(|status| status.code(), |()| Code::Ok)
    }
}

fn within<T>(budget: Duration, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(budget);
    request
}
