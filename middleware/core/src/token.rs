//! Turns a scope into a `CancellationToken`.
//!
//! A token cannot keep its scope alive, because nothing tells us when the last token is dropped. So
//! each scope's token is a child of its parent's token, and follows the parent once the scope is freed.

use std::{
    iter,
    sync::{Arc, Weak},
};

use tokio_util::sync::CancellationToken;

use crate::{
    timer::Registration,
    tree::{Listener, Node},
};

pub(crate) fn token_of(scope: &Arc<Node>) -> CancellationToken {
    if let Some((_, request)) = scope.find_request() {
        request.record_token();
    }
    // Another thread may have cancelled the scope, and not have reached its token yet.
    if scope.check().is_err() {
        let token = CancellationToken::new();
        token.cancel();
        return token;
    }
    let mut token = None;
    let ancestors = iter::successors(Some(scope), |node| node.cancelling_parent());
    let without_token: Vec<_> = ancestors
        .take_while(|node| {
            token = node.token();
            token.is_none()
        })
        .collect();
    for node in without_token.into_iter().rev() {
        token = Some(connect(node, token.as_ref()));
    }
    token.expect("the scope has a token now").child_token()
}

/// Gives `scope` a token of its own.
fn connect(scope: &Arc<Node>, parent: Option<&CancellationToken>) -> CancellationToken {
    let token = parent.map_or_else(CancellationToken::new, CancellationToken::child_token);
    let has_own_deadline = scope.has_own_deadline();
    let guard = CancelToken {
        token: token.clone(),
        scope: Arc::downgrade(scope),
        stays_live_when_freed: scope.is_handle(),
        _timer: has_own_deadline.then(|| Registration::for_timer(scope)).flatten(),
        _keep_alive: (has_own_deadline && scope.is_handle()).then(|| scope.clone()),
    };
    scope.set_token(token.clone());
    // A cancelled scope gives the guard back, and dropping it cancels the token.
    if scope.listen(Listener::Guard(Box::new(guard))).is_err() {
        scope.observe();
    }
    token
}

/// Dropped when its scope is cancelled or freed.
struct CancelToken {
    token: CancellationToken,
    scope: Weak<Node>,
    /// Whether the token stays live when the scope is freed without being cancelled.
    stays_live_when_freed: bool,
    _timer: Option<Registration>,
    /// The deadline of a dropped handle must still fire. When it does, it breaks this cycle.
    _keep_alive: Option<Arc<Node>>,
}

impl Drop for CancelToken {
    fn drop(&mut self) {
        if self.scope.strong_count() > 0 || !self.stays_live_when_freed {
            self.token.cancel();
        }
    }
}
