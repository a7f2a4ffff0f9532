//! Inherited work sees the scope, and otherwise runs as it would have.

use std::{
    convert::Infallible,
    future::pending,
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Poll, Waker},
    thread,
};

use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::{
    sync::oneshot,
    task::{spawn_blocking, yield_now},
    time::{Instant, sleep},
};
use tower::{ServiceExt, service_fn};
use tower_deadline::{
    CancelScope, Cause, Deadline, DeadlineLayer, Layer, PropagateDeadlineLayer, cancelled, check,
    inherit, inherit_fn, shield, spawn, timeout,
};
use tower_deadline_core::raw::{Limits, Node};

use crate::ms;

/// Makes an outgoing call, and returns the budget that it carried.
async fn stamped() -> String {
    let echo = service_fn(|request: Request<String>| async move {
        let budget = request.headers()["grpc-timeout"].to_str().unwrap();
        Ok::<_, Infallible>(Response::new(budget.to_owned()))
    });
    let response = PropagateDeadlineLayer.layer(echo).oneshot(Request::default()).await.unwrap();
    String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn it_outlives_a_request_and_keeps_its_deadline() {
    let (start, (sender, tasks)) = (Instant::now(), mpsc::channel());
    let handler = service_fn(move |_: Request<String>| {
        let task = tokio::spawn(inherit(async {
            // The end of the request reaches no task that this one spawns, before it or after it.
            assert_eq!(spawn(sleep(ms(400))).await.unwrap(), Ok(()));
            assert_eq!(spawn(sleep(ms(100))).await.unwrap(), Ok(()));
            (stamped().await, cancelled().await.cause())
        }));
        sender.send(task).unwrap();
        sleep(ms(100)).map(|()| Ok::<_, Infallible>(Response::new("done".to_owned())))
    });
    let request = Request::builder().header("grpc-timeout", "1S").body(String::new()).unwrap();
    DeadlineLayer.layer(handler).oneshot(request).await.unwrap().collect().await.unwrap();

    let seen = tasks.recv().unwrap().await.unwrap();
    assert_eq!((seen, start.elapsed()), (("500m".to_owned(), Cause::DEADLINE), ms(1000)));
}

#[tokio::test(start_paused = true)]
async fn it_hears_a_cancellation_and_is_not_dropped() {
    for is_cancelled_first in [false, true] {
        let scope = CancelScope::new();
        if is_cancelled_first {
            scope.cancel(Cause::CALLER_GONE);
        }
        let task = tokio::spawn(scope.enter(|| {
            inherit(async {
                let cause = cancelled().await.cause();
                sleep(ms(3_600_000)).await;
                cause
            })
        }));
        yield_now().await;
        scope.cancel(Cause::CALLER_GONE);
        assert_eq!(task.await.unwrap(), Cause::CALLER_GONE);
    }
}

#[tokio::test(start_paused = true)]
async fn error_in_another_task_discards_late_value() {
    let partial = timeout(ms(10), async { tokio::spawn(inherit(cancelled())).await });
    assert!(partial.grace(ms(10)).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_shield_inside_holds_up_only_a_race_that_could_drop_it() {
    let commit = || inherit(shield(ms(100), sleep(ms(50))));
    let start = Instant::now();
    assert!(timeout(ms(10), async { tokio::spawn(commit()).await }).await.is_err());
    assert_eq!(start.elapsed(), ms(10));
    assert_eq!(timeout(ms(10), async { commit().await }).await, Ok(Ok(())));
    assert_eq!(start.elapsed(), ms(60));
}

#[tokio::test(start_paused = true)]
async fn with_no_scope_a_future_sees_whatever_polls_it() {
    let deadline = || inherit(async { Deadline::current() });
    assert_eq!(deadline().await, None);
    let limit = Deadline::after(ms(10));
    assert_eq!(timeout(limit, deadline()).await, Ok(Some(limit)));
}

#[tokio::test(start_paused = true)]
async fn its_destructors_see_the_scope_which_dropping_it_does_not_cancel() {
    struct OnDrop(Option<oneshot::Sender<Option<Deadline>>>);

    impl Drop for OnDrop {
        fn drop(&mut self) {
            self.0.take().unwrap().send(Deadline::current()).unwrap();
        }
    }

    let (scope, (sender, seen)) = (CancelScope::new().child_until(ms(10)), oneshot::channel());
    let work = async {
        let _guard = OnDrop(Some(sender));
        pending::<()>().await
    };
    assert_eq!(scope.enter(|| inherit(work)).now_or_never(), None);
    assert_eq!((seen.await.unwrap(), scope.cause()), (scope.deadline(), None));
}

#[test]
fn it_needs_no_runtime() {
    let limit = Deadline::after(ms(60_000));
    let work = CancelScope::new().child_until(limit).enter(|| {
        inherit(async {
            yield_now().await;
            Deadline::current()
        })
    });
    let (mut work, mut cx) = (pin!(work), Context::from_waker(Waker::noop()));
    assert_eq!(work.as_mut().poll(&mut cx), Poll::Pending);
    assert_eq!(work.poll(&mut cx), Poll::Ready(Some(limit)));
}

#[tokio::test(start_paused = true)]
async fn it_holds_nothing_once_it_has_ended() {
    let scope = Node::new(None, Limits::default());
    let references = || (Arc::strong_count(&scope), Arc::weak_count(&scope));

    let mut finished = pin!(scope.enter(|| inherit(yield_now())));
    assert_eq!(references(), (2, 0));
    (&mut finished).await;
    assert_eq!(references(), (1, 0));

    let aborted = tokio::spawn(scope.enter(|| inherit(cancelled())));
    yield_now().await;
    aborted.abort();
    assert!(aborted.await.is_err());
    assert!(tokio::spawn(scope.enter(|| inherit(async { panic!("oops") }))).await.is_err());
    scope.enter(|| inherit_fn(|| ()))();
    drop(scope.enter(|| inherit_fn(|| ())));
    assert_eq!(references(), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_closure_sees_the_scope_on_any_thread() {
    let limit = Deadline::after(ms(3_600_000));
    let scope = CancelScope::new().child_until(limit);
    let pooled = spawn_blocking(scope.enter(|| inherit_fn(Deadline::current)));
    assert_eq!(pooled.await.unwrap(), Some(limit));

    let work = scope.enter(|| inherit_fn(check));
    scope.cancel(Cause::SHUTDOWN);
    assert_eq!(thread::spawn(work).join().unwrap().unwrap_err().cause(), Cause::SHUTDOWN);
}

#[test]
fn a_closure_with_no_scope_does_not_see_that_of_the_job_around_it() {
    let stolen = inherit_fn(Deadline::current);
    assert_eq!(CancelScope::new().child_until(ms(10)).enter(stolen), None);
}
