//! What work asks of the race around it: not to be dropped yet, or to be told of a disconnect.
//!
//! Each request is placed on the scope that is current. A race whose scope has one places its own on
//! the scope around it. So they follow the nesting of futures, which decides who can drop whom, and
//! they never cross to another task. Inherited work has no race around it. Only the end of the
//! process can stop it, so its hold is on the tracker.

use std::sync::Arc;

use crate::{
    current::{self, Role},
    deadline::Deadline,
    registry::{TaskKind, TrackedTask},
    tree::Node,
};

/// Keeps the race around a shield, or around work in its grace, from dropping it.
#[derive(Debug)]
pub(crate) enum Hold {
    Race { scope: Arc<Node>, until: Deadline },
    Tracker { _task: TrackedTask },
}

impl Hold {
    /// Makes `slot` hold the current scope until `until`, or hold nothing if that is `None`.
    pub(crate) fn update(slot: &mut Option<Self>, until: Option<Deadline>) {
        let Some((scope, until)) = until.and_then(|until| Some((Node::current()?, until))) else {
            *slot = None;
            return;
        };
        match (&*slot, current::get_role() == Role::Inherited) {
            (Some(Self::Tracker { .. }), true) => {}
            (_, true) => {
                let _task = scope.settings().registry.track(TaskKind::Spawned);
                *slot = Some(Self::Tracker { _task });
            }
            (Some(Self::Race { scope: held, until: end }), false)
                if Arc::ptr_eq(held, &scope) && *end == until => {}
            (_, false) => {
                // The old hold is removed first, so that the scope forgets when it would have ended.
                *slot = None;
                scope.add_hold(until);
                *slot = Some(Self::Race { scope, until });
            }
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Self::Race { scope, .. } = self {
            scope.remove_hold();
        }
    }
}

/// Has the race around a pending wait poll it after a disconnect, so that the wait gets its error.
#[derive(Debug)]
pub(crate) struct ExplicitWait(Arc<Node>);

impl ExplicitWait {
    /// Makes `slot` count in the current scope if `is_waiting`, and in none otherwise.
    #[inline]
    pub(crate) fn update(slot: &mut Option<Self>, is_waiting: bool) {
        if !is_waiting {
            *slot = None;
        } else if slot.as_ref().is_none_or(|wait| !current::is_current(&wait.0)) {
            let scope = Node::current().filter(|_| current::get_role() != Role::Inherited);
            *slot = scope.inspect(|scope| scope.count_explicit_wait(1)).map(Self);
        }
    }
}

impl Drop for ExplicitWait {
    fn drop(&mut self) {
        self.0.count_explicit_wait(-1);
    }
}
