//! One run of the work, on a runtime of its own.

use std::{convert::Infallible, pin::pin, sync::mpsc, thread, time::Duration};

use futures_util::future::{Either, select};
use tokio::{runtime::Builder, sync::oneshot};
use tower_deadline_core::raw::simulate;

use super::{
    Ending, Failure,
    panics::FirstPanic,
    request::Request,
    waits::{Wait, Waits},
};

pub(super) struct Trial<'a> {
    pub(super) waits: &'a Waits,
    pub(super) real_time_limit: Duration,
}

impl Trial<'_> {
    /// Runs the work to its end and checks it. Returns `None` after `max` waits.
    pub(super) fn count_waits<W: Future + Send + 'static, C: Future<Output = ()>>(
        &self,
        build: impl FnOnce() -> (W, C),
        max: usize,
    ) -> Result<Option<usize>, Failure> {
        let counted = self.block_on(async {
            let (work, check) = build();
            let mut request = Request::start(work);
            if self.reach(&mut request, max.saturating_add(1)).await.is_some() {
                return Ok(None);
            }
            let count = self.waits.count();
            request.cleaned_up().await?;
            check.await;
            Ok(Some(count))
        });
        counted.map_err(|problem| Failure { stopped: None, problem })
    }

    /// Stops the work at a wait and checks it. Returns false if the work ended before that wait.
    pub(super) fn stop_at<W: Future + Send + 'static, C: Future<Output = ()>>(
        &self,
        build: impl FnOnce() -> (W, C),
        number: usize,
        ending: Ending,
    ) -> Result<bool, Failure> {
        let mut stopped = None;
        let checked = self.block_on(async {
            let (work, check) = build();
            let mut request = Request::start(work);
            if let Some(wait) = self.reach(&mut request, number).await {
                stopped = Some((wait, ending));
                request.stop(ending);
            }
            request.cleaned_up().await?;
            check.await;
            Ok(())
        });
        match checked {
            Ok(()) => Ok(stopped.is_some()),
            Err(problem) => Err(Failure { stopped, problem }),
        }
    }

    /// Lets the request run until the wait with this number. Returns `None` if it ends first.
    async fn reach(&self, request: &mut Request, number: usize) -> Option<Wait> {
        match select(self.waits.watch_for(number), &mut request.connection).await {
            Either::Left((wait, _)) => wait.ok(),
            Either::Right(_) => None,
        }
    }

    fn block_on<T>(&self, run: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        let first_panic = FirstPanic::default();
        let for_blocking_threads = first_panic.clone();
        // With an interval of 1, `run` is polled between any two polls of tasks. So nothing else
        // happens between a wait and its ending, except that tokio wakes the task that yielded.
        let runtime = Builder::new_current_thread()
            .enable_all()
            .start_paused(true)
            .event_interval(1)
            .on_thread_start(move || for_blocking_threads.watch_this_thread())
            .build();
        let runtime = runtime.map_err(|error| format!("no runtime could be made: {error}"))?;

        let limit = self.real_time_limit;
        let (_is_running, ended) = mpsc::channel::<Infallible>();
        let (in_time, overdue) = oneshot::channel::<Infallible>();
        thread::spawn(move || drop((ended.recv_timeout(limit), in_time)));
        let bounded = async {
            match select(pin!(run), overdue).await {
                Either::Left((result, _)) => result,
                Either::Right(_) => {
                    Err(format!("the run had not ended after {limit:?} of real time"))
                }
            }
        };

        let waits = self.waits.clone();
        let result = first_panic
            .catch(|| simulate(move |scope| waits.note(scope), || runtime.block_on(bounded)));
        // Dropping it would wait for blocking work that hangs.
        runtime.shutdown_background();
        result
    }
}
