//! Which result `timeout` returns.

use std::{future::pending, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::yield_now,
    time::{Instant, advance, sleep},
};
use tower_deadline::{Cause, Deadline, Origin, timeout, until_cancelled, with_deadline};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn ready_work_wins_when_polled_late() {
    let (senders, receivers): (Vec<_>, Vec<_>) =
        (0..1000).map(|_| tokio::sync::oneshot::channel()).unzip();
    let mut waits: FuturesUnordered<_> =
        receivers.into_iter().map(|receiver| timeout(ms(100), receiver)).collect();
    assert!(tokio::time::timeout(ms(10), waits.next()).await.is_err());
    senders.into_iter().for_each(|sender| sender.send(()).unwrap());
    sleep(ms(200)).await;
    assert_eq!(waits.filter(|result| std::future::ready(result.is_ok())).count().await, 1000);
}

#[tokio::test(start_paused = true)]
async fn race_sleep() {
    for (work, is_ok, duration) in [(99, true, 99), (100, true, 100), (101, false, 100)] {
        let (result, elapsed) = measure_time(timeout(ms(100), sleep(ms(work)))).await;
        assert_eq!((result.is_ok(), elapsed), (is_ok, ms(duration)), "work of {work} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn race_channel_receive() {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        sleep(ms(150)).await;
        sender.send(7).await
    });
    assert_eq!(timeout(ms(100), receiver.recv()).await.unwrap_err().cause(), Cause::DEADLINE);
    assert_eq!(timeout(ms(100), receiver.recv()).await, Ok(Some(7)));
}

#[tokio::test]
async fn race_socket_read() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let (mut server, _) = listener.accept().await.unwrap();

    tokio::time::pause();
    assert_eq!(timeout(secs(1), client.read_u8()).await.unwrap_err().cause(), Cause::DEADLINE);
    server.write_u8(7).await.unwrap();
    client.readable().await.unwrap();
    assert_eq!(timeout(secs(1), client.read_u8()).await.unwrap().unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn nested_error_names_expired_limit() {
    let nested = |outer, inner| async move {
        let log = Log::default();
        let inner = timeout(ms(inner), log.pend_forever::<()>()).label("inner");
        (timeout(ms(outer), inner).label("outer").await, log.entries())
    };
    let (result, log) = nested(100, 50).await;
    assert_eq!(result.unwrap().unwrap_err().label(), Some("inner"));
    assert_eq!(log, ["dropped: deadline"]);
    for inner in [100, 200] {
        let (result, log) = nested(100, inner).await;
        let error = result.unwrap_err();
        assert_eq!((error.label(), error.origin()), (Some("outer"), Some(Origin::Local)));
        assert_eq!(log, ["dropped: deadline"]);
    }
}

#[tokio::test(start_paused = true)]
async fn error_path_value_is_discarded() {
    let log = Log::default();
    let result = timeout(ms(100), async {
        log.push(until_cancelled(pending::<()>()).await.unwrap_err());
        yield_now().await;
        log.push("cleaned up");
        "partial"
    });
    assert_eq!(result.await.unwrap_err().cause(), Cause::DEADLINE);
    assert_eq!(log.entries(), ["the deadline was exceeded", "cleaned up"]);
}

#[tokio::test(start_paused = true)]
async fn unaffected_late_value_is_kept() {
    assert_eq!(timeout(ms(100), advance(ms(500))).await, Ok(()));
    let swallowed = timeout(ms(100), async {
        let _ = timeout(ms(10), pending::<()>()).await;
        advance(ms(500)).await;
    });
    assert_eq!(swallowed.await, Ok(()), "the inner expiry was not this scope's");
}

#[tokio::test(start_paused = true)]
async fn past_limit_polls_work_once() {
    let past = Instant::now();
    sleep(ms(5)).await;
    for limit in [Deadline::after(Duration::ZERO), past.into()] {
        assert_eq!(timeout(limit, async { 7 }).await, Ok(7));
        assert_eq!(with_deadline(limit, async { Cause::current() }).await, Some(Cause::DEADLINE));
        let (result, elapsed) = measure_time(timeout(limit, sleep(ms(1)))).await;
        assert_eq!((result.is_err(), elapsed), (true, Duration::ZERO));
    }
}

#[tokio::test(start_paused = true)]
async fn limit_counts_from_call() {
    let early = timeout(ms(100), async { get_remaining_budget() });
    let outside = timeout(secs(9), async { get_remaining_budget() });
    sleep(ms(30)).await;
    assert_eq!(early.await, Ok(Some(ms(70))));
    assert_eq!(timeout(ms(5), outside).await, Ok(Ok(Some(ms(5)))));
}
