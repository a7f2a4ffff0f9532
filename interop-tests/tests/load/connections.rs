//! Mass expiry on one HTTP/2 connection, beside a healthy call, with the README's limit on early resets.

use std::time::Duration;

use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};
use tower_deadline_interop::{layered_client, ms};
use tower_deadline_proto::probe::{Reply, Task};

use crate::{
    harness::{Baseline, on_two_workers, size},
    remote::{Client, METHODS, Method, Remote, Server},
};

/// A conversation that fails if its connection does. New calls would only reconnect.
struct Healthy {
    tasks: mpsc::Sender<Task>,
    replies: Streaming<Reply>,
}

impl Healthy {
    async fn start(mut client: Client) -> Self {
        let (tasks, receiver) = mpsc::channel(1);
        let replies = client.chat(ReceiverStream::new(receiver)).await.unwrap().into_inner();
        Self { tasks, replies }
    }

    async fn converse(&mut self) -> Result<(), String> {
        // If this fails, the reply says why.
        let _ = self.tasks.send(Task::default()).await;
        let reply = self.replies.message().await.map_err(|status| format!("{status:?}"))?;
        reply.map(drop).ok_or("the stream has ended".into())
    }
}

/// Has `calls` expire together, and returns any other statuses.
async fn expire(client: &Client, method: Method, budget: Duration, calls: usize) -> Vec<Code> {
    let callers: JoinSet<_> = (0..calls).map(|_| method.hang(client.clone(), budget)).collect();
    let mut codes = callers.join_all().await;
    codes.retain(|&code| code != Code::DeadlineExceeded);
    codes.dedup();
    codes
}

/// Runs `load` for each server and method, on a connection that must outlive it.
fn assert_survives(load: impl AsyncFn(&Remote, &Client, Method) -> Vec<Code>) {
    on_two_workers(async {
        let (baseline, mut faults) = (Baseline::now(), Vec::new());
        for server in [Server::Layered, Server::Stock] {
            for method in METHODS {
                let remote = Remote::start(server).await;
                let client = layered_client(&remote.served).await;
                let mut healthy = Healthy::start(client.clone()).await;

                let wrong_codes = load(&remote, &client, method).await;
                let survival = healthy.converse().await;
                let notes = remote.journal.take_all().await;
                let looked_whole = notes.iter().filter(|it| it.contains("complete")).count();
                // A busy client may need more than its 10 ms to fail each body, and then only the
                // server's layer can tell.
                let is_misled = looked_whole > 0 && matches!(server, Server::Layered);
                if !wrong_codes.is_empty() || survival.is_err() || is_misled {
                    faults.push(format!(
                        "{server:?} {method:?}: {wrong_codes:?}, {looked_whole} cut uploads \
                         looked whole, the healthy call: {survival:?}"
                    ));
                }
            }
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
        baseline.work_returns().await;
    });
}

#[test]
fn bursts_that_expire_while_they_are_being_sent_spare_the_connection() {
    assert_survives(async |_, client, method| {
        let mut wrong_codes = Vec::new();
        for budget in [1, 3, 10, 30].into_iter().cycle().take(size(4, 100)) {
            wrong_codes.extend(expire(client, method, ms(budget), size(300, 1000)).await);
        }
        wrong_codes
    });
}

#[test]
fn calls_that_expire_together_in_their_handlers_spare_the_connection() {
    assert_survives(async |_, client, method| {
        // More than the server's limit on early resets can close the connection.
        expire(client, method, ms(size(400, 2000) as u64), size(1200, 2000)).await
    });
}

#[test]
fn calls_that_expire_while_the_server_stalls_spare_the_connection() {
    assert_survives(async |remote, client, method| {
        let _frozen = remote.freeze().await;
        let mut wrong_codes = expire(client, method, ms(50), size(100, 1000)).await;
        for _ in 0..25 {
            wrong_codes.extend(expire(client, method, ms(3), 1).await);
        }
        sleep(ms(20)).await;
        wrong_codes
    });
}
