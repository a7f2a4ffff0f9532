//! Children share the deadline, fail together, and end before their scope does.

use std::future::pending;

use futures_util::FutureExt;
use tokio::{
    runtime::{Builder, Handle},
    task::{coop, yield_now},
    time::{Instant, sleep},
};
use tower_deadline::{
    Cancelled, Cause, Deadline, cancelled,
    scope::{self, Exit, SIBLING_FAILED},
    shield, with_deadline,
};

use crate::support::{Fault, Log, ms};

#[tokio::test(start_paused = true)]
async fn a_child_shares_the_deadline_and_gives_its_value() {
    let deadline = Deadline::after(ms(100));
    let scope = scope::run(|scope| async move {
        Ok::<_, Fault>(scope.spawn(async { Ok(Deadline::current()) }).await?)
    });
    assert_eq!(with_deadline(deadline, scope).await.unwrap(), Some(deadline));
}

#[tokio::test(start_paused = true)]
async fn the_first_failure_cancels_the_rest_and_is_the_one_returned() {
    let (log, start) = (Log::new(), Instant::now());
    let causes = log.clone();
    let scope = scope::run(|scope| async move {
        scope.spawn(async {
            sleep(ms(10)).await;
            Err::<(), _>(Fault::Own("first"))
        });
        scope.spawn(async move {
            log.push(cancelled().await.cause());
            shield(ms(100), sleep(ms(30))).await?;
            Err::<(), _>(Fault::Own("second"))
        });
        pending::<Result<(), _>>().await
    });

    assert_eq!(scope.await.unwrap_err().work, Some(Fault::Own("first")));
    assert_eq!((causes.entries(), start.elapsed()), (vec![SIBLING_FAILED], ms(40)));
}

#[tokio::test(start_paused = true)]
async fn a_child_that_was_cut_short_fails_a_scope_whose_body_succeeded() {
    for is_quiet in [false, true] {
        let scope = scope::run(move |scope| async move {
            scope.spawn(async move {
                if is_quiet {
                    _ = cancelled().await
                } else {
                    pending().await
                }
                Ok::<_, Fault>(())
            });
            Ok(())
        });
        let error = with_deadline(ms(10), scope).await.unwrap_err().work;
        assert!(matches!(error, Some(Fault::Cancelled(it)) if it.cause() == Cause::DEADLINE));
    }
}

#[tokio::test(start_paused = true)]
async fn so_does_one_whose_error_path_yields_for_long_or_forever() {
    let expired = with_deadline(ms(0), cancelled()).await;
    for (steps, expected) in [(2_000, Fault::Own("unwound")), (u64::MAX, expired.into())] {
        let scope = scope::run(move |scope| async move {
            scope.spawn(async move {
                cancelled().await;
                for _ in 0..steps {
                    coop::consume_budget().await;
                }
                Err::<(), _>(Fault::Own("unwound"))
            });
            Ok(())
        });
        assert_eq!(with_deadline(ms(10), scope).await.unwrap_err().work, Some(expected));
    }
}

#[test]
fn so_does_one_that_ends_with_its_runtime() {
    let runtime =
        || Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    for has_started in [false, true] {
        let log = Log::new();
        let exits = log.clone();
        let mut scope = Box::pin(scope::run(|scope| async move {
            scope.defer("commit or roll back", move |exit| log.after_a_wait(exit));
            scope.spawn(pending::<Result<(), Cancelled>>());
            Ok(())
        }));
        runtime().block_on(async {
            assert!((&mut scope).now_or_never().is_none());
            if has_started {
                yield_now().await;
            }
        });
        let error = runtime().block_on(scope).unwrap_err();
        assert_eq!(error.work, Some(Cancelled::new(Cause::SHUTDOWN)));
        assert_eq!(exits.entries(), [Exit::Cancelled(Cause::SHUTDOWN)]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_panic_of_a_child_goes_on_after_the_finalizers() {
    let log = Log::new();
    let order = log.clone();
    let scope = scope::run(|scope| async move {
        let _body = log.on_drop("body");
        scope.defer("clean", move |_| log.after_a_wait("finalizer"));
        scope.spawn::<_, ()>(async { panic!("child") });
        pending::<Result<(), Fault>>().await
    });
    let panic = tokio::spawn(scope).await.unwrap_err().into_panic();
    assert_eq!(panic.downcast_ref(), Some(&"child"));
    assert_eq!(order.entries(), ["body", "finalizer"]);
}

#[tokio::test(start_paused = true)]
async fn a_nested_scope_that_was_dropped_is_still_cleaned_up_first() {
    let log = Log::new();
    let (order, inner_log) = (log.clone(), log.clone());
    let inner = scope::run(|scope| async move {
        scope.defer("inner", |_| async move {
            sleep(ms(50)).await;
            inner_log.after_a_wait("inner").await
        });
        pending::<Result<(), Fault>>().await
    });
    let outer = scope::run(|scope| async move {
        scope.defer("outer", move |_| log.after_a_wait("outer"));
        Ok::<_, Fault>(tokio::time::timeout(ms(1), inner).await.is_err())
    });
    assert!(outer.await.unwrap());
    assert_eq!(order.entries(), ["inner", "outer"]);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_thousand_children_all_end_with_their_scope() {
    const CHILDREN: usize = 100_000;
    let log = Log::new();
    let ended = log.clone();
    let scope = scope::run(|scope| async move {
        for _ in 0..CHILDREN {
            let guard = log.on_drop(());
            scope.spawn(async move {
                let _guard = guard;
                pending::<Result<(), Fault>>().await
            });
        }
        Ok(())
    });
    assert!(with_deadline(ms(10), scope).await.is_err());
    assert_eq!(ended.entries().len(), CHILDREN);
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}
