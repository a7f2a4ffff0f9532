//! Records what handlers and destructors did.

use std::{
    fmt,
    future::poll_fn,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::sleep;
use tower_deadline::Cause;

/// A list of entries that any task can append to.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub fn push(&self, entry: impl ToString) {
        self.0.lock().unwrap().push(entry.to_string());
    }

    pub fn entries(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    /// Returns a guard that logs the current cause when it is dropped.
    pub fn make_drop_guard(&self) -> impl Send + use<> {
        struct DropGuard(Log);

        impl Drop for DropGuard {
            fn drop(&mut self) {
                self.0.push(format!("dropped: {}", Cause::current().map_or("none", Cause::as_str)));
            }
        }
        DropGuard(self.clone())
    }

    /// Never completes, ignores cancellation, and logs the cause when it is dropped.
    pub fn pend_forever<T>(&self) -> impl Future<Output = T> + Send + use<T> {
        let log = self.clone();
        async move {
            let _guard = log.make_drop_guard();
            std::future::pending().await
        }
    }

    /// Runs `future`, and logs `polled` at each of its polls after the first.
    pub fn record_repolls<F: Future + Send>(
        &self,
        future: F,
    ) -> impl Future<Output = F::Output> + Send + use<F> {
        let (log, mut future, mut has_started) = (self.clone(), Box::pin(future), false);
        poll_fn(move |cx| {
            if std::mem::replace(&mut has_started, true) {
                log.push("polled");
            }
            future.as_mut().poll(cx)
        })
    }

    /// Runs `future`, and logs its output in `Debug` format.
    pub fn record_output<F: Future<Output: fmt::Debug> + Send>(
        &self,
        future: F,
    ) -> impl Future<Output = ()> + Send + use<F> {
        let log = self.clone();
        async move {
            let output = future.await;
            log.push(format!("{output:?}"));
        }
    }

    /// Logs `entry` after `delay`.
    pub fn push_after(
        &self,
        delay: Duration,
        entry: &'static str,
    ) -> impl Future<Output = ()> + Send + use<> {
        let log = self.clone();
        async move {
            sleep(delay).await;
            log.push(entry);
        }
    }
}
