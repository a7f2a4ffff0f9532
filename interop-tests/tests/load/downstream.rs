//! A downstream that is killed, frozen or never accepting.

use std::time::Duration;

use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tonic::{Code, transport::Channel};
use tower::Layer;
use tower_deadline::{PropagateDeadlineLayer, Tracker};
use tower_deadline_interop::{PATIENCE, layered_client, listen, ms};
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};

use crate::{
    harness::{Baseline, FOREVER, eventually, on_two_workers, size},
    remote::{Client, METHODS, Remote, Server},
};

const BUDGET: Duration = ms(200);
/// Nothing else would ever answer these calls, so this can be generous.
const MOST_LATENESS: Duration = ms(3000);

fn call_every_method(client: &Client, calls: usize, budget: Duration) -> JoinSet<Code> {
    let methods = METHODS.into_iter().cycle().take(calls);
    methods.map(|method| method.hang(client.clone(), budget)).collect()
}

/// More calls than a `Channel` can queue, so that some never find it ready.
async fn assert_answered_by_the_deadline(client: &Client) {
    let (calls, start) = (size(1500, 10_000), Instant::now());
    let codes = call_every_method(client, calls, BUDGET).join_all().await;
    let took = start.elapsed();
    println!("{calls} calls with a budget of {BUDGET:?} were all answered after {took:.1?}");
    assert!(codes.iter().all(|&code| code == Code::DeadlineExceeded));
    assert!(took < BUDGET + MOST_LATENESS);
}

#[test]
fn callers_of_a_frozen_server_are_answered_by_their_deadline() {
    on_two_workers(async {
        let remote = Remote::start(Server::Layered).await;
        let baseline = Baseline::now();
        let mut client = layered_client(&remote.served).await;
        client.unary(Task::default()).await.unwrap();
        let frozen = remote.freeze().await;
        assert_answered_by_the_deadline(&client).await;
        drop(client);
        Tracker::global().drain(PATIENCE).await.unwrap();
        baseline.work_returns().await;
        drop(frozen);
    });
}

#[test]
fn callers_of_a_server_that_never_accepts_are_answered_by_their_deadline() {
    on_two_workers(async {
        let (_listener, address) = listen().await;
        let baseline = Baseline::now();
        let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
        assert_answered_by_the_deadline(&ProbeClient::new(PropagateDeadlineLayer.layer(channel)))
            .await;
        baseline.work_returns().await;
    });
}

#[test]
fn callers_of_a_killed_server_hear_an_error_that_is_not_an_expiry() {
    on_two_workers(async {
        let (baseline, calls) = (Baseline::now(), size(400, 4000));
        let remote = Remote::start(Server::Layered).await;
        let callers = call_every_method(&layered_client(&remote.served).await, calls, FOREVER);
        eventually(|| match Tracker::global().remaining() {
            remaining if remaining.calls == calls => Ok(()),
            remaining => Err(remaining.to_string()),
        })
        .await;
        sleep(ms(20)).await;

        drop(remote);
        for code in callers.join_all().await {
            assert!(![Code::Ok, Code::DeadlineExceeded].contains(&code), "{code:?}");
        }
        baseline.everything_returns().await;
    });
}
