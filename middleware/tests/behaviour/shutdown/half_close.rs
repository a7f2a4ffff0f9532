//! Connections of a `LingeringListener` that read after their write side is shut down, as tunnels do.

use std::{io, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional, duplex, split},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tower_deadline::shutdown::{LingeringListener, LingeringStream};

use crate::support::*;

async fn accept_lingering<T>(connection: T) -> LingeringStream<T> {
    let mut listener = LingeringListener::new(stream::iter([Ok::<_, ()>(connection)]));
    listener.next().await.unwrap().unwrap()
}

#[tokio::test(start_paused = true)]
async fn tunnel_forwards_upload_after_upstream_half_closes() {
    for byte_count in [10, 1_000_000] {
        let ((mut client, server), (mut proxy, mut upstream)) = (duplex(1024), duplex(1024));
        let mut server = accept_lingering(server).await;
        let expected: Vec<u8> = (0..=250).cycle().take(byte_count).collect();
        tokio::spawn(async move { copy_bidirectional(&mut server, &mut proxy).await.unwrap() });
        let upload = async {
            client.read_to_end(&mut Vec::new()).await.unwrap();
            client.write_all(&expected).await.unwrap();
            client.shutdown().await.unwrap();
        };
        let mut received = Vec::new();
        upstream.shutdown().await.unwrap();
        let (result, ()) = tokio::join!(upstream.read_to_end(&mut received), upload);
        assert_eq!(result.unwrap(), byte_count);
        assert!(received == expected);
    }
}

#[tokio::test(start_paused = true)]
async fn read_after_shutdown_returns_every_byte() {
    // The larger upload exceeds the linger buffer, so `shutdown` waits for its timeout.
    for (byte_count, expected_duration) in [(10, Duration::ZERO), (1_000_000, ms(500))] {
        let (mut client, server) = duplex(1024);
        let mut server = accept_lingering(server).await;
        let expected: Vec<u8> = (0..=250).cycle().take(byte_count).collect();
        let upload = expected.clone();
        tokio::spawn(async move { client.write_all(&upload).await.unwrap() });
        let (result, duration) = measure_time(server.shutdown()).await;
        result.unwrap();
        let mut received = Vec::new();
        assert_eq!(server.read_to_end(&mut received).await.unwrap(), byte_count);
        assert!(received == expected);
        assert_eq!(duration, expected_duration);
    }
}

#[tokio::test(start_paused = true)]
async fn reader_on_another_task_is_woken() {
    // The byte arrives during the linger, after it, and after `shutdown` was dropped.
    for (shutdown_timeout, write_delay) in [(900, 100), (900, 700), (50, 100)] {
        let (mut client, server) = duplex(64);
        let (mut reader, mut writer) = split(accept_lingering(server).await);
        let read = tokio::spawn(async move { reader.read_u8().await.unwrap() });
        sleep(ms(1)).await;
        tokio::spawn(async move { timeout(ms(shutdown_timeout), writer.shutdown()).await });
        sleep(ms(write_delay)).await;
        client.write_u8(7).await.unwrap();
        assert_eq!(timeout(ms(1), read).await.unwrap().unwrap(), 7);
    }
}

#[tokio::test]
async fn reset_during_linger_is_a_read_error() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let mut server = accept_lingering(listener.accept().await.unwrap().0).await;
    let reset = async move {
        client.read_to_end(&mut Vec::new()).await.unwrap();
        client.set_zero_linger().unwrap();
    };
    let (result, ()) = tokio::join!(server.shutdown(), reset);
    result.unwrap();
    let result = server.read_to_end(&mut Vec::new()).await;
    assert_eq!(result.map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
}
