//! `CancelScope`, the explicit handle to a scope.

use tokio::time::{advance, sleep};
use tower_deadline::{CancelScope, Cause, check, shield, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn first_cause_propagates_to_children() {
    let parent = CancelScope::new();
    let (child, sibling) = (parent.child(), parent.child());
    let grandchild = child.child();
    child.cancel(Cause::SUPERSEDED);
    assert_eq!((parent.cause(), sibling.cause()), (None, None));
    parent.cancel(Cause::SHUTDOWN);
    assert_eq!(grandchild.cause(), Some(Cause::SUPERSEDED));
    assert_eq!(sibling.cause(), Some(Cause::SHUTDOWN));
    assert_eq!(parent.child().cause(), Some(Cause::SHUTDOWN));
}

#[tokio::test(start_paused = true)]
async fn unobserved_expiry_precedes_cancel() {
    let parent = CancelScope::new();
    let (early, late) = (parent.child_until(ms(10)), parent.child_until(ms(90)));
    advance(ms(50)).await;
    parent.cancel(Cause::REQUESTED);
    advance(ms(50)).await;
    assert_eq!((early.cause(), late.cause()), (Some(Cause::DEADLINE), Some(Cause::REQUESTED)));
}

#[tokio::test(start_paused = true)]
async fn handle_cannot_cancel_parent() {
    let result = timeout(secs(1), async {
        CancelScope::new().cancel(Cause::REQUESTED);
        check()
    });
    assert_eq!(result.await, Ok(Ok(())));
}

#[tokio::test(start_paused = true)]
async fn handle_outlives_scope_on_thread() {
    let outer = CancelScope::new();
    let handle = outer.run(timeout(secs(9), async { CancelScope::new() })).await.unwrap().unwrap();
    assert_eq!(handle.enter(get_remaining_budget), Some(secs(9)));
    outer.cancel(Cause::SHUTDOWN);
    let seen = std::thread::spawn(move || handle.enter(Cause::current)).join().unwrap();
    assert_eq!(seen, Some(Cause::SHUTDOWN));
}

#[tokio::test(start_paused = true)]
async fn root_has_no_deadline() {
    let lazily_built = timeout(ms(10), CancelScope::root().run(async { CancelScope::new() }));
    let client = lazily_built.await.unwrap().unwrap();
    sleep(secs(3600)).await;
    assert_eq!((client.deadline(), client.cause()), (None, None));
}

#[tokio::test(start_paused = true)]
async fn contains_descendants() {
    let (scope, other) = (CancelScope::new(), CancelScope::new());
    let inner = scope.run(shield(secs(1), async { CancelScope::new() })).await.unwrap().unwrap();
    assert!(scope.contains(&inner) && !other.contains(&inner) && !inner.contains(&scope));
}

#[tokio::test(start_paused = true)]
async fn deep_chain_does_not_recurse() {
    for is_expiry in [false, true] {
        let root = CancelScope::new().child_until(secs(1));
        let leaf = (0..100_000).fold(root.clone(), |scope, _| scope.child());
        if !is_expiry {
            root.cancel(Cause::REQUESTED);
        }
        drop(root);
        assert_eq!(leaf.cancelled().await.cause() == Cause::DEADLINE, is_expiry);
    }
}
