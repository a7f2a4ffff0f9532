//! A rolling deploy of real processes under load, with the guide's set-up and with the baseline.
//!
//! It needs the nginx that `peers/install` installs, and takes about 70 s.

#![cfg(unix)]

mod load;
mod nginx;
mod replica;
mod summary;

use std::{collections::VecDeque, time::Duration};

use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tower_deadline::{
    Layer, PropagateDeadline, PropagateDeadlineLayer,
    retry::{Configured, ServiceConfig},
};
use tower_deadline_interop::ms;

use self::{
    load::generate_load,
    nginx::Nginx,
    replica::{Port, Replica},
    summary::Summary,
};

const RESTARTS_PER_REPLICA: usize = 5;
/// How long the load balancer takes to probe a replica that has got SIGTERM.
const PROBE_LATENCY: Duration = ms(1000);
const TEST_TIMEOUT: Duration = ms(20_000);

/// The guide's config. Only reads are safe to run twice, so only they have a retry policy.
const CONFIG: &str = r#"{"methodConfig": [
    {"name": [{"service": "shop.Stock"}, {"service": "probe.Probe"}], "timeout": "10s", "waitForReady": true},
    {
        "name": [{"service": "probe.Probe", "method": "Unary"}],
        "timeout": "10s",
        "waitForReady": true,
        "retryPolicy": {"maxAttempts": 4, "initialBackoff": "0.1s", "maxBackoff": "1s",
                        "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}
    }
]}"#;

type LayeredChannel = Configured<PropagateDeadline<Channel>>;

#[derive(Clone, Copy, PartialEq)]
enum Build {
    Guide,
    Baseline,
}

/// Restarts each replica in turn. A single replica is called directly, and several through nginx.
async fn deploy(build: Build, replica_count: usize) -> Summary {
    let replicas = join_all((0..replica_count).map(|_| Replica::start(build, Port::reserve())));
    let replicas = replicas.await;
    let nginx = if replica_count > 1 { Some(Nginx::start(&replicas).await) } else { None };
    let channel = nginx.as_ref().map_or(&replicas[0].port, |nginx| &nginx.port).connect_lazy();
    let stop_load = CancellationToken::new();
    let load = match build {
        Build::Baseline => tokio::spawn(generate_load(channel, stop_load.clone())),
        Build::Guide => {
            let config = ServiceConfig::from_json(CONFIG).unwrap();
            let channel = config.layer(PropagateDeadlineLayer.layer(channel));
            tokio::spawn(generate_load(channel, stop_load.clone()))
        }
    };

    let (mut replicas, mut exits) = (VecDeque::from(replicas), Vec::new());
    for index in (0..replica_count).cycle().take(replica_count * RESTARTS_PER_REPLICA) {
        // Endless streams need a moment to reconnect to a single replica.
        sleep(ms(600) / replica_count.pow(2) as u32).await;
        let update_routing = async |port: &Port| {
            let Some(nginx) = &nginx else { return };
            sleep(PROBE_LATENCY).await;
            port.wait_for_health(false).await;
            nginx.set_ready(index, false);
        };
        let (port, exit) = replicas.pop_front().unwrap().stop(update_routing).await;
        exits.push(exit);
        replicas.push_back(Replica::start(build, port).await);
        nginx.iter().for_each(|nginx| nginx.set_ready(index, true));
    }

    sleep(ms(500)).await;
    stop_load.cancel();
    let results = load.await.unwrap();
    let final_exits = join_all(replicas.into_iter().map(|replica| replica.stop(async |_| {})));
    let final_output = final_exits.await.into_iter().flat_map(|(_, exit)| exit.output);
    Summary::new(results, exits, final_output.collect())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs nginx; run interop-tests/run"]
async fn a_rolling_deploy_loses_no_call() {
    let summaries = tokio::join!(
        deploy(Build::Guide, 3),
        deploy(Build::Baseline, 3),
        deploy(Build::Guide, 1),
        deploy(Build::Baseline, 1),
    );
    let topologies = [("nginx", summaries.0, summaries.1), ("direct", summaries.2, summaries.3)];

    println!("\n{}", Summary::TABLE_HEADER);
    for (name, guide, baseline) in &topologies {
        println!("| {name}, baseline {baseline}\n| {name}, the guide's set-up {guide}");
    }
    let (mut passed_count, mut failed_count) = (0, 0);
    for (name, guide, baseline) in &topologies {
        for (requirement, is_met) in guide.check_requirements(baseline) {
            if is_met {
                passed_count += 1;
            } else {
                failed_count += 1;
                println!("{name}: failed: {requirement}");
            }
        }
        guide.list_errors().take(10).for_each(|error| println!("{name}: {error}"));
    }
    println!("{passed_count} passed, {failed_count} failed");
    assert_eq!(failed_count, 0);
}
