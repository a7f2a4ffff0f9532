//! Request bodies are sent again without a copy, and kept only within the limits.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future::join_all, stream};
use http::Request;
use http_body::{Body as _, Frame};
use http_body_util::{Full, StreamBody};
use serde_json::json;
use tokio::time::sleep;
use tonic::{Code, Status, body::Body};
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{Cause, retry::ServiceConfig};

use crate::support::{DOWN, OK, client, hedging, ms, request, retry_policy, retrying, status};

const KIB: usize = 1024;

/// Counts the bytes of its chunks that are still alive.
#[derive(Clone, Default)]
struct Heap(Arc<AtomicUsize>);

struct Chunk(Vec<u8>, Heap);

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.1.0.fetch_sub(self.0.len(), SeqCst);
    }
}

impl Heap {
    fn live(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// An upload of `count` chunks, each after `gap` ms. Each is one byte longer than the last.
    fn upload(&self, count: usize, size: usize, gap: u64) -> Request<Body> {
        let heap = self.clone();
        streamed(stream::iter(size..size + count).then(move |size| {
            let heap = heap.clone();
            async move {
                sleep(ms(gap)).await;
                heap.0.fetch_add(size, SeqCst);
                Ok(Bytes::from_owner(Chunk(vec![0; size], heap)))
            }
        }))
    }
}

fn streamed(chunks: impl Stream<Item = Result<Bytes, Status>> + Send + 'static) -> Request<Body> {
    request("/a.S/Upload", Body::new(StreamBody::new(chunks.map(|it| it.map(Frame::data)))))
}

fn lengths(chunks: &[(usize, usize)]) -> Vec<usize> {
    chunks.iter().map(|&(_, length)| length).collect()
}

#[tokio::test(start_paused = true)]
async fn no_attempt_copies_a_message_of_4_kib_or_more() {
    let message = Bytes::from(vec![7; 4 * KIB]);
    let (client, channel) = client(&retrying(2), &[DOWN, OK]);
    assert_eq!(
        status(&client, streamed(stream::iter([Ok(message.clone())]))).await.code(),
        Code::Ok
    );
    let sent: Vec<_> = channel.attempts().into_iter().map(|attempt| attempt.chunks).collect();
    assert_eq!(sent, [[(message.as_ptr().addr(), 4 * KIB)]; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_replays_what_was_sent_and_then_goes_on_with_the_stream() {
    // The second head comes in mid-stream, or after the end.
    for after in [5, 500] {
        let (heap, steps) = (Heap::default(), [DOWN.after(25).pushback("10"), OK.after(after)]);
        let (client, channel) = client(&retrying(2), &steps);
        assert_eq!(status(&client, heap.upload(6, 1, 10)).await.code(), Code::Ok);
        sleep(ms(100)).await;
        let [first, second] = &channel.attempts()[..] else { panic!("two attempts") };
        assert_eq!(
            (lengths(&first.chunks), first.upload.map(|it| it.is_ok())),
            (vec![1, 2], Some(false))
        );
        assert_eq!(
            (lengths(&second.chunks), second.upload),
            (vec![1, 2, 3, 4, 5, 6], Some(Ok(())))
        );
        assert_eq!(heap.live(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn each_hedge_sends_the_whole_stream_and_the_winner_finishes_it() {
    for (steps, winner) in [([OK.after(175), OK.after(900)], 0), ([OK.after(900), OK.after(75)], 1)]
    {
        let (client, channel) = client(&hedging(2), &steps);
        assert_eq!(status(&client, Heap::default().upload(5, 1, 50)).await.code(), Code::Ok);
        sleep(ms(200)).await;
        let attempts = channel.attempts();
        let (winner, loser) = (&attempts[winner], &attempts[1 - winner]);
        assert_eq!((lengths(&winner.chunks), winner.upload), (vec![1, 2, 3, 4, 5], Some(Ok(()))));
        assert_eq!(lengths(&loser.chunks), [1, 2, 3]);
        assert!(matches!(loser.upload, Some(Err(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_over_its_limit_is_sent_whole_and_once_and_keeps_nothing() {
    let (heap, config) = (Heap::default(), retrying(5).max_buffer_per_call(40 * KIB));
    let (client, channel) = client(&config, &[DOWN.after(2000), OK]);
    let peak = async {
        let mut live = Vec::new();
        for _ in 0..150 {
            sleep(ms(10)).await;
            live.push(heap.live());
        }
        live
    };
    let (status, live) = tokio::join!(status(&client, heap.upload(100, 4 * KIB, 10)), peak);
    assert!(
        (32 * KIB..=40 * KIB).contains(live.iter().max().unwrap()) && live[20] == 0,
        "{live:?}"
    );
    let [only] = &channel.attempts()[..] else { panic!("one attempt") };
    assert_eq!(
        (status.code(), only.chunks.len(), only.upload),
        (Code::Unavailable, 100, Some(Ok(())))
    );
}

#[tokio::test(start_paused = true)]
async fn an_overflow_commits_a_hedged_call_to_one_attempt_at_once() {
    let config = hedging(5).max_buffer_per_call(4 * KIB);
    let (client, channel) = client(&config, &[OK.after(1000)]);
    let at_overflow = async {
        sleep(ms(170)).await;
        channel.attempts()
    };
    let (status, early) =
        tokio::join!(status(&client, Heap::default().upload(9, KIB, 40)), at_overflow);
    assert_eq!(early.iter().filter(|it| it.cause == Some(Cause::SUPERSEDED)).count(), 1);
    let attempts = channel.attempts();
    let winner = attempts.iter().find(|attempt| attempt.cause.is_none()).unwrap();
    assert_eq!((status.code(), attempts.len(), winner.chunks.len()), (Code::Ok, 2, 9));
}

#[tokio::test(start_paused = true)]
async fn a_channel_keeps_no_more_than_its_limit_and_gets_all_of_it_back() {
    let (heap, config) = (Heap::default(), retrying(2).max_buffer_per_channel(1024 * KIB));
    let (client, channel) = client(&config, &[OK.after(100)]);
    let mut peaks = Vec::new();
    // The calls finish, or are dropped halfway.
    for patience in [1000, 60, 1000] {
        let calls = join_all((0..100).map(|_| status(&client, heap.upload(1, 100 * KIB, 1))));
        let peak = async {
            sleep(ms(50)).await;
            heap.live()
        };
        peaks.push(tokio::join!(tokio::time::timeout(ms(patience), calls), peak).1);
        sleep(ms(50)).await;
        assert_eq!(heap.live(), 0);
    }
    assert_eq!(peaks, [900 * KIB; 3]);
    assert!(channel.attempts().iter().all(|attempt| attempt.upload == Some(Ok(()))));
}

#[tokio::test(start_paused = true)]
async fn long_polls_leave_room_for_the_retries_of_other_methods() {
    // Short messages do not keep their encoder's block, and calls with no policy get only half.
    for (has_policy, size, max_live) in
        [(false, 10, 0), (true, 10, 0), (false, 16 * KIB, 8192 * KIB)]
    {
        let name = if has_policy { json!({}) } else { json!({ "service": "shop.Stock" }) };
        let config =
            json!({ "methodConfig": [{ "name": [name], "retryPolicy": retry_policy(2) }] });
        let config = ServiceConfig::from_json(&config.to_string()).unwrap();
        let steps = [vec![OK.after(60_000); 2100], vec![DOWN, OK]].concat();
        let (heap, (client, _)) = (Heap::default(), client(&config, &steps));
        let long_polls = join_all((0..2100).map(|_| status(&client, heap.upload(1, size, 0))));
        let other_call = async {
            sleep(ms(1000)).await;
            assert!(heap.live() <= max_live, "{}", heap.live());
            let message = Full::from(vec![0; 100 * KIB]);
            status(&client, request("/shop.Stock/Reserve", Body::new(message))).await.code()
        };
        assert_eq!(tokio::join!(long_polls, other_call).1, Code::Ok, "{has_policy}, {size}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_fails_or_panics_is_not_replayed_as_a_whole_one() {
    for panics in [false, true] {
        let (client, channel) = client(&retrying(5), &[DOWN.after(50), OK]);
        let broken = stream::once(async move {
            sleep(ms(10)).await;
            assert!(!panics, "in the request stream");
            Err(Status::data_loss("broken"))
        });
        assert_eq!(status(&client, streamed(broken)).await.code(), Code::Unavailable);
        let [only] = &channel.attempts()[..] else { panic!("one attempt") };
        assert_eq!(only.upload, (!panics).then_some(Err(Code::DataLoss)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_announces_its_length_and_its_end_as_it_would_unwrapped() {
    async fn announcements(mut body: Body) -> Vec<(bool, Option<u64>)> {
        let mut seen = vec![(body.is_end_stream(), body.size_hint().exact())];
        while http_body_util::BodyExt::frame(&mut body).await.is_some() {
            seen.push((body.is_end_stream(), body.size_hint().exact()));
        }
        seen
    }

    let bodies: [fn() -> Body; 3] =
        [Body::empty, || Body::new(Full::from("hello")), || streamed(stream::empty()).into_body()];
    for body in bodies {
        let inner = service_fn(async |request: Request<Body>| {
            let mut response = http::Response::new(());
            response.extensions_mut().insert(announcements(request.into_body()).await);
            Ok::<_, Status>(response)
        });
        let response = retrying(2).layer(inner).oneshot(request("/a.S/M", body())).await.unwrap();
        assert_eq!(response.extensions().get(), Some(&announcements(body()).await));
    }
}
