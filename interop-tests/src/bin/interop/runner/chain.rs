//! One budget through four processes: Go calls Rust, which calls Python, which calls Rust.

use std::time::Duration;

use super::{
    fleet::Fleet,
    kind::Kind,
    process::Peer,
    report::{Report, print_table},
    scenario::Expect,
    trial::{check_cause, check_hop, check_timing, millis},
};
use crate::{
    Result,
    protocol::{Call, NEXT_HOPS, onward_id},
};

/// Each server works this long before it calls the next.
const WORK: Duration = Duration::from_secs(2);

pub async fn run(fleet: &Fleet, report: &mut Report) -> Result {
    let (first, _first_collector) = fleet.start_observed_server().await?;
    let (last, _last_collector) = fleet.start_observed_server().await?;
    let servers = [&first, fleet.peer(Kind::Python), &last];

    let mut rows = Vec::new();
    for (name, budget, expect) in [
        ("in time", WORK * 6, Expect::Ok),
        ("expires in the last hop", WORK * 5 / 2, Expect::Expired),
    ] {
        let mut row = vec![name.to_owned(), millis(budget).to_string()];
        let seen = follow(fleet, servers, budget, expect).await;
        row.extend(seen.iter().flatten().map(|budget_ms| format!("{budget_ms:.1}")));
        row.resize(2 + servers.len(), "?".to_owned());
        row.push(report.record(format!("chain: {name}"), seen.map(drop)).to_owned());
        rows.push(row);
    }
    let title =
        format!("A chain: the budget in ms at each hop, after {WORK:?} of work in each server");
    print_table(&title, ["scenario", "grpc-go", "layers", "grpcio", "layers", "result"], rows);
    first.stop().await?;
    last.stop().await
}

/// Returns the budget that each server saw.
async fn follow(
    fleet: &Fleet,
    servers: [&Peer; 3],
    budget: Duration,
    expect: Expect,
) -> Result<Vec<f64>> {
    let call = Call {
        budget_ms: Some(budget.as_millis() as u64),
        wait_ms: WORK.as_millis() as u64,
        ..Call::default()
    };
    let next_hops = format!("{} {}", servers[1].address()?, servers[2].address()?);
    let origin = fleet.peer(Kind::Go);
    let placed = origin.call(servers[0].address()?, call, &[(NEXT_HOPS, next_hops)]).await?;

    let answer = placed.entry.answer().await?;
    ensure!(answer.status.code() == expect.code(), "the caller got {}", answer.status);
    let succeeds = expect == Expect::Ok;

    let mut seen = Vec::new();
    let (mut id, mut caller, mut had_ms) = (placed.id, origin.kind, millis(budget));
    for server in servers {
        let entry = fleet.journal.entry(&id);
        let started = entry.started().await?;
        let seen_ms = started.budget_ms.ok_or(format!("{} saw no deadline", server.kind))?;
        let transit = started.at - placed.at - WORK * seen.len() as u32;
        check_hop(caller, had_ms, transit, seen_ms)?;
        seen.push(seen_ms);

        let ended = entry.ended().await?;
        ensure!(ended.finished == succeeds, "hop {} finished: {}", seen.len(), ended.finished);
        if !succeeds {
            check_timing("a handler's end", ended.at, placed.at + budget)?;
        }
        if server.kind == Kind::Layers {
            check_cause(&entry.span().await?, expect, transit)?;
        }
        (id, caller, had_ms) = (onward_id(&id), server.kind, seen_ms - millis(WORK));
    }
    Ok(seen)
}
