//! Runs jobs on threads that belong to no runtime, and reuses those that are idle.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::Duration,
};

use crate::lock::lock;

/// How long an idle thread waits for another job.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// A job returns what must be dropped only once its thread is available again, such as its permit.
type Job = Box<dyn FnOnce() -> Box<dyn Send> + Send>;

#[derive(Default)]
pub(super) struct Threads {
    state: Mutex<State>,
    job_added: Condvar,
}

#[derive(Default)]
struct State {
    /// Never longer than `idle`, so each job here has a thread.
    jobs: VecDeque<Job>,
    idle: usize,
}

impl Threads {
    /// Gives `job` to an idle thread, or starts a thread with this name for it.
    pub(super) fn run(self: &Arc<Self>, name: &str, job: Job) -> io::Result<()> {
        let mut state = lock(&self.state);
        if state.jobs.len() < state.idle {
            state.jobs.push_back(job);
            drop(state);
            self.job_added.notify_one();
            return Ok(());
        }
        drop(state);
        let threads = self.clone();
        thread::Builder::new()
            .name(name.replace('\0', " "))
            .spawn(move || threads.work(job))
            .map(drop)
    }

    fn work(&self, first: Job) {
        let mut next = Some(first);
        while let Some(job) = next {
            let permit = job();
            lock(&self.state).idle += 1;
            drop(permit);
            let has_no_job = |state: &mut State| state.jobs.is_empty();
            let waited =
                self.job_added.wait_timeout_while(lock(&self.state), KEEP_ALIVE, has_no_job);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            state.idle -= 1;
            next = state.jobs.pop_front();
        }
    }
}
