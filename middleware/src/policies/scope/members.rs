//! Counts what is still running in a scope, in constant space.

use std::{
    convert::Infallible,
    sync::{Arc, Weak},
};

use tokio::sync::oneshot;

tokio::task_local! {
    /// The scope whose body or child is being polled.
    static ENCLOSING: WeakMembership;
}

/// Waits until every member has ended.
pub(super) struct Members {
    all_left: oneshot::Receiver<Infallible>,
    members: WeakMembership,
}

/// Held by the body, and by each child, acquisition and nested scope, for as long as it runs.
pub(super) struct Membership(Arc<oneshot::Sender<Infallible>>);

/// Lets new work become a member, unless the last member has already ended.
#[derive(Clone)]
pub(super) struct WeakMembership(Weak<oneshot::Sender<Infallible>>);

impl Members {
    /// Also returns the first membership.
    pub(super) fn new() -> (Self, Membership) {
        let (sender, all_left) = oneshot::channel();
        let membership = Membership(Arc::new(sender));
        (Self { all_left, members: membership.downgrade() }, membership)
    }

    pub(super) fn downgrade(&self) -> WeakMembership {
        self.members.clone()
    }

    pub(super) async fn all_ended(self) {
        let Err(_) = self.all_left.await;
    }
}

impl Membership {
    fn downgrade(&self) -> WeakMembership {
        WeakMembership(Arc::downgrade(&self.0))
    }

    /// Runs `work` so that a scope started inside it becomes a member too.
    pub(super) fn enclose<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        ENCLOSING.scope(self.downgrade(), work)
    }
}

impl WeakMembership {
    pub(super) fn join(&self) -> Option<Membership> {
        self.0.upgrade().map(Membership)
    }
}

/// Joins the scope around this one, which then waits for this one's cleanup even if this one is dropped.
pub(super) fn join_enclosing() -> Option<Membership> {
    ENCLOSING.try_with(WeakMembership::join).ok().flatten()
}
