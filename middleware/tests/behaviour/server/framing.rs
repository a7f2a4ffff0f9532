//! How an expired stream ends in each protocol.

use base64::{Engine, engine::general_purpose::STANDARD};
use futures_util::{StreamExt, stream};
use http_body::Frame;
use proptest::prelude::*;
use tower_deadline::{Cancelled, Cause, DeadlineLayer};

use crate::support::*;

const FRAMED: [&str; 4] = [
    "application/grpc",
    "application/grpc-web",
    "application/grpc-web-text",
    "application/connect+proto",
];

/// Serves `chunks`, then stalls past the deadline.
async fn stall_after(content_type: &'static str, chunks: Vec<Vec<u8>>) -> Received {
    let frames =
        stream::iter(chunks).map(|chunk| Frame::data(chunk.into())).chain(stream::pending());
    let handler = move |_| async move { make_response(content_type, make_stream_body(frames)) };
    Received::collect(
        serve_request(DeadlineLayer, make_request_with_timeout("100m"), handler).await.into_body(),
    )
    .await
}

/// Whether what follows the first `sent` bytes is the protocol's own "deadline exceeded".
fn ends_in_band(content_type: &str, received: &Received, sent: usize) -> bool {
    let ending = match &received.data[sent..] {
        text if content_type.ends_with("text") => STANDARD.decode(text).unwrap(),
        binary => binary.to_vec(),
    };
    let is_frame = |flag, payload: &str| {
        ending.split_first_chunk().is_some_and(|(&[found, a, b, c, d], rest)| {
            (found, u32::from_be_bytes([a, b, c, d]) as usize) == (flag, rest.len())
                && String::from_utf8_lossy(rest).contains(payload)
        })
    };
    match content_type {
        "application/grpc" => ending.is_empty() && received.grpc_status() == Some("4"),
        "application/connect+proto" => is_frame(0x02, r#""code":"deadline_exceeded""#),
        _ => is_frame(0x80, "grpc-status:4\r\n"),
    }
}

fn encode_for_protocol(content_type: &str, payload: &[u8]) -> Vec<u8> {
    match content_type.ends_with("text") {
        true => STANDARD.encode(encode_message(payload)).into(),
        false => encode_message(payload).into(),
    }
}

#[tokio::test(start_paused = true)]
async fn ends_in_band_only_between_messages() {
    for content_type in FRAMED {
        let messages = [&b"first"[..], b"", b"\x80\x02\x00"]
            .map(|payload| encode_for_protocol(content_type, payload));
        let (wire, first) = (messages.concat(), messages[0].len());
        let boundaries = [0, first, first + messages[1].len(), wire.len()];
        for sent in 0..=wire.len() {
            for split in 0..=sent {
                let chunks = vec![wire[..split].into(), wire[split..sent].into()];
                let received = stall_after(content_type, chunks).await;
                let is_between = boundaries.contains(&sent);
                let case = format!("{content_type}: {sent} bytes, split at {split}");
                assert_eq!(received.data[..sent], wire[..sent], "{case}");
                assert_eq!(ends_in_band(content_type, &received, sent), is_between, "{case}");
                assert_eq!(received.error.is_some(), !is_between, "{case}");
            }
        }
    }
}

proptest! {
    #![proptest_config(make_seeded_config(300))]

    #[test]
    fn any_chunking_ends_in_band(
        content_type in prop::sample::select(&FRAMED[..]),
        payloads in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..300), 0..8),
        chunk in 1..400_usize,
    ) {
        let wire: Vec<u8> = payloads.iter().flat_map(|payload| encode_for_protocol(content_type, payload)).collect();
        let received = block_on_paused(stall_after(content_type, wire.chunks(chunk).map(Vec::from).collect()));
        prop_assert!(ends_in_band(content_type, &received, wire.len()));
    }
}

#[tokio::test(start_paused = true)]
async fn unframed_stream_fails() {
    let plain = stall_after("text/event-stream", vec![b"data: 1\n\n".into()]).await;
    assert_eq!(Cancelled::find(plain.error.unwrap().as_ref()).unwrap().cause(), Cause::DEADLINE);

    let response = serve_request(DeadlineLayer, make_request_with_timeout("100m"), |_| async {
        let mut response =
            make_response("application/grpc-web", make_stream_body(stream::pending()));
        response.headers_mut().insert("content-encoding", "gzip".parse().unwrap());
        response
    });
    let compressed = Received::collect(response.await.into_body()).await;
    assert!(compressed.data.is_empty() && compressed.error.is_some());
}

#[tokio::test(start_paused = true)]
async fn body_ends_after_own_status() {
    let status = [0x80, 0, 0, 0, 0].to_vec();
    let receiving = stall_after("application/grpc-web", vec![status.clone()]);
    let received =
        tokio::time::timeout(secs(1), receiving).await.expect("the body did not end within 1 s");
    assert!(received.data == status && received.error.is_none());
}
