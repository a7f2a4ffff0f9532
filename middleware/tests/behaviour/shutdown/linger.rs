//! The lingering close.

use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, duplex},
    time::sleep,
};
use tower_deadline::shutdown::LingeringListener;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn reads_until_client_closes_or_timeout() {
    // The client writes every 40 ms, after it has read the end of the stream.
    for (write_count, expected_writes, expected_end) in [(0, 0, 0), (5, 5, 200), (99, 12, 500)] {
        let (mut client, server) = duplex(64);
        let mut listener = LingeringListener::new(stream::iter([Ok::<_, ()>(server)]));
        let mut server = listener.next().await.unwrap().unwrap();
        let close = async move {
            server.write_all(b"reply").await.unwrap();
            server.shutdown().await.unwrap();
        };
        let keep_writing = async move {
            let mut reply = String::new();
            client.read_to_string(&mut reply).await.unwrap();
            assert_eq!(reply, "reply");
            for index in 0..write_count {
                sleep(ms(40)).await;
                if client.write_all(&[0; 1000]).await.is_err() {
                    return index;
                }
            }
            write_count
        };
        let (((), end), writes) = tokio::join!(measure_time(close), keep_writing);
        assert_eq!((writes, end), (expected_writes, ms(expected_end)));
    }
}
