//! `cancel_at_every_await` finds unsafe handlers, and passes safe ones.

use std::{
    convert::Infallible,
    future::{pending, poll_fn},
    sync::{Arc, Mutex},
    task::Poll,
    time::Duration,
};

use axum::Router;
use futures_util::FutureExt;
use tokio::{task::yield_now, time::sleep};
use tower::ServiceExt;
use tower_deadline::{
    Cause, DeadlineLayer, Layer, PropagateDeadlineLayer, check, detach, inherit, shield, spawn,
    testing::{Ending, Failure, cancel_at_every_await},
    timeout, until_cancelled,
};
use tracing::{Instrument, info_span};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Mock {
    Sleeps,
    Yields,
    WakesItself,
}

#[derive(Clone, Debug)]
struct Bank {
    mock: Mock,
    /// Whether a step takes effect before its wait, as a request does whose reply is slow.
    acts_first: bool,
    unrecorded: Arc<Mutex<i32>>,
}

impl Bank {
    async fn wait(&self) {
        let mut is_first = true;
        let wake = poll_fn(|cx| {
            cx.waker().wake_by_ref();
            if std::mem::take(&mut is_first) { Poll::Pending } else { Poll::Ready(()) }
        });
        match self.mock {
            Mock::Sleeps => sleep(SECOND).await,
            Mock::Yields => yield_now().await,
            Mock::WakesItself => wake.await,
        }
    }

    async fn add(&self, amount: i32) {
        *self.unrecorded.lock().unwrap() += if self.acts_first { amount } else { 0 };
        self.wait().await;
        *self.unrecorded.lock().unwrap() += if self.acts_first { 0 } else { amount };
    }

    async fn charge(self) {
        self.add(5).instrument(info_span!("charge")).await;
    }

    async fn record(self) {
        self.add(-5).instrument(info_span!("record")).await;
    }

    async fn pay(self) {
        self.clone().charge().await;
        self.record().await;
    }

    async fn assert_balanced(self) {
        let unrecorded = *self.unrecorded.lock().unwrap();
        assert_eq!(unrecorded, 0, "money is missing");
    }
}

fn bank(mock: Mock, acts_first: bool) -> Bank {
    Bank { mock, acts_first, unrecorded: Arc::default() }
}

/// Sweeps `handler` with each kind of mock.
fn sweeps<F: Future + Send + 'static>(
    handler: impl Fn(Bank) -> F,
) -> impl Iterator<Item = (Bank, Result<usize, Failure>)> {
    let mocks = [Mock::Sleeps, Mock::Yields, Mock::WakesItself];
    mocks.into_iter().flat_map(|mock| [(mock, false), (mock, true)]).map(move |(mock, first)| {
        let sweep = cancel_at_every_await(|| {
            let bank = bank(mock, first);
            (handler(bank.clone()), bank.assert_balanced())
        });
        (bank(mock, first), sweep.run())
    })
}

#[track_caller]
fn assert_unsafe<F: Future + Send + 'static>(handler: impl Fn(Bank) -> F) {
    for (bank, result) in sweeps(handler) {
        let failure = result.expect_err(&format!("{bank:?}"));
        assert!(failure.wait().is_some() && failure.to_string().contains("money"), "{failure}");
    }
}

#[track_caller]
fn assert_safe<F: Future + Send + 'static>(handler: impl Fn(Bank) -> F) {
    for (bank, result) in sweeps(handler) {
        assert!(result.as_ref().is_ok_and(|&waits| waits > 0), "{bank:?}: {result:?}");
    }
}

/// Calls `handler` through a stack with a layer of its own.
async fn served(handler: impl Future<Output = ()> + Send + 'static) {
    let handler = Arc::new(Mutex::new(Some(handler)));
    let route = move || handler.lock().unwrap().take().unwrap();
    let app = Router::new().fallback(route).layer(DeadlineLayer);
    app.oneshot(http::Request::new(String::new())).await.unwrap();
}

#[test]
fn a_failure_names_the_wait_its_span_and_the_cause() {
    for (bank, result) in sweeps(Bank::pay) {
        let failure = result.unwrap_err();
        let (wait, span) = if bank.acts_first { (1, "charge") } else { (2, "record") };
        assert_eq!((failure.wait(), failure.ending()), (Some(wait), Some(Ending::Expiry)));
        let start = format!("cancelled by `deadline` at wait {wait}, in the span `{span}` (");
        let (message, end) = (failure.to_string(), format!("`.replay({wait}, Ending::Expiry)`"));
        assert!(message.starts_with(&start) && message.ends_with(&end), "{message}");
    }
}

#[test]
fn a_failure_names_the_label() {
    for (_, result) in sweeps(|bank| timeout(9 * SECOND, bank.pay()).label("pay")) {
        assert!(result.unwrap_err().to_string().contains("under the label `pay`"));
    }
}

#[test]
fn each_ending_can_be_replayed_alone() {
    for ending in [Ending::Expiry, Ending::HangUp, Ending::Shutdown, Ending::Drop] {
        let mut runs = 0;
        let mut build = || {
            runs += 1;
            let bank = bank(Mock::Yields, false);
            (bank.clone().pay(), bank.assert_balanced())
        };
        assert_eq!(cancel_at_every_await(&mut build).replay(1, ending).run(), Ok(1));
        let failure = cancel_at_every_await(&mut build).replay(2, ending).run().unwrap_err();
        assert_eq!((failure.wait(), failure.ending()), (Some(2), Some(ending)));
        let unreached = cancel_at_every_await(&mut build).replay(3, ending).run().unwrap_err();
        assert!(unreached.to_string().ends_with("without reaching wait 3"));
        assert_eq!(runs, 3);
    }
}

#[test]
fn the_work_sees_each_cause_at_each_wait() {
    struct Note(Arc<Mutex<Vec<Option<Cause>>>>);

    impl Drop for Note {
        fn drop(&mut self) {
            self.0.lock().unwrap().push(Cause::current());
        }
    }

    let causes = Arc::new(Mutex::new(Vec::new()));
    let sweep = cancel_at_every_await(|| {
        let note = Note(causes.clone());
        let work = async move {
            let _note = note;
            bank(Mock::Yields, false).pay().await;
        };
        (work, async {})
    });
    assert_eq!(sweep.run(), Ok(2));
    let each = [Cause::DEADLINE, Cause::CALLER_GONE, Cause::SHUTDOWN].map(Some);
    assert_eq!(*causes.lock().unwrap(), [&[None][..], &each, &each].concat());
}

#[test]
fn the_gap_is_found_inside_other_races_and_tasks() {
    assert_unsafe(|bank| served(bank.pay()));
    assert_unsafe(|bank| async { spawn(bank.pay()).await });
    assert_unsafe(|bank| {
        timeout(9 * SECOND, async {
            if check().is_ok() {
                bank.pay().await;
            }
        })
    });
    assert_unsafe(|bank| async move {
        let steps = async move {
            bank.clone().charge().await;
            if check().is_ok() {
                bank.record().await;
            }
        };
        tokio::spawn(inherit(steps)).await
    });
}

#[test]
fn the_gap_is_found_before_a_wait_that_knows_about_deadlines() {
    assert_unsafe(|bank| async move {
        bank.clone().charge().await;
        until_cancelled(bank.record()).await
    });
    assert_unsafe(|bank| async move {
        bank.clone().charge().await;
        let ledger = tower::service_fn(move |_: http::Request<String>| {
            bank.clone().record().map(|()| Ok::<_, Infallible>(http::Response::new(String::new())))
        });
        let call = PropagateDeadlineLayer.layer(ledger).oneshot(http::Request::default());
        drop(call.boxed().await);
    });
}

#[test]
fn a_shield_around_only_the_first_step_is_not_enough() {
    assert_unsafe(|bank| async move {
        shield(9 * SECOND, bank.clone().charge()).await.unwrap();
        bank.wait().await;
        bank.record().await;
    });
}

#[test]
fn steps_that_cannot_be_parted_pass() {
    assert_safe(|bank| shield(9 * SECOND, bank.pay()));
    assert_safe(|bank| served(async { shield(9 * SECOND, bank.pay()).await.unwrap() }));
    assert_safe(|bank| timeout(9 * SECOND, bank.pay()).grace(9 * SECOND));
    assert_safe(|bank| async { tokio::spawn(bank.pay()).await });
    assert_safe(|bank| async { tokio::spawn(inherit(bank.pay())).await });
    assert_safe(|bank| async { detach(9 * SECOND, bank.pay()).await });
    assert_safe(|bank| async move {
        shield(9 * SECOND, bank.clone().charge()).await?;
        shield(9 * SECOND, bank.record()).await
    });
}

#[test]
fn an_error_path_runs_but_is_dropped_at_its_own_waits() {
    async fn pay_after_a_wait(bank: Bank, is_shielded: bool) {
        *bank.unrecorded.lock().unwrap() += 5;
        let _ = until_cancelled(bank.wait()).await;
        let record = async move {
            bank.wait().await;
            bank.record().await;
        };
        if is_shielded { shield(9 * SECOND, record).await.unwrap() } else { record.await }
    }

    assert_safe(|bank| pay_after_a_wait(bank, true));
    for (_, result) in sweeps(|bank| pay_after_a_wait(bank, false)) {
        assert_eq!(result.unwrap_err().wait(), Some(1));
    }
}

tokio::task_local!(static TENANT: u32);

/// It reads the task-local last, so only the panic shows that it was lost.
async fn pay_for_tenant(bank: Bank) {
    bank.pay().await;
    TENANT.get();
}

#[test]
fn a_task_local_that_a_shield_loses_is_found() {
    let loses = |bank| async { shield(9 * SECOND, pay_for_tenant(bank)).await.unwrap() };
    for (_, result) in sweeps(|bank| TENANT.scope(7, served(loses(bank)))) {
        let failure = result.unwrap_err();
        assert!(failure.wait() == Some(1) && failure.to_string().contains("task-local"));
    }
    let bare = || (TENANT.scope(7, loses(bank(Mock::Sleeps, false))), async {});
    let failure = cancel_at_every_await(bare).also(Ending::Drop).run().unwrap_err();
    assert_eq!(failure.ending(), Some(Ending::Drop));

    let keeps = |bank| async move {
        shield(9 * SECOND, TENANT.scope(TENANT.get(), pay_for_tenant(bank))).await.unwrap()
    };
    assert_safe(|bank| TENANT.scope(7, served(keeps(bank))));
}

#[test]
fn work_that_fails_by_itself_is_not_blamed_on_a_wait() {
    for (_, result) in sweeps(Bank::charge) {
        assert!(result.unwrap_err().to_string().starts_with("with no cancellation, panicked"));
    }
}

#[test]
fn mocks_that_are_always_ready_do_not_pass_for_a_safe_handler() {
    let failure = cancel_at_every_await(|| (async {}, async {})).run().unwrap_err();
    assert!(failure.to_string().contains("nothing was tested"), "{failure}");
}

#[test]
fn a_panic_on_a_blocking_thread_is_found() {
    let handler = || async {
        let (_is_running, ended) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(tower_deadline::inherit_fn(move || {
            ended.recv().unwrap_err();
            check().expect("unprepared");
        }));
        yield_now().await;
    };
    let failure = cancel_at_every_await(|| (handler(), async {})).run().unwrap_err();
    assert!(failure.wait() == Some(1) && failure.to_string().contains("unprepared"), "{failure}");
}

async fn spin() {
    loop {
        yield_now().await;
    }
}

#[test]
fn work_that_never_ends_is_bounded() {
    assert_eq!(cancel_at_every_await(|| (pending::<()>(), async {})).run(), Ok(1));
    let endless = || cancel_at_every_await(|| (spin(), async {}));
    assert!(endless().run().unwrap_err().to_string().contains("after 1000 waits"));
    assert_eq!(endless().max_waits(5).run(), Ok(5));
}

#[test]
fn so_is_cleanup_that_never_ends() {
    let hangs = cancel_at_every_await(|| (shield(Duration::MAX, pending::<()>()), async {}));
    assert!(hangs.run().unwrap_err().to_string().contains("1 handed-off handlers"));

    let spins = cancel_at_every_await(|| (async { drop(tokio::spawn(spin())) }, async {}));
    let failure = spins.real_time_limit(SECOND / 20).run().unwrap_err();
    assert!(failure.to_string().ends_with("after 50ms of real time"), "{failure}");
}
