//! Every interleaving of what travels down the tree with scopes and waiters that come and go.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Wake, Waker},
    time::Duration,
};

use loom::thread;

use crate::{
    Cause, Deadline,
    raw::{self, Limit, Limits, Node},
    tree::{Link, ScopeOptions},
};

fn root() -> Arc<Node> {
    ScopeOptions::default().start(None)
}

fn with_default(limit: Limit) -> Arc<Node> {
    ScopeOptions { limits: Limits::new(None, Some(limit)), ..ScopeOptions::default() }.start(None)
}

fn child(parent: &Arc<Node>) -> Arc<Node> {
    ScopeOptions::default().start(Some(parent.clone()))
}

fn cause(node: &Node) -> Option<Cause> {
    node.cancellation().map(|cancellation| cancellation.error.cause())
}

/// Far enough ahead that only `check_deadline_at` can reach it.
fn distant_limit() -> Limit {
    Limit::local(Deadline::after(Duration::from_secs(3600)))
}

fn on_a_thread<T: 'static>(
    node: &Arc<Node>,
    work: impl FnOnce(&Arc<Node>) -> T + 'static,
) -> thread::JoinHandle<T> {
    let node = node.clone();
    thread::spawn(move || work(&node))
}

/// Counts its wake-ups, and checks that `cancelled_first` has its cause by then.
struct CountWakes {
    wakes: AtomicUsize,
    cancelled_first: Arc<Node>,
}

impl CountWakes {
    fn new(cancelled_first: &Arc<Node>) -> Arc<Self> {
        Arc::new(Self { wakes: 0.into(), cancelled_first: cancelled_first.clone() })
    }
}

impl Wake for CountWakes {
    fn wake(self: Arc<Self>) {
        assert!(cause(&self.cancelled_first).is_some());
        self.wakes.fetch_add(1, SeqCst);
    }
}

#[test]
fn loom_a_child_that_starts_during_a_cancellation_gets_it() {
    loom::model(|| {
        let parent = root();
        let starting = on_a_thread(&parent, |parent| child(&child(parent)));
        parent.cancel(Cause::SUPERSEDED);

        assert_eq!(cause(&starting.join().unwrap()), Some(Cause::SUPERSEDED));
    });
}

#[test]
fn loom_the_first_cause_is_final_and_is_the_whole_subtrees() {
    loom::model(|| {
        let limit = distant_limit();
        let parent = ScopeOptions::limited(limit).start(None);
        let leaf = child(&parent);
        let expiring = on_a_thread(&leaf, move |leaf| {
            assert!(leaf.check_deadline_at(limit.deadline.instant()));
            cause(leaf)
        });
        parent.cancel(Cause::SHUTDOWN);
        let seen = cause(&parent);

        assert_eq!([expiring.join().unwrap(), cause(&parent), cause(&leaf)], [seen; 3]);
    });
}

#[test]
fn loom_a_cause_never_flows_up_or_sideways() {
    loom::model(|| {
        let parent = root();
        let [first, second] = [child(&parent), child(&parent)];
        let cancelling = on_a_thread(&first, |first| first.cancel(Cause::REQUESTED));
        parent.cancel(Cause::SHUTDOWN);
        cancelling.join().unwrap();

        assert!(first.has_notified_all());
        assert_eq!([cause(&parent), cause(&second)], [Some(Cause::SHUTDOWN); 2]);
    });
}

#[test]
fn loom_a_waiter_sees_the_cancellation_or_is_woken_once_after_it() {
    loom::model(|| {
        let parent = root();
        let leaf = child(&parent);
        let cancelling = on_a_thread(&parent, |parent| parent.cancel(Cause::SUPERSEDED));
        let (mut watch, [old, new]) =
            (raw::Waiter::new(leaf.clone()), [&leaf; 2].map(CountWakes::new));
        // It moves to another task between two polls.
        watch.register(&Waker::from(old.clone()));
        watch.register(&Waker::from(new.clone()));
        let has_seen_it = leaf.is_cancelled();
        cancelling.join().unwrap();

        assert!(has_seen_it || new.wakes.load(SeqCst) == 1);
        assert!(old.wakes.load(SeqCst) + new.wakes.load(SeqCst) <= 1);
        assert_eq!([old, new].map(|waiter| Arc::strong_count(&waiter)), [1, 1]);
    });
}

#[test]
fn loom_a_scope_that_has_notified_all_has_woken_everyone_below() {
    loom::model(|| {
        let parent = root();
        let (mut watch, waiter) = (raw::Waiter::new(child(&parent)), CountWakes::new(&parent));
        watch.register(&Waker::from(waiter.clone()));
        let cancelling = on_a_thread(&parent, |parent| parent.cancel(Cause::SUPERSEDED));
        parent.cancel(Cause::SHUTDOWN);

        assert!(!parent.has_notified_all() || waiter.wakes.load(SeqCst) == 1);
        cancelling.join().unwrap();
    });
}

#[test]
fn loom_a_child_that_leaves_takes_only_its_own_entry_with_it() {
    loom::model(|| {
        let parent = root();
        let old = child(&parent);
        let leaving = thread::spawn(move || drop(old));
        let new = child(&parent);
        leaving.join().unwrap();

        assert_eq!(Arc::weak_count(&new), 1);
        parent.cancel(Cause::SUPERSEDED);
        assert_eq!(cause(&new), Some(Cause::SUPERSEDED));
    });
}

#[test]
fn loom_a_cancellation_passes_through_a_scope_that_is_being_dropped() {
    loom::model(|| {
        let parent = root();
        let middle = child(&parent);
        let (stays, leaves) = (child(&middle), child(&middle));
        let leaving = thread::spawn(move || drop((middle, leaves)));
        parent.cancel(Cause::SUPERSEDED);
        leaving.join().unwrap();

        assert_eq!(cause(&stays), Some(Cause::SUPERSEDED));
        drop(stays);
        assert_eq!(Arc::strong_count(&parent), 1);
    });
}

#[test]
fn loom_a_task_spawned_as_its_scope_ends_is_cancelled() {
    loom::model(|| {
        let parent = root();
        let spawning = on_a_thread(&parent, |parent| {
            ScopeOptions { link: Link::Spawned, ..ScopeOptions::default() }
                .start(Some(parent.clone()))
        });
        parent.end();

        assert_eq!(cause(&spawning.join().unwrap()), Some(Cause::SCOPE_ENDED));
        assert_eq!(cause(&parent), None);
    });
}

#[test]
fn loom_a_child_that_starts_as_a_head_limit_is_cleared_has_none() {
    loom::model(|| {
        let request = with_default(distant_limit());
        let starting = on_a_thread(&request, |request| child(&child(request)));
        request.limits().clear_head();

        assert_eq!(starting.join().unwrap().deadline(), None);
    });
}

/// Otherwise a stream's producer would stop while its request goes on to report success.
#[test]
fn loom_a_head_limit_that_passes_as_it_is_cleared_never_cancels_a_child_alone() {
    loom::model(|| {
        let limit = distant_limit();
        let request = with_default(limit);
        let producer = child(&child(&request));
        let expiring =
            on_a_thread(&producer, move |scope| scope.check_deadline_at(limit.deadline.instant()));
        request.limits().clear_head();
        expiring.join().unwrap();

        assert_eq!(cause(&producer), cause(&request));
    });
}

#[test]
fn loom_a_hold_is_seen_while_another_comes_and_goes() {
    loom::model(|| {
        let (scope, until) = (root(), distant_limit().deadline);
        let other = on_a_thread(&scope, move |scope| {
            scope.add_hold(until - Duration::from_secs(1));
            scope.remove_hold();
        });
        scope.add_hold(until);
        assert_eq!(scope.held_until(), Some(until));
        scope.remove_hold();
        other.join().unwrap();

        assert_eq!(scope.held_until(), None);
    });
}
