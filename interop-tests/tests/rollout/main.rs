//! A chain of three processes, taken from observing to enforcing by reloads under load.

mod hop;

use std::{collections::BTreeMap, env};

use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tower_deadline_interop::{PATIENCE, hyper_client, ms};

use crate::hop::Hop;

/// A quick call takes a small part of this, and a slow one far more, so a busy machine changes neither.
const BUDGET: &str = "1500ms";
const QUICK_MS: u64 = 20;
const SLOW_MS: u64 = 2200;
const ONE_SLOW_IN: usize = 10;

/// How many calls of each duration got each status.
type Statuses = BTreeMap<(u64, u16), usize>;

fn settings(hop: &Hop, mode: &str, share: f64) -> Value {
    let default = if hop.name == "gateway" { BUDGET } else { "off" };
    json!({ "name": hop.name, "default_timeout": default, "reserve": "20ms", "mode": mode, "share": share })
}

/// Starts a call every few milliseconds, and makes the reloads at even intervals among them.
///
/// A reload is a hop's position in the chain, a mode and a share. A bad one comes before each.
async fn load(chain: &mut [Hop; 3], calls: usize, reloads: &[(usize, &str, f64)]) -> Statuses {
    let (client, mut started) = (hyper_client(), JoinSet::new());
    let (interval, mut reloads) = (calls / (reloads.len() + 1), reloads.iter());
    for n in 1..=calls {
        let lookup_ms = if n % ONE_SLOW_IN == 0 { SLOW_MS } else { QUICK_MS };
        let response =
            client.get(format!("{}/checkout/{lookup_ms}", chain[0].url).parse().unwrap());
        started.spawn(async move {
            (lookup_ms, timeout(PATIENCE, response).await.unwrap().unwrap().status().as_u16())
        });
        sleep(ms(4)).await;
        if n % interval == 0
            && let Some(&(position, mode, share)) = reloads.next()
        {
            let hop = &mut chain[position];
            assert!(!hop.reload(&json!({ "max_timeout": "1ms", "reserve": "1s" })).await);
            assert!(hop.reload(&settings(hop, mode, share)).await);
        }
    }
    let mut statuses = Statuses::new();
    for outcome in started.join_all().await {
        *statuses.entry(outcome).or_default() += 1;
    }
    statuses
}

async fn take_expiries(chain: &mut [Hop; 3]) -> Vec<usize> {
    let mut expiries = Vec::new();
    for hop in chain {
        expiries.push(hop.take_expiries().await);
    }
    expiries
}

#[tokio::test]
async fn reloads_fail_no_call_and_observing_predicts_what_enforcing_does() {
    if let Ok(name) = env::var(hop::NAME) {
        return hop::run(&name).await;
    }
    let stock = Hop::start("stock", None).await;
    let orders = Hop::start("orders", Some(&stock)).await;
    let mut chain = [Hop::start("gateway", Some(&orders)).await, orders, stock];
    for hop in &mut chain {
        assert!(hop.reload(&settings(hop, "observe", 1.0)).await);
    }
    let each_hop = |mode, share| [0, 1, 2].map(|position| (position, mode, share));

    let observing = load(&mut chain, 400, &each_hop("observe", 1.0)).await;
    assert_eq!(observing, [((QUICK_MS, 200), 360), ((SLOW_MS, 200), 40)].into());
    let predicted = take_expiries(&mut chain).await;

    let stages = [("signal", 0.5), ("signal", 1.0), ("enforce", 0.5), ("enforce", 1.0)];
    let reloads = stages.map(|(mode, share)| each_hop(mode, share)).concat();
    let mut moving = load(&mut chain, 520, &reloads).await;
    moving.retain(|outcome, _| ![(SLOW_MS, 200), (SLOW_MS, 504)].contains(outcome));
    assert_eq!(moving, [((QUICK_MS, 200), 468)].into());
    take_expiries(&mut chain).await;

    let enforcing = load(&mut chain, 400, &each_hop("enforce", 1.0)).await;
    assert_eq!(enforcing, [((QUICK_MS, 200), 360), ((SLOW_MS, 504), 40)].into());
    let enforced = take_expiries(&mut chain).await;

    println!("expiries at each hop: {predicted:?} predicted, {enforced:?} enforced");
    for (predicted, enforced) in predicted.into_iter().zip(enforced) {
        assert!(enforced > 0 && predicted.abs_diff(enforced) * 20 <= enforced);
    }
}
