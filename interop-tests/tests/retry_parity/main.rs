//! The same service configs and scripted servers give the same attempts and statuses through our
//! client, grpcio and grpc-js.
//!
//! The peers' test needs what `peers/install` puts in `target/interop`, or in `INTEROP_BUILT`.

mod clients;
mod connecting;
mod server;

use std::{env, path::Path};

use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::Value;

use self::{
    clients::{Client, Order},
    server::{Outage, Server, Step},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenarios {
    configs: Value,
    scenarios: Vec<Scenario>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenario {
    name: String,
    config: String,
    /// `Unary` unless set.
    method: Option<String>,
    /// The payload length of each message: one of five bytes unless set.
    messages: Option<Vec<usize>>,
    /// How the server answers each attempt. It repeats the last.
    steps: Vec<Step>,
    #[serde(default)]
    outage: Outage,
    /// How many copies of each call are made at once: one unless set.
    concurrency: Option<usize>,
    /// The `grpc-previous-rpc-attempts` of each attempt that the server sees, for each copy. It is
    /// absent if that depends on timing.
    attempts: Option<Vec<u32>>,
    /// The status of each call. They are made one after another, on one channel.
    statuses: Vec<i32>,
    /// The peer to compare with: grpcio unless set, or `both`. grpcio has no hedging and does not
    /// resend a refused stream, so grpc-js stands in for it there.
    peer: Option<String>,
    /// What the peer gives, where we differ on purpose.
    theirs: Option<Seen>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
struct Seen {
    attempts: Option<Vec<u32>>,
    statuses: Vec<i32>,
}

/// Runs every scenario that is meant for `client`, and returns whether each passed.
async fn run(client: Client<'_>) -> Vec<bool> {
    let Scenarios { configs, mut scenarios } =
        serde_json::from_str(include_str!("scenarios.json")).unwrap();
    scenarios.retain(|scenario| {
        matches!(client, Client::Ours)
            || scenario.peer.as_deref() == Some("both")
            || scenario.peer.as_deref().unwrap_or("grpcio") == client.to_string()
    });
    let started = scenarios.iter().map(|scenario| start(scenario, &configs[&scenario.config]));
    let (servers, orders): (Vec<_>, Vec<_>) = join_all(started).await.into_iter().unzip();
    let statuses = client.run(&orders).await;
    assert_eq!(statuses.len(), scenarios.len());

    let check = |((scenario, Server { log, .. }), statuses): ((Scenario, Server), _)| {
        let copies = scenario.concurrency.unwrap_or(1);
        let attempts = scenario.attempts.map(|attempts| attempts.repeat(copies));
        let ours = Seen { attempts, statuses: scenario.statuses.repeat(copies) };
        let expected = scenario.theirs.filter(|_| !matches!(client, Client::Ours)).unwrap_or(ours);
        let seen = Seen { attempts: expected.attempts.as_ref().map(|_| log.attempts()), statuses };
        let passed = seen == expected && log.were_requests_intact();
        if !passed {
            let (name, intact) = (scenario.name, log.were_requests_intact());
            println!("{client}: {name}: {seen:?}, not {expected:?}; requests intact: {intact}");
        }
        passed
    };
    scenarios.into_iter().zip(servers).zip(statuses).map(check).collect()
}

async fn start(scenario: &Scenario, config: &Value) -> (Server, Order) {
    let lengths = scenario.messages.clone().unwrap_or(vec![5]);
    let mut order =
        Order::new(config, scenario.method.as_deref(), lengths, scenario.statuses.len());
    let server = server::start(scenario.steps.clone(), scenario.outage, order.request_body()).await;
    order.target = server.address.to_string();
    order.start_port = server.start_signal.address.port();
    order.concurrency = scenario.concurrency.unwrap_or(1);
    (server, order)
}

#[tokio::test]
async fn our_client_makes_the_expected_attempts() {
    assert!(run(Client::Ours).await.into_iter().all(|passed| passed));
}

#[tokio::test]
#[ignore = "needs grpcio and grpc-js; run interop-tests/run"]
async fn grpcio_and_grpc_js_make_the_same() {
    let standard = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/interop");
    let built = env::var("INTEROP_BUILT").unwrap_or(standard.into());
    let mut results = Vec::new();
    for client in
        [Client::Ours, Client::Grpcio(Path::new(&built)), Client::GrpcJs(Path::new(&built))]
    {
        let its = run(client).await;
        println!("\n{client}: {} scenarios", its.len());
        results.extend(its);
    }
    let failed = results.iter().filter(|&&passed| !passed).count();
    println!("{} passed, {failed} failed", results.len() - failed);
    assert_eq!(failed, 0);
}
