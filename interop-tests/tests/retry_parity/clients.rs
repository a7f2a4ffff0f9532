//! The clients under comparison.

use std::{fmt, path::Path, process::Stdio};

use futures_util::{TryStreamExt, future::join_all, stream};
use prost::Message;
use serde::Serialize;
use serde_json::Value;
use tokio::{io::AsyncWriteExt, net::TcpStream, process::Command};
use tonic::{Status, transport::Channel};
use tower_deadline::{Layer, PropagateDeadlineLayer, retry::ServiceConfig, timeout};
use tower_deadline_interop::PATIENCE;
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};

/// The calls of one scenario.
#[derive(Serialize)]
pub struct Order {
    pub target: String,
    /// The port to connect to just before the first call.
    pub start_port: u16,
    /// How many copies of each call are made at once. Only unary calls have several.
    pub concurrency: usize,
    config: String,
    method: String,
    /// Message `n` is a `Task` whose payload is this many bytes of value `n`.
    lengths: Vec<usize>,
    calls: usize,
}

impl Order {
    pub fn new(config: &Value, method: Option<&str>, lengths: Vec<usize>, calls: usize) -> Self {
        let (config, method) = (config.to_string(), method.unwrap_or("Unary").into());
        Self {
            target: String::new(),
            start_port: 0,
            concurrency: 1,
            config,
            method,
            lengths,
            calls,
        }
    }

    fn tasks(&self) -> Vec<Task> {
        let task = |(byte, &length)| Task { payload: vec![byte; length], ..Task::default() };
        (0..).zip(&self.lengths).map(task).collect()
    }

    /// What every attempt must send.
    pub fn request_body(&self) -> Vec<u8> {
        let frame = |task: Task| {
            [&[0][..], &(task.encoded_len() as u32).to_be_bytes(), &task.encode_to_vec()].concat()
        };
        self.tasks().into_iter().flat_map(frame).collect()
    }

    async fn run(&self) -> Vec<i32> {
        let channel = Channel::from_shared(format!("http://{}", self.target)).unwrap();
        let config = ServiceConfig::from_json(&self.config).unwrap();
        let client =
            ProbeClient::new(config.layer(PropagateDeadlineLayer.layer(channel.connect_lazy())));
        let mut statuses = Vec::new();
        TcpStream::connect(("127.0.0.1", self.start_port)).await.unwrap();
        for _ in 0..self.calls {
            let call = async |_| {
                let mut client = client.clone();
                let (mut tasks, all) = (self.tasks(), stream::iter(self.tasks()));
                let replies = match self.method.as_str() {
                    "Unary" => return client.unary(tasks.remove(0)).await.map(drop),
                    "Upload" => return client.upload(all).await.map(drop),
                    "Download" => client.download(tasks.remove(0)).await?,
                    _ => client.chat(all).await?,
                };
                replies.into_inner().try_for_each(async |_| Ok::<_, Status>(())).await
            };
            let calls = join_all((0..self.concurrency).map(call));
            for result in timeout(PATIENCE, calls).await.expect("a call hung") {
                statuses.push(result.map_or_else(|status| status.code().into(), |()| 0));
            }
        }
        statuses
    }
}

/// A peer has the directory in which the peers are installed.
#[derive(Clone, Copy)]
pub enum Client<'a> {
    Ours,
    Grpcio(&'a Path),
    GrpcJs(&'a Path),
}

impl Client<'_> {
    /// The statuses of each order's calls.
    pub async fn run(self, orders: &[Order]) -> Vec<Vec<i32>> {
        let (program, script, variable, packages) = match self {
            Self::Ours => return join_all(orders.iter().map(Order::run)).await,
            Self::Grpcio(built) => {
                ("python3", "grpcio_client.py", "PYTHONPATH", built.join("python"))
            }
            Self::GrpcJs(built) => {
                ("node", "grpc_js_client.cjs", "NODE_PATH", built.join("node/node_modules"))
            }
        };
        let mut peer = Command::new(program)
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/retry_parity").join(script))
            .env(variable, packages)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        peer.stdin.take().unwrap().write_all(&serde_json::to_vec(orders).unwrap()).await.unwrap();
        let output = timeout(3 * PATIENCE, peer.wait_with_output()).await.unwrap().unwrap();
        assert!(output.status.success(), "{self} failed");
        serde_json::from_slice(&output.stdout).unwrap()
    }
}

impl fmt::Display for Client<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ours => "tower-deadline",
            Self::Grpcio(_) => "grpcio",
            Self::GrpcJs(_) => "grpc-js",
        })
    }
}
