//! What a cancellation test needs from the races: to hear of each wait, and to treat it as slow.
//!
//! A race polls cancelled work again, which gets the work past a mock that only yields. The real
//! wait would have stayed pending, and the work would have been dropped there. So in a simulation
//! a race skips that poll unless the cancellation woke the work, and makes no polls for yields.
//! A wait that knows about deadlines, such as an outgoing call, skips it in the same way.
//!
//! This is a run-time switch, so that tests run the same build of the race as production does.

use std::{
    cell::RefCell,
    mem,
    rc::Rc,
    sync::{Arc, Mutex, Weak},
    task::{Wake, Waker},
};

use crate::{current, sync::lock_std as lock, tree::Node};

type OnWait = Rc<dyn Fn(&Node)>;

thread_local! {
    static ON_WAIT: RefCell<Option<OnWait>> = const { RefCell::new(None) };
}

/// Calls `work`, during which the races on this thread treat a yield as a slow wait.
///
/// `on_wait` is called with the scope of each race or inherited future that returns `Pending`,
/// innermost first.
pub fn simulate<R>(on_wait: impl Fn(&Node) + 'static, work: impl FnOnce() -> R) -> R {
    struct Restore(Option<OnWait>);

    impl Drop for Restore {
        fn drop(&mut self) {
            ON_WAIT.set(self.0.take());
        }
    }

    let _restore = Restore(ON_WAIT.replace(Some(Rc::new(on_wait))));
    current::with_simulation(work)
}

#[inline]
pub(crate) fn note_wait(scope: &Node) {
    if current::is_simulated() {
        call_on_wait(scope);
    }
}

#[cold]
fn call_on_wait(scope: &Node) {
    if let Some(on_wait) = ON_WAIT.with_borrow(Clone::clone) {
        on_wait(scope);
    }
}

/// The waker of a race's or a waiter's work.
///
/// It notes whether the work is woken once its scope is cancelled.
#[derive(Debug)]
pub(crate) struct WorkWaker {
    scope: Weak<Node>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    race: Waker,
    /// Whether the work was last polled before the cancellation, and has not been woken after it.
    is_unaware: bool,
}

impl WorkWaker {
    pub(crate) fn new(scope: &Arc<Node>) -> Arc<Self> {
        let state = Mutex::new(State { race: Waker::noop().clone(), is_unaware: false });
        Arc::new(Self { scope: Arc::downgrade(scope), state })
    }

    /// Returns the waker to poll the work with, or `None` to skip the first poll after a cancellation
    /// that did not wake the work.
    #[cold]
    pub(crate) fn wrap(self: &Arc<Self>, waker: &Waker) -> Option<Waker> {
        let is_cancelled = self.is_cancelled();
        let next = State { race: waker.clone(), is_unaware: !is_cancelled };
        let last = mem::replace(&mut *lock(&self.state), next);
        if is_cancelled && last.is_unaware {
            // Work that the race keeps, such as a shield, goes on at the next turn.
            waker.wake_by_ref();
            return None;
        }
        Some(self.clone().into())
    }

    fn is_cancelled(&self) -> bool {
        self.scope.upgrade().is_some_and(|scope| scope.is_cancelled())
    }
}

impl Wake for WorkWaker {
    fn wake(self: Arc<Self>) {
        let is_cancelled = self.is_cancelled();
        let mut state = lock(&self.state);
        state.is_unaware &= !is_cancelled;
        let race = state.race.clone();
        drop(state);
        race.wake();
    }
}
