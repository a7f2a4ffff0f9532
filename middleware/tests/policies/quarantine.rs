//! A resource that abandoned work may still be using is leaked rather than released.

use tower_deadline::{
    blocking,
    scope::{self, Finalizer, Scope},
    timeout,
};

use crate::support::{Events, Fault, Log, hang, ledger, ms, until};

/// What befalls a quarantined resource, and a plain finalizer, after `work`.
async fn fate<F: Future<Output = ()> + Send>(
    label: &'static str,
    work: impl FnOnce(Scope<Fault>) -> F + Send + 'static,
) -> Vec<&'static str> {
    let log = Log::new();
    let (fate, plain, resource) = (log.clone(), log.clone(), log.on_drop("dropped"));
    let scope = scope::run(move |scope| async move {
        scope.defer("plain", move |_| plain.after_a_wait("plain"));
        scope.defer(Finalizer::new(label).quarantine(), move |_| async move {
            let _resource = resource;
            log.after_a_wait("released").await
        });
        work(scope).await;
        Ok(())
    });
    scope.await.unwrap();
    fate.entries()
}

#[tokio::test(start_paused = true)]
async fn work_abandoned_in_a_nested_scope_quarantines_the_release() {
    let (events, (_release, work)) = (Events::record(), hang());
    let fate = fate("nested", |outer| async move {
        let inner = scope::run(|inner| async move {
            inner.spawn(async { Ok::<_, Fault>(blocking::run("nested", work).await) });
            Ok(())
        });
        assert!(timeout(ms(10), inner).await.is_err());
        assert_eq!(outer.abandoned(), 1);
    });
    assert_eq!(fate.await, ["plain"]);
    assert_eq!(events.named("scope.release_quarantined", "nested")[0]["abandoned"], "1");
    assert!(events.named("scope.cleanup_failed", "nested").is_empty());
}

#[tokio::test(start_paused = true)]
async fn so_does_work_abandoned_by_an_earlier_finalizer() {
    let (_release, work) = hang();
    let fate = fate("flush", |scope| async move {
        scope.defer("flush", |_| async {
            assert!(timeout(ms(10), blocking::run("flush", work)).await.is_err());
            Ok(())
        });
    });
    assert_eq!(fate.await, ["plain"]);
}

#[tokio::test(start_paused = true)]
async fn work_that_has_since_ended_or_belongs_elsewhere_does_not() {
    let ((_release, elsewhere), (release, work)) = (hang(), hang());
    assert!(timeout(ms(10), blocking::run("elsewhere", elsewhere)).await.is_err());
    let fate = fate("ended", |_| async move {
        assert!(timeout(ms(10), blocking::run("ended", work)).await.is_err());
        drop(release);
        until(|| ledger("ended").is_empty()).await;
    });
    assert_eq!(fate.await, ["released", "dropped", "plain"]);
}
