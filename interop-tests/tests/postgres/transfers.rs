//! Transfers that are cancelled at random moments lose no money, and report what happened.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};
use tower_deadline::{postgres, with_deadline};

use crate::{
    database::{Database, disconnect_at},
    setup::Setup,
};

const SEED: u64 = 0x5EED;
const TRANSFERS: i32 = 2000;
pub const SCHEMA: &str = "
    CREATE TABLE accounts AS SELECT id, 1000 AS balance FROM generate_series(0, 9) AS id;
    CREATE TABLE ledger (id int PRIMARY KEY, account int, other int, sum int)";
const UNEXPLAINED_BALANCES: &str = "
    SELECT count(*) FROM accounts WHERE balance <> 1000
        + (SELECT coalesce(sum(sum), 0) FROM ledger WHERE account = accounts.id)
        - (SELECT coalesce(sum(sum), 0) FROM ledger WHERE other = accounts.id)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Report {
    Committed,
    NeverStarted,
    RolledBack,
    /// Its future was dropped, or its COMMIT got no answer.
    Unknown,
}

fn random(id: i32, purpose: &str, below: u16) -> i32 {
    let mut hasher = DefaultHasher::new();
    (SEED, id, purpose).hash(&mut hasher);
    (hasher.finish() % u64::from(below)) as i32
}

pub async fn transfer(db: &Database, id: i32) -> Result<(), postgres::Error> {
    // Locks are taken in the order of the accounts, so there is no deadlock.
    let account = random(id, "account", 5);
    let other = 5 + random(id, "other", 5);
    let sum = random(id, "sum", 200) - 100;
    let add = "UPDATE accounts SET balance = balance + $2 WHERE id = $1";
    let record = sqlx::query("INSERT INTO ledger VALUES ($1, $2, $3, $4)");

    let mut tx = db.begin().await?;
    tx.execute(sqlx::query(add).bind(account).bind(sum)).await?;
    tx.execute(sqlx::query(add).bind(other).bind(-sum)).await?;
    tx.execute(record.bind(id).bind(account).bind(other).bind(sum)).await?;
    tx.commit().await
}

async fn disturbed_transfer(db: Arc<Database>, id: i32, within: Duration) -> (i32, Report) {
    let moment = within * random(id, "moment", 1000) as u32 / 1000;
    let result = match random(id, "way", 3) {
        0 => Some(with_deadline(moment, transfer(&db, id)).await),
        1 => Some(disconnect_at(sleep(moment), transfer(&db, id)).await.0),
        _ => timeout(moment, transfer(&db, id)).await.ok(),
    };
    let report = match result {
        None => Report::Unknown,
        Some(Ok(())) => Report::Committed,
        Some(Err(postgres::Error::Cancelled(it))) if it.never_started() => Report::NeverStarted,
        Some(Err(postgres::Error::Cancelled(_))) => Report::RolledBack,
        Some(Err(error)) => panic!("transfer {id}: {error:?}"),
    };
    (id, report)
}

async fn cancelled_transfers_keep_the_total_and_report_the_truth(setup: Setup) {
    let db = Arc::new(Database::start_with(setup, 4, SCHEMA).await);
    let mut reports = Vec::new();
    for batch in (0..TRANSFERS).step_by(100) {
        // The moments follow the machine's pace, so that they fall all over a transfer.
        let started = Instant::now();
        transfer(&db, -1 - batch).await.unwrap();
        let within = started.elapsed() * 8;
        let transfers = stream::iter(batch..batch + 100)
            .map(|id| tokio::spawn(disturbed_transfer(db.clone(), id, within)));
        reports.extend(transfers.buffer_unordered(6).map(Result::unwrap).collect::<Vec<_>>().await);
    }
    let tally = assert_reports_are_true(&db, reports).await;
    assert_eq!(tally.len(), 4, "some ending never occurred: {tally:?}");
}

async fn so_do_transfers_over_tls(setup: Setup) {
    cancelled_transfers_keep_the_total_and_report_the_truth(Setup { has_tls: true, ..setup }).await;
}

on_each_route!(@case "multi_thread" cancelled_transfers_keep_the_total_and_report_the_truth [Pool, Closures]);
on_each_route!(@case "multi_thread" so_do_transfers_over_tls [Pool]);

/// Compares each report with the tables, and counts the reports of each kind.
pub async fn assert_reports_are_true(
    db: &Database,
    reports: Vec<(i32, Report)>,
) -> BTreeMap<Report, u32> {
    db.assert_clean().await;
    let number = async |sql: &'static str| -> i64 {
        sqlx::query_scalar(sql).fetch_one(&db.observer).await.unwrap()
    };
    assert_eq!(number("SELECT sum(balance) FROM accounts").await, 10_000);
    assert_eq!(number(UNEXPLAINED_BALANCES).await, 0);

    let ledger = sqlx::query_scalar::<_, i32>("SELECT id FROM ledger").fetch_all(&db.observer);
    let ledger = BTreeSet::from_iter(ledger.await.unwrap());
    let mut tally = BTreeMap::<Report, u32>::new();
    for (id, report) in reports {
        *tally.entry(report).or_default() += 1;
        if report != Report::Unknown {
            assert_eq!(ledger.contains(&id), report == Report::Committed, "{id}: {report:?}");
        }
    }
    tally
}
