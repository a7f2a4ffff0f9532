//! The server's process. Dropping it kills the process.

use std::{process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::{Instant, timeout},
};
use tower_deadline_interop::PATIENCE;

pub struct Process {
    pub grpc: String,
    pub http: String,
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    printed: Vec<String>,
}

impl Process {
    /// Starts a process with no drain delay.
    pub async fn start(wait_for_calls: Duration, wait_for_cleanup: Duration) -> Self {
        Self::start_with(&[wait_for_calls, wait_for_cleanup, Duration::ZERO]).await
    }

    /// `waits` are `wait_for_calls`, `wait_for_cleanup` and optionally `drain_delay`.
    pub async fn start_with(waits: &[Duration]) -> Self {
        let mut child = Command::new(env!("CARGO_BIN_EXE_sigterm-server"))
            .args(waits.iter().map(|wait| wait.as_millis().to_string()))
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
        let grpc = output.next_line().await.unwrap().unwrap();
        let http = output.next_line().await.unwrap().unwrap();
        Self { grpc, http, child, output, printed: Vec::new() }
    }

    /// Reads the output up to a line that starts with `prefix`.
    pub async fn wait_for(&mut self, prefix: &str) {
        let read = async {
            while !self.printed.last().is_some_and(|line| line.starts_with(prefix)) {
                self.printed.push(self.output.next_line().await.unwrap().expect("it exited early"));
            }
        };
        timeout(PATIENCE, read).await.unwrap_or_else(|_| panic!("it never printed {prefix:?}"));
    }

    pub async fn send_signal(&self, signal: &str) {
        let kill = format!("kill -s {signal} {}", self.child.id().unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
    }

    /// Sends `signal`. Returns all that the process printed, and how long it took to exit.
    pub async fn stop(mut self, signal: &str) -> (Vec<String>, Duration) {
        let sent = Instant::now();
        self.send_signal(signal).await;
        self.wait_for("shutdown ").await;
        let exit = timeout(PATIENCE, self.child.wait()).await.unwrap().unwrap();
        assert!(exit.success(), "{exit}");
        (self.printed, sent.elapsed())
    }
}
