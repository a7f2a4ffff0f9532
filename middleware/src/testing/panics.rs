//! Notices the panics of a run, including those on tasks that nobody joins.

use std::{
    cell::RefCell,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Once, OnceLock},
};

thread_local! {
    /// Where this thread's panics go. It is `None` outside a run.
    static CURRENT: RefCell<Option<FirstPanic>> = const { RefCell::new(None) };
}

/// The message of the first panic on any thread of a run.
#[derive(Clone, Default)]
pub(super) struct FirstPanic(Arc<OnceLock<String>>);

impl FirstPanic {
    pub(super) fn watch_this_thread(&self) {
        static HOOK: Once = Once::new();
        // tokio catches a task's panic, so only a hook sees it. The earlier hook still prints it.
        HOOK.call_once(|| {
            let earlier = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                // The thread-local is gone if this thread is ending.
                if let Ok(Some(first)) = CURRENT.try_with(|current| current.borrow().clone()) {
                    first.0.get_or_init(|| panic.to_string());
                }
                earlier(panic);
            }));
        });
        CURRENT.set(Some(self.clone()));
    }

    /// Calls `run`, and returns its result unless this thread or a watched one panicked meanwhile.
    pub(super) fn catch<T>(&self, run: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
        self.watch_this_thread();
        let result = panic::catch_unwind(AssertUnwindSafe(run));
        CURRENT.set(None);
        match self.0.get() {
            Some(first) => Err(first.clone()),
            None => result.unwrap_or_else(|_| Err("the check panicked".to_owned())),
        }
    }
}
