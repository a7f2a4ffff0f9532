//! Each adapter beside its bare driver under `tokio::time::timeout`, on the same seeded calls.
//!
//! `FULL_COMPARISON=1 interop-tests/postgres` runs every load, for longer.

use std::{env, sync::Arc, time::Duration};

use fastrand::Rng;
use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, SqlSafeStr};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};

use crate::{
    database::{Database, ms},
    setup::{Interface, Route, Setup},
};

const SEED: u64 = 0x10AD;
const POOL_SIZE: u32 = 4;
const MEAN_STATEMENT_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Distribution {
    Fixed,
    Exponential,
    /// 20 ms, and 1,620 ms for one statement in twenty.
    HeavyTailed,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    round_trip_ms: u64,
    distribution: Distribution,
    /// The arrival rate, as a multiple of the rate that the bare pool can serve.
    load: f64,
}

fn draw_exponential(random: &mut Rng, mean: Duration) -> Duration {
    mean.mul_f64(-(1.0 - random.f64()).ln())
}

/// Arrivals are a Poisson process, and budgets are 100 to 700 ms.
async fn count_successes(
    db: Database,
    setup: Setup,
    case: Case,
    duration: Duration,
    is_bare: bool,
) -> usize {
    let round_trip_count = match setup.interface {
        Interface::Guard => 1,
        Interface::Pool => 3,
        Interface::Closures => 5,
    };
    let slot_time = MEAN_STATEMENT_TIME + round_trip_count * ms(case.round_trip_ms);
    let mean_interval = (slot_time / POOL_SIZE).div_f64(case.load);
    let (db, mut random, mut calls) = (Arc::new(db), Rng::with_seed(SEED), JoinSet::new());
    let (started_at, mut offset) = (Instant::now(), Duration::ZERO);
    while offset < duration {
        sleep_until(started_at + offset).await;
        offset += draw_exponential(&mut random, mean_interval);
        let statement_time = match case.distribution {
            Distribution::Fixed => MEAN_STATEMENT_TIME,
            Distribution::Exponential => draw_exponential(&mut random, MEAN_STATEMENT_TIME),
            Distribution::HeavyTailed => ms(if random.u8(..20) == 0 { 1620 } else { 20 }),
        };
        let sql = format!("SELECT pg_sleep({})", statement_time.as_secs_f64());
        let (db, sql, budget) =
            (db.clone(), AssertSqlSafe(sql).into_sql_str(), ms(random.u64(100..700)));
        calls.spawn(async move {
            match is_bare {
                true => timeout(budget, db.execute_bare(sql)).await == Ok(true),
                false => {
                    matches!(tower_deadline::timeout(budget, db.execute(sql)).await, Ok(Ok(())))
                }
            }
        });
    }
    let success_count = calls.join_all().await.into_iter().filter(|is_ok| *is_ok).count();
    // The bare tokio-postgres pool has queued minutes of statements on the server.
    db.terminate_sessions().await;
    success_count
}

async fn compare_with_bare_driver(setup: Setup) {
    let is_full = env::var_os("FULL_COMPARISON").is_some();
    let loads: &[f64] = match setup.interface {
        _ if is_full => &[0.5, 1.0, 1.5, 3.0],
        Interface::Closures => &[3.0],
        _ => &[0.5, 3.0],
    };
    let duration = ms(if is_full { 15_000 } else { 6000 });
    let mut batches = Vec::new();
    for &load in loads {
        let cases = [Distribution::Fixed, Distribution::Exponential, Distribution::HeavyTailed]
            .map(|distribution| {
                [0, 5, 30].map(|round_trip_ms| Case { round_trip_ms, distribution, load })
            });
        // Overloaded bare sqlx logs in so often that nine cases at once would saturate two cores.
        let forks_often =
            load > 1.0 && setup.route == Route::Direct && setup.interface != Interface::Guard;
        batches.extend(
            cases.as_flattened().chunks(if forks_often { 3 } else { 9 }).map(<[_]>::to_vec),
        );
    }
    assert_no_worse(setup, batches, duration).await;
}

/// Runs the cases of each batch at the same time.
async fn assert_no_worse(setup: Setup, batches: Vec<Vec<Case>>, duration: Duration) {
    let mut failures = Vec::new();
    for cases in batches {
        let start = async |case: Case| {
            let db = Database::unconnected(setup, POOL_SIZE, "").await;
            db.relay.set_round_trip(case.round_trip_ms);
            db.assert_clean().await;
            db
        };
        let prepared =
            cases.into_iter().map(async |case| (case, tokio::join!(start(case), start(case))));
        let runs = join_all(prepared).await.into_iter().map(async |(case, (bare, ours))| {
            let bare = count_successes(bare, setup, case, duration, true);
            (case, tokio::join!(bare, count_successes(ours, setup, case, duration, false)))
        });
        for (case, (bare, ours)) in join_all(runs).await {
            let ratio = ours as f64 / bare as f64;
            let line = format!("{case:?}: bare {bare}, ours {ours}, ratio {ratio:.2}");
            println!("{:?} {:?} {line}", setup.interface, setup.route);
            let is_heavy_overload =
                case.distribution == Distribution::HeavyTailed && case.load == 3.0;
            if ours == 0 || ratio < if is_heavy_overload { 1.5 } else { 0.97 } {
                failures.push(line);
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

on_each_route! { [Pool, Closures, Guard] compare_with_bare_driver }
