//! How the race join polls and drops cancelled work.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::{
        Arc,
        atomic::{
            AtomicUsize,
            Ordering::{self, SeqCst},
        },
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    task::{coop::consume_budget, yield_now},
    time::sleep,
};
use tower_deadline::{
    CancelScope, Cause, cancelled, check, timeout, until_cancelled, with_deadline,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn unordered_children_clean_up_after_yield() {
    for yields in [1, 4] {
        let log = Log::default();
        let child = || async {
            cancelled().await;
            for _ in 0..yields {
                yield_now().await;
            }
            log.push("cleaned up");
        };
        let children: FuturesUnordered<_> = (0..3).map(|_| child()).collect();
        let (result, duration) =
            measure_time(timeout(ms(100), timeout(secs(9), children.count()))).await;
        assert_eq!((result.is_err(), duration), (true, ms(100)));
        assert_eq!(log.entries(), ["cleaned up"; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn polls_after_cancellation_are_bounded() {
    let polls = AtomicUsize::new(0);
    let error_path = || async {
        cancelled().await;
        std::future::poll_fn(|_| -> Poll<()> { (polls.fetch_add(1, SeqCst), Poll::Pending).1 })
            .await;
    };
    let timeouts: FuturesUnordered<_> = (0..500).map(|_| timeout(ms(10), error_path())).collect();
    assert_eq!(timeouts.count().await, 500);
    assert!(polls.into_inner() < 500 * 150);
}

#[tokio::test(start_paused = true)]
async fn large_unordered_set_runs_error_paths() {
    let failed = AtomicUsize::new(0);
    let wait = || async {
        cancelled().await;
        failed.fetch_add(1, Ordering::Relaxed);
    };
    let waits: FuturesUnordered<_> = (0..30_000).map(|_| wait()).collect();
    assert!(timeout(ms(100), waits.count()).await.is_err());
    assert_eq!(failed.into_inner(), 30_000);
}

#[tokio::test]
async fn busy_work_is_stopped() {
    let yielding = timeout(ms(5), async {
        loop {
            consume_budget().await;
        }
    });
    assert!(yielding.await.is_err());
    let ignoring = timeout(ms(5), async {
        loop {
            let _ = timeout(secs(9), pending::<()>()).await;
            cancelled().await;
        }
    });
    assert!(ignoring.await.is_err());
    let busy = with_deadline(ms(5), async { std::iter::repeat_with(check).find_map(Result::err) });
    assert_eq!(busy.await.unwrap().cause(), Cause::DEADLINE);
}

#[tokio::test(start_paused = true)]
async fn outer_race_waits_for_grace() {
    for (work, is_ok, duration) in [(140, true, 140), (160, false, 150)] {
        let own = measure_time(timeout(ms(100), sleep(ms(work))).grace(ms(50))).await;
        assert_eq!((own.0.is_ok(), own.1), (is_ok, ms(duration)));
        let inner =
            measure_time(timeout(ms(100), timeout(secs(9), sleep(ms(work))).grace(ms(50)))).await;
        assert_eq!((inner.0.is_ok(), inner.1), (is_ok, ms(duration)));
    }
}

#[tokio::test(start_paused = true)]
async fn drop_records_requested() {
    let log = Log::default();
    assert!(poll_once(pin!(timeout(secs(1), log.pend_forever::<()>()))).is_pending());
    assert_eq!(log.entries(), ["dropped: requested"]);
}

#[tokio::test(start_paused = true)]
async fn with_deadline_never_drops_work() {
    let slow = || async {
        sleep(ms(300)).await;
        Cause::current()
    };
    assert_eq!(
        measure_time(with_deadline(ms(100), slow())).await,
        (Some(Cause::DEADLINE), ms(300))
    );
    let (result, elapsed) = measure_time(timeout(ms(200), with_deadline(ms(100), slow()))).await;
    assert_eq!((result.is_err(), elapsed), (true, ms(200)));
}

#[tokio::test(start_paused = true)]
async fn moved_wait_keeps_deadline() {
    let mut wait = pin!(cancelled());
    let start = timeout(ms(100), poll_fn(|cx| Poll::Ready(wait.as_mut().poll(cx).is_pending())));
    assert_eq!(start.await, Ok(true));
    assert_eq!(measure_time(wait).await.1, ms(100));
}

#[tokio::test(start_paused = true)]
async fn completion_leaks_nothing() {
    struct Counting(AtomicUsize);

    impl Wake for Counting {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    let (wakes, parent) = (Arc::new(Counting(0.into())), CancelScope::new());
    let mut polls = 0;
    let work = poll_fn(|_| {
        polls += 1;
        if polls == 2 { Poll::Ready(()) } else { Poll::Pending }
    });
    let mut race = pin!(parent.run(timeout(ms(100), until_cancelled(work))));
    let mut poll = || race.as_mut().poll(&mut Context::from_waker(&Waker::from(wakes.clone())));
    assert!(poll().is_pending());
    assert_eq!(poll(), Poll::Ready(Ok(Ok(Ok(())))));

    assert_eq!(Arc::strong_count(&wakes), 1, "a waker is still held");
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
    // The paused clock would jump to a timer that was left set.
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| {
        std::thread::sleep(ms(20));
        sender.send(())
    });
    assert_eq!(measure_time(receiver).await.1, Duration::ZERO);
    parent.cancel(Cause::REQUESTED);
    assert_eq!(wakes.0.load(Ordering::Relaxed), 0);
}
