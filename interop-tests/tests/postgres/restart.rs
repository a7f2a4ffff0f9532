//! The server restarts under load. Every report stays true, and every pool recovers.

use std::{
    cell::{Cell, RefCell},
    env,
};

use futures_util::future::join_all;
use tokio::{process::Command, time::sleep};
use tower_deadline::{postgres::Error, with_deadline};

use crate::{
    database::{Database, ms, wait_until},
    setup::{Interface, Route, Setup},
    transfers::{Report, SCHEMA, assert_reports_are_true, transfer},
};

struct Load {
    db: Database,
    next_id: Cell<i32>,
    commits: Cell<u32>,
    reports: RefCell<Vec<(i32, Report)>>,
}

impl Load {
    async fn run_until(&self, is_over: &Cell<bool>) {
        while !is_over.get() {
            let id = self.next_id.replace(self.next_id.get() + 1);
            let report = match with_deadline(ms(500), transfer(&self.db, id)).await {
                Ok(()) => Report::Committed,
                Err(Error::CommitUnknown(_)) => Report::Unknown,
                Err(_) => Report::RolledBack,
            };
            self.commits.set(self.commits.get() + u32::from(report == Report::Committed));
            self.reports.borrow_mut().push((id, report));
            sleep(ms(1)).await;
        }
    }
}

async fn until_each_commits_more(loads: &[Load]) {
    for load in loads {
        let enough = load.commits.get() + 50;
        wait_until("commits", async || load.commits.get() >= enough).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn exclusive_transfers_go_on_after_a_restart() {
    let mut loads = Vec::new();
    for route in [Route::Direct, Route::PgBouncer] {
        for interface in [Interface::Pool, Interface::Closures] {
            let db = Database::start_with(Setup::new(route, interface), 4, SCHEMA).await;
            loads.push(Load { db, next_id: 0.into(), commits: 0.into(), reports: vec![].into() });
        }
    }
    let is_over = Cell::new(false);
    let restart = async {
        until_each_commits_more(&loads).await;
        let command = env::var("POSTGRES_RESTART").unwrap();
        assert!(Command::new("sh").args(["-c", &command]).status().await.unwrap().success());
        until_each_commits_more(&loads).await;
        is_over.set(true);
    };
    let callers = loads.iter().flat_map(|load| (0..6).map(|_| load.run_until(&is_over)));
    tokio::join!(restart, join_all(callers));

    for load in loads {
        let tally = assert_reports_are_true(&load.db, load.reports.take()).await;
        assert!(tally.len() > 1, "the restart disturbed nothing: {tally:?}");
    }
}
