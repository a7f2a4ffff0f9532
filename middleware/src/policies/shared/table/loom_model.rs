//! Every interleaving of callers who join and leave, and of jobs that end.

use std::sync::Arc;

use loom::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use super::{Listing, Table, Waiter};

/// Stands for a job, which is cancelled when the table drops it.
struct Job(Arc<AtomicBool>);

impl Drop for Job {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

struct Caller {
    waiter: Waiter<(), Job>,
    is_dropped: Arc<AtomicBool>,
    started: Option<Listing<(), Job>>,
}

fn join(table: &Arc<Table<(), Job>>) -> Caller {
    let new = || (Job(Arc::new(AtomicBool::new(false))), ());
    let (waiter, is_dropped, started) = table.join((), new, |job| job.0.clone());
    Caller { waiter, is_dropped, started: started.map(|(listing, ())| listing) }
}

fn join_on_a_thread(table: &Arc<Table<(), Job>>) -> thread::JoinHandle<Caller> {
    let table = table.clone();
    thread::spawn(move || join(&table))
}

#[test]
fn loom_callers_that_arrive_together_start_one_job() {
    loom::model(|| {
        let table = Arc::new(Table::new());
        let others = [join_on_a_thread(&table), join_on_a_thread(&table)];
        let (first, [second, third]) = (join(&table), others.map(|it| it.join().unwrap()));

        let starters = [&first, &second, &third].map(|caller| caller.started.is_some());
        assert_eq!(starters.iter().filter(|&&started| started).count(), 1);
    });
}

#[test]
fn loom_the_job_is_cancelled_by_whichever_caller_leaves_last() {
    loom::model(|| {
        let table = Arc::new(Table::new());
        let Caller { waiter, is_dropped, started: _running } = join(&table);
        let leaving = [waiter, join(&table).waiter].map(|waiter| {
            let is_dropped = is_dropped.clone();
            thread::spawn(move || {
                assert!(!is_dropped.load(SeqCst));
                drop(waiter);
            })
        });
        leaving.into_iter().for_each(|thread| thread.join().unwrap());

        assert!(is_dropped.load(SeqCst));
        assert_eq!(table.len(), 0);
    });
}

#[test]
fn loom_a_caller_that_arrives_as_the_last_leaves_gets_a_live_job() {
    loom::model(|| {
        let table = Arc::new(Table::new());
        let old = join(&table);
        let arriving = join_on_a_thread(&table);
        drop(old.waiter);
        let new = arriving.join().unwrap();

        assert!(!new.is_dropped.load(SeqCst));
        assert_eq!(new.started.is_some(), old.is_dropped.load(SeqCst));
        drop(new.waiter);
        assert!(new.is_dropped.load(SeqCst));
        assert_eq!(table.len(), 0);
    });
}

#[test]
fn loom_an_old_job_and_its_callers_never_touch_its_successor() {
    loom::model(|| {
        let table = Arc::new(Table::new());
        let Caller { waiter, started, .. } = join(&table);
        let old = [thread::spawn(move || drop(waiter)), thread::spawn(move || drop(started))];
        let new = join(&table);
        old.into_iter().for_each(|thread| thread.join().unwrap());

        // It either started the successor, or joined the old job in time for its result.
        let is_successor = new.started.is_some();
        assert_eq!(new.is_dropped.load(SeqCst), !is_successor);
        assert_eq!(table.len(), usize::from(is_successor));
    });
}
