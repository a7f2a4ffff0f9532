//! One replica: a port, and the successive processes that serve it. Dropping it kills the process.

use std::{fmt, process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpSocket,
    process::{Child, Command},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tower_deadline_interop::ms;

use crate::{Build, TEST_TIMEOUT};

/// The default of `Shutdown::on_signal`.
const DRAIN_DELAY: Duration = ms(4000);

/// A socket that is bound but not listening. It refuses connections, and keeps the port from other tests.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    pub fn connect_lazy(&self) -> Channel {
        Endpoint::from_shared(format!("http://{self}")).unwrap().connect_lazy()
    }

    /// Probes as a readiness check does, until the result is `expected`.
    pub async fn wait_for_health(&self, expected: bool) {
        let is_serving = async || {
            let mut client = HealthClient::new(self.connect_lazy());
            let reply = client.check(HealthCheckRequest::default()).await;
            reply.is_ok_and(|reply| reply.get_ref().status() == ServingStatus::Serving)
        };
        let probes = async {
            while is_serving().await != expected {
                sleep(ms(20)).await;
            }
        };
        timeout(TEST_TIMEOUT, probes).await.expect("the health status did not change");
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.local_addr().unwrap().fmt(f)
    }
}

pub struct Replica {
    pub port: Port,
    build: Build,
    process: Child,
    /// Ends with the process. It gives the lines of output, and when the last call ended.
    output: JoinHandle<(Vec<String>, Instant)>,
}

/// How one process ended.
pub struct Exit {
    pub output: Vec<String>,
    /// From the end of its last call or of its drain delay. `None` if it had to be killed.
    pub latency: Option<Duration>,
}

impl Replica {
    pub async fn start(build: Build, port: Port) -> Self {
        let mut process = Command::new(env!("CARGO_BIN_EXE_restart-server"))
            .arg(port.to_string())
            .args((build == Build::Baseline).then_some("--baseline"))
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let output = tokio::spawn(async move {
            let (mut output, mut last_call_end) = (Vec::new(), Instant::now());
            while let Some(line) = lines.next_line().await.unwrap() {
                if line.starts_with("ended ") {
                    last_call_end = Instant::now();
                }
                output.push(line);
            }
            (output, last_call_end)
        });
        port.wait_for_health(true).await;
        Self { port, build, process, output }
    }

    /// Sends SIGTERM, and SIGKILL after a grace period. `on_signal` runs beside the shutdown.
    pub async fn stop(mut self, on_signal: impl AsyncFnOnce(&Port)) -> (Port, Exit) {
        // The baseline never exits while a stream is open, so a longer period would only add losses.
        let grace_period = if self.build == Build::Baseline { ms(2000) } else { ms(30_000) };
        let command = format!("kill -s TERM {}", self.process.id().unwrap());
        assert!(Command::new("sh").args(["-c", &command]).status().await.unwrap().success());
        let drain_end = Instant::now() + DRAIN_DELAY;
        let exit = async {
            let status = timeout(grace_period, self.process.wait()).await.ok()?.unwrap();
            assert!(status.success(), "{status}");
            Some(Instant::now())
        };
        let (exited_at, ()) = tokio::join!(exit, on_signal(&self.port));
        self.process.kill().await.unwrap();
        let (output, last_call_end) = self.output.await.unwrap();
        let latency = exited_at.map(|exited_at| exited_at - last_call_end.max(drain_end));
        (self.port, Exit { output, latency })
    }
}
