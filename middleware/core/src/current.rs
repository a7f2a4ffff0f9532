//! The scope of the future that is being polled. Nothing else touches this thread-local.

use std::{
    cell::{Cell, RefCell},
    mem::{self, ManuallyDrop},
    num::NonZero,
    ptr::NonNull,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use crate::{cause::Cause, deadline::Deadline, tree::Node};

thread_local! {
    // Every scope is left before its thread ends, so the slot needs no destructor. Without one it
    // is cheaper to reach, and still there for the destructors of other thread-locals.
    static CURRENT: ManuallyDrop<Current> = const {
        ManuallyDrop::new(Current {
            scope: RefCell::new(None),
            registered_waker: Cell::new(None),
            role: Cell::new(Role::Kept),
            is_simulated: Cell::new(false),
            may_yield: Cell::new(true),
            error_count: Cell::new(0),
            park_count: Cell::new(0),
        })
    };
}

struct Current {
    scope: RefCell<Option<Arc<Node>>>,
    /// The waker that the code around this poll registers with `scope` if the poll is pending.
    /// A wait inside that has the same waker then need not register it again.
    registered_waker: Cell<Option<WakerId>>,
    role: Cell<Role>,
    is_simulated: Cell<bool>,
    /// False during polls that are made from a destructor, which cannot return to the scheduler.
    may_yield: Cell<bool>,
    /// How often a cancellation has been given as an error on this thread. It wraps.
    error_count: Cell<u32>,
    /// How often [`park`] has been called on this thread. It wraps.
    park_count: Cell<u32>,
}

/// What happens to the running work if its scope is cancelled by a client's disconnect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A race around it drops it, so its outgoing calls stay pending.
    Dropped,
    /// It keeps running, so its outgoing calls fail.
    Kept,
    /// Like `Kept`, and the scope's race is not around this work.
    Inherited,
}

/// What `Waker::will_wake` compares. It identifies a waker only for as long as that is alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WakerId {
    data: usize,
    vtable: NonZero<usize>,
}

impl WakerId {
    #[inline]
    pub(crate) fn of(waker: &Waker) -> Self {
        Self { data: waker.data().addr(), vtable: NonNull::from(waker.vtable()).addr() }
    }
}

/// Swaps a scope into the thread-local, and swaps it back when dropped, also after a panic.
///
/// Moving the `Arc` in and out is cheaper than cloning it.
struct Entered<'a> {
    scope: &'a mut Option<Arc<Node>>,
    registered_waker: Option<WakerId>,
    role: Role,
}

impl Entered<'_> {
    #[inline(always)]
    fn swap(&mut self) {
        CURRENT.with(|current| {
            mem::swap(&mut *current.scope.borrow_mut(), self.scope);
            self.registered_waker = current.registered_waker.replace(self.registered_waker);
            self.role = current.role.replace(self.role);
        });
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.swap();
    }
}

/// Calls `work` with `scope` current. The caller registers `registered_waker` if `work` is pending.
#[inline(always)]
pub(crate) fn enter<R>(
    scope: &mut Option<Arc<Node>>,
    registered_waker: Option<WakerId>,
    role: Role,
    work: impl FnOnce() -> R,
) -> R {
    let mut entered = Entered { scope, registered_waker, role };
    entered.swap();
    work()
}

/// Calls `work` in a scope that it has inherited. Inside that scope's own race nothing changes.
#[inline(always)]
pub(crate) fn enter_inherited<R>(scope: &mut Option<Arc<Node>>, work: impl FnOnce() -> R) -> R {
    let role = if scope.as_ref().is_some_and(is_current) { get_role() } else { Role::Inherited };
    enter(scope, None, role, work)
}

/// `read` must run no user code, because the thread-local is borrowed meanwhile.
#[inline(always)]
pub(crate) fn with_scope<R>(read: impl FnOnce(Option<&Arc<Node>>) -> R) -> R {
    CURRENT.with(|current| read(current.scope.borrow().as_ref()))
}

#[inline]
pub(crate) fn is_current(scope: &Arc<Node>) -> bool {
    with_scope(|current| current.is_some_and(|current| Arc::ptr_eq(current, scope)))
}

#[inline]
pub(crate) fn get_role() -> Role {
    CURRENT.with(|current| current.role.get())
}

/// Whether a client's disconnect has cancelled the running work, and a race is about to drop it.
pub(crate) fn is_being_dropped() -> bool {
    get_role() == Role::Dropped && with_scope(|scope| scope.is_some_and(|s| s.is_disconnected()))
}

/// Stays pending in place of an error that the running work has not asked for.
///
/// The race around that work sees this, and drops it.
pub(crate) fn park<T>(cx: &mut Context<'_>) -> Poll<T> {
    CURRENT.with(|current| current.park_count.set(current.park_count.get().wrapping_add(1)));
    // The race polls once more to confirm it, and a `FuturesUnordered` polls only what was woken.
    cx.waker().wake_by_ref();
    Poll::Pending
}

pub(crate) fn get_park_count() -> u32 {
    CURRENT.with(|current| current.park_count.get())
}

pub(crate) fn count_error() {
    CURRENT.with(|current| current.error_count.set(current.error_count.get().wrapping_add(1)));
}

/// Whether the code around this poll will register `waker` with `scope`.
#[inline]
pub(crate) fn will_be_registered(scope: &Arc<Node>, waker: &Waker) -> bool {
    CURRENT.with(|current| current.registered_waker.get()) == Some(WakerId::of(waker))
        && is_current(scope)
}

#[inline]
pub(crate) fn is_simulated() -> bool {
    CURRENT.with(|current| current.is_simulated.get())
}

pub(crate) fn may_yield() -> bool {
    CURRENT.with(|current| current.may_yield.get())
}

/// Calls `work`, during which [`is_simulated`] is true.
pub(crate) fn with_simulation<R>(work: impl FnOnce() -> R) -> R {
    with_flag(|current| &current.is_simulated, true, work)
}

/// Calls `work`, during which [`may_yield`] is false.
pub(crate) fn without_yielding<R>(work: impl FnOnce() -> R) -> R {
    with_flag(|current| &current.may_yield, false, work)
}

fn with_flag<R>(flag: fn(&Current) -> &Cell<bool>, value: bool, work: impl FnOnce() -> R) -> R {
    struct Restore<'a>(&'a Cell<bool>, bool);

    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }

    CURRENT.with(|current| {
        let _restore = Restore(flag(current), flag(current).replace(value));
        work()
    })
}

impl Node {
    /// Returns the scope of the future that is being polled or dropped.
    #[must_use]
    #[inline]
    pub fn current() -> Option<Arc<Self>> {
        with_scope(|scope| scope.cloned())
    }

    /// Calls `work` with this as the current scope.
    #[inline(always)]
    pub fn enter<R>(self: &Arc<Self>, work: impl FnOnce() -> R) -> R {
        enter(&mut Some(self.clone()), None, Role::Kept, work)
    }

    /// Like [`Self::enter`]. Returns whether anything in `work` was given a cancellation as an error.
    pub fn enter_and_detect_error(self: &Arc<Self>, work: impl FnOnce()) -> bool {
        let get_count = || CURRENT.with(|current| current.error_count.get());
        let count_before = get_count();
        self.enter(work);
        get_count() != count_before
    }

    /// Whether the running work is part of another task than its request's handler.
    #[must_use]
    #[inline]
    pub fn is_outside_handler(&self) -> bool {
        self.is_concurrent() || get_role() == Role::Inherited
    }
}

impl Deadline {
    /// Returns the deadline of the future being polled, which is the earliest of all that enclose it.
    ///
    /// It belongs to the future, not to the task, so `tokio::spawn` inherits none.
    /// [`spawn`](crate::spawn) does.
    #[must_use]
    #[inline]
    pub fn current() -> Option<Self> {
        with_scope(|scope| scope?.deadline())
    }
}

impl Cause {
    /// Returns why the future being polled, or dropped, was cancelled.
    ///
    /// It reads the clock, and changes no result. To stop work early, use [`check`](crate::check),
    /// so that an enclosing [`timeout`](crate::timeout) knows that the value may be partial.
    #[must_use]
    pub fn current() -> Option<Self> {
        with_scope(|scope| scope?.peek()).map(|cancelled| cancelled.cause())
    }
}
