//! Conversions between a scope and a `CancellationToken`.

use std::future::pending;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tower_deadline::{CancelScope, Cause, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn token_follows_scope() {
    let scope = CancelScope::new().child_until(ms(100));
    assert_eq!(measure_time(scope.token().cancelled()).await.1, ms(100));
    assert!(scope.token().is_cancelled());

    let abandoned = CancelScope::new();
    let token = abandoned.token();
    assert!(!token.is_cancelled());
    drop(abandoned);
    assert!(!token.is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn scope_follows_token() {
    let token = CancellationToken::new();
    let long_lived = CancelScope::new();
    drop(long_lived.enter(|| CancelScope::from_token(token.clone(), Cause::SHUTDOWN)));
    let work = CancelScope::from_token(token.clone(), Cause::SHUTDOWN).run(pending::<()>());
    run_ready_tasks().await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 1);
    token.cancel();
    assert_eq!(work.await.unwrap_err().cause(), Cause::SHUTDOWN);
    assert_eq!(CancelScope::from_token(token, Cause::REQUESTED).cause(), Some(Cause::REQUESTED));
}

#[tokio::test(start_paused = true)]
async fn token_outlives_handle() {
    let outer = CancelScope::new().child_until(ms(100));
    let inherited = outer.enter(|| CancelScope::new().token());
    let narrowed = outer.enter(|| CancelScope::new().child_until(ms(40)).child().token());
    let (inherited, narrowed) =
        tokio::join!(measure_time(inherited.cancelled()), measure_time(narrowed.cancelled()));
    assert_eq!((inherited.1, narrowed.1), (ms(100), ms(40)));

    let outer = CancelScope::new();
    let token = outer.child().token();
    assert!(!token.is_cancelled());
    outer.cancel(Cause::REQUESTED);
    assert!(token.is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn token_without_parent_is_live() {
    let tokens = [
        CancelScope::new().token(),
        CancelScope::root().token(),
        CancelScope::root().child().token(),
        timeout(ms(10), async { CancelScope::root().token() }).await.unwrap(),
    ];
    sleep(secs(1)).await;
    assert_eq!(tokens.map(|token| token.is_cancelled()), [false; 4]);
}
