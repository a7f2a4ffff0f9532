//! Plays one scenario between one client and one server, and judges it.

use std::{iter, net::SocketAddr, time::Duration};

use tokio::time::{Instant, timeout};

use super::{
    collector::Span,
    journal::Answer,
    kind::Kind,
    process::{Peer, Placed},
    scenario::{Allowance, Expect, Scenario},
};
use crate::{Result, protocol::SERVER_LIMIT};

/// How late a status or a handler's end may be, on a machine that is busy with other things.
const LATENESS: Duration = Duration::from_secs(3);
/// Peers keep time coarsely, and each on a clock of its own.
const EARLINESS: Duration = Duration::from_millis(50);
/// The longest journey after which the server layer can still tell a client's timer from a cancel.
const TRANSIT: Duration = Duration::from_millis(40);
/// How long to listen for a handler that should not start.
const SILENCE: Duration = Duration::from_secs(1);

pub struct Trial<'a> {
    pub scenario: &'a Scenario,
    pub client: &'a Peer,
    pub server: Kind,
    pub target: SocketAddr,
    pub allowances: Vec<Allowance>,
}

impl Trial<'_> {
    pub async fn run(&self) -> Result {
        let Scenario { ref call, expect, replies, .. } = *self.scenario;
        let placed = self.client.call(self.target, call.clone(), &self.scenario.metadata()).await?;

        let due = match expect {
            Expect::Ok | Expect::Failed | Expect::Unimplemented => None,
            Expect::Cancelled => {
                placed.entry.started().await?;
                placed.entry.replies(replies).await?;
                let now = Instant::now();
                self.client.cancel(&placed).await?;
                Some(now)
            }
            _ => Some(placed.at + self.budget().ok_or("an expiry needs a budget")?),
        };
        self.check_answer(placed.entry.answer().await?, due)?;
        if let Some(messages) = call.gzip {
            placed.entry.compressed(messages).await?;
        }
        match expect {
            Expect::Unimplemented => Ok(()),
            _ => self.check_handler(&placed, due).await,
        }
    }

    fn budget(&self) -> Option<Duration> {
        let limit = self.scenario.capped.then_some(SERVER_LIMIT);
        limit.or(self.scenario.call.budget_ms.map(Duration::from_millis))
    }

    fn check_answer(&self, answer: Answer, due: Option<Instant>) -> Result {
        let Answer { at, status, reply_sizes, echoes } = answer;
        let expected = self.scenario.expect.code();
        ensure!(
            status.code() == expected || self.allows(Allowance::Code(status.code().into())),
            "expected {expected:?}, got {:?}: {}",
            status.code(),
            status.message()
        );
        if let Some(message) = &self.scenario.message {
            ensure!(status.message() == message, "the message became {:?}", status.message());
        }
        ensure!(echoes == self.scenario.echoes, "the metadata came back as {echoes:?}");
        let asked = self.scenario.reply_sizes.iter().chain(iter::repeat(&0));
        ensure!(
            asked.take(reply_sizes.len()).eq(&reply_sizes),
            "got replies of {reply_sizes:?} bytes"
        );
        let (replies, wanted) = (reply_sizes.len(), self.scenario.replies);
        ensure!(
            replies == wanted || due.is_some() && replies > wanted,
            "got {replies} replies, not {wanted}"
        );
        due.map_or(Ok(()), |due| check_timing("the status", at, due))
    }

    async fn check_handler(&self, placed: &Placed, due: Option<Instant>) -> Result {
        let expect = self.scenario.expect;
        if matches!(expect, Expect::Refused | Expect::RefusedOrExpired)
            && timeout(SILENCE, placed.entry.started()).await.is_err()
        {
            return Ok(());
        }
        ensure!(
            expect != Expect::Refused || self.allows(Allowance::HandlerStarts),
            "the handler ran on a spent budget"
        );
        let started = placed.entry.started().await?;
        let transit = started.at - placed.at;
        self.check_budget(transit, started.budget_ms)?;

        let ended = placed.entry.ended().await?;
        due.map_or(Ok(()), |due| check_timing("the handler's end", ended.at, due))?;
        if ended.finished && self.allows(Allowance::CleanEnd) {
            return Ok(());
        }
        if expect == Expect::Ok {
            ensure!(ended.finished, "the handler was stopped");
            let sizes = ended.task_sizes;
            ensure!(sizes == self.scenario.call.sizes, "the handler got tasks of {sizes:?} bytes");
        } else {
            ensure!(!ended.finished, "the handler ran to its end");
        }
        if self.server == Kind::Layers {
            check_cause(&placed.entry.span().await?, expect, transit)?;
        }
        Ok(())
    }

    fn check_budget(&self, transit: Duration, seen_ms: Option<f64>) -> Result {
        // Stock tonic does not tell a handler its deadline.
        let sent = self.budget().filter(|_| self.server != Kind::Tonic);
        match (sent, seen_ms) {
            (None, None) => Ok(()),
            (Some(sent), Some(seen)) => check_hop(self.client.kind, millis(sent), transit, seen),
            (sent, seen) => {
                Err(format!("the budget was {sent:?}, and the handler saw {seen:?}").into())
            }
        }
    }

    fn allows(&self, allowance: Allowance) -> bool {
        self.allowances.contains(&allowance)
    }
}

/// Checks that a handler saw no more than its caller had, and lost no more than the time in between.
pub fn check_hop(caller: Kind, had_ms: f64, in_between: Duration, seen_ms: f64) -> Result {
    let (least, most) = caller.stamp_range_ms(had_ms);
    let coarsest_unit_ms = if had_ms >= 1e8 { 1e3 } else { 0.0 };
    let least = least - millis(in_between + EARLINESS) - coarsest_unit_ms;
    ensure!(
        (least..=most).contains(&seen_ms),
        "the handler saw {seen_ms:.1} ms, outside {least:.1} to {most:.1}"
    );
    Ok(())
}

/// One call that the machine held up may count as a hang-up. The causes suite bounds how many do.
pub fn check_cause(span: &Span, expect: Expect, transit: Duration) -> Result {
    let was_held_up = expect == Expect::Expired && transit > TRANSIT;
    if was_held_up && span.check(Expect::Cancelled.cause()).is_ok() {
        return Ok(());
    }
    span.check(expect.cause())
}

pub fn check_timing(what: &str, at: Instant, due: Instant) -> Result {
    ensure!(at + EARLINESS >= due, "{what} came {:?} early", due - at);
    ensure!(at <= due + LATENESS, "{what} came {:?} late", at - due);
    Ok(())
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
