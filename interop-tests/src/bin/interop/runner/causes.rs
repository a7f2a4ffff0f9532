//! Whether the server tells each client's expiries from its cancels. Both end in the same reset.

use std::{net::SocketAddr, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep_until};

use super::{
    collector::{CAUSE, Collector, Span},
    fleet::Fleet,
    kind::Kind,
    process::Peer,
    report::{Report, print_table},
};
use crate::{Result, protocol::Call};

const BUDGETS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(2)];
const EXPIRIES: u32 = 300;
const CANCELS: u32 = 100;
/// Every series is spread over this long, so that one stall of the machine meets few of its calls.
const SPREAD: Duration = Duration::from_secs(60);

pub async fn run(fleet: &Fleet, report: &mut Report) -> Result {
    let (server, collector) = fleet.start_observed_server().await?;
    let target = server.address()?;
    try_join_all(Kind::CLIENTS.map(|kind| fleet.peer(kind).warm_up(target))).await?;

    let mut all_series = Vec::new();
    let stagger = SPREAD / EXPIRIES / (Kind::CLIENTS.len() * BUDGETS.len()) as u32;
    for client in Kind::CLIENTS.map(|kind| fleet.peer(kind)) {
        for budget in BUDGETS {
            let begins = Instant::now() + stagger * all_series.len() as u32;
            all_series.push(Series { client, target, budget, begins });
        }
    }
    let outcomes = join_all(
        all_series.iter().map(|series| async { tokio::join!(series.expiries(), series.cancels()) }),
    )
    .await;

    let mut rows = Vec::new();
    let mut spans = Vec::new();
    for (series, (expiries, cancels)) in all_series.iter().zip(outcomes) {
        rows.push(series.judge(&expiries, &cancels, report));
        spans.extend(expiries.into_iter().chain(cancels).flatten().map(|observed| observed.span));
    }
    let headings = [
        "client",
        "budget",
        "expiries as `deadline`",
        "of those, inferred",
        "early cancels as `caller_gone`",
        "result",
    ];
    print_table("Causes on the exported spans", headings, rows);

    server.stop().await?;
    compare_metrics(&collector, &spans, report);
    Ok(())
}

/// One client's calls with one budget, to a handler that outlasts it.
struct Series<'a> {
    client: &'a Peer,
    target: SocketAddr,
    budget: Duration,
    begins: Instant,
}

struct Observed {
    span: Span,
    /// A cancel that the machine delayed past half of the budget proves nothing either way.
    ended_in_first_half: bool,
}

impl Series<'_> {
    async fn expiries(&self) -> Vec<Result<Observed>> {
        join_all((0..EXPIRIES).map(|index| self.observe(SPREAD * index / EXPIRIES, None))).await
    }

    /// The cancels are spaced evenly over the first half of the budget.
    async fn cancels(&self) -> Vec<Result<Observed>> {
        let cancel =
            |index| self.observe(SPREAD * index / CANCELS, Some(self.budget / 2 * index / CANCELS));
        join_all((0..CANCELS).map(cancel)).await
    }

    async fn observe(&self, offset: Duration, cancel_after: Option<Duration>) -> Result<Observed> {
        sleep_until(self.begins + offset).await;
        let call = Call {
            budget_ms: Some(self.budget.as_millis() as u64),
            wait_ms: 60_000,
            ..Call::default()
        };
        let placed = self.client.call(self.target, call, &[]).await?;
        let mut ended_in_first_half = false;
        if let Some(delay) = cancel_after
            && placed.entry.started().await.is_ok()
        {
            sleep_until(placed.at + delay).await;
            self.client.cancel(&placed).await?;
            ended_in_first_half = placed.entry.ended().await?.at <= placed.at + self.budget / 2;
        }
        Ok(Observed { span: placed.entry.span().await?, ended_in_first_half })
    }

    fn judge(
        &self,
        expiries: &[Result<Observed>],
        cancels: &[Result<Observed>],
        report: &mut Report,
    ) -> Vec<String> {
        let expiries = expiries.iter().flatten().map(|observed| &observed.span);
        let deadlines: Vec<_> =
            expiries.filter(|span| span.check(Some("deadline")).is_ok()).collect();
        let inferred = deadlines.iter().filter(|span| span.is_inferred()).count();
        let early: Vec<_> =
            cancels.iter().flatten().filter(|cancel| cancel.ended_in_first_half).collect();
        let hang_ups =
            early.iter().filter(|cancel| cancel.span.check(Some("caller_gone")).is_ok()).count();

        let (kind, budget) = (self.client.kind, self.budget);
        let result = check_counts(deadlines.len(), early.len(), hang_ups);
        vec![
            kind.to_string(),
            format!("{budget:?}"),
            format!("{} of {EXPIRIES}", deadlines.len()),
            inferred.to_string(),
            format!("{hang_ups} of {}", early.len()),
            report.record(format!("causes: {kind} at {budget:?}"), result).to_owned(),
        ]
    }
}

fn check_counts(deadlines: usize, early_cancels: usize, hang_ups: usize) -> Result {
    ensure!(
        deadlines * 100 >= EXPIRIES as usize * 99,
        "only {deadlines} of {EXPIRIES} expiries were recorded as such"
    );
    ensure!(
        early_cancels * 2 >= CANCELS as usize,
        "only {early_cancels} of {CANCELS} cancels stopped the handler early"
    );
    ensure!(
        hang_ups == early_cancels,
        "only {hang_ups} of {early_cancels} early cancels were recorded as such"
    );
    Ok(())
}

/// Each metric must count exactly the calls whose spans say the same.
fn compare_metrics(collector: &Collector, spans: &[Span], report: &mut Report) {
    let mut rows = Vec::new();
    let mut compare = |metric: &str, labels: &[(&str, &str)], attribute: &str| {
        let matching = |span: &&Span| {
            span.has(attribute) && labels.iter().all(|&(key, value)| span.text(key) == Some(value))
        };
        let (counted, spans) =
            (collector.count(metric, labels), spans.iter().filter(matching).count() as u64);
        let labels = labels.iter().map(|label| label.1).collect::<Vec<_>>().join(", ");
        let result = if counted == spans && spans > 0 {
            Ok(())
        } else {
            Err(format!("counted {counted}, against {spans} spans").into())
        };
        let verdict = report.record(format!("metrics: {metric} {labels}"), result);
        rows.push(vec![
            format!("`{metric}`"),
            labels,
            counted.to_string(),
            spans.to_string(),
            verdict.to_owned(),
        ]);
    };
    compare("deadline.budget", &[], "deadline.budget_ms");
    for cause in ["deadline", "caller_gone"] {
        compare(
            "deadline.cancellations",
            &[(CAUSE, cause), ("cancellation.phase", "handler")],
            CAUSE,
        );
    }
    compare("deadline.overrun", &[], "deadline.overrun_ms");
    print_table(
        "Exported metrics against those spans",
        ["metric", "labels", "count", "spans", "result"],
        rows,
    );
}
