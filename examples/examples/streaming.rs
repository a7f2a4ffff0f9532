//! A deadline covers a whole stream, and a stream that it cuts never looks complete.

use std::{convert::Infallible, error::Error, time::Duration};

use axum::{Router, body::Body, routing::get};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;
use tower_deadline::{Deadline, DeadlineLayer, spawn};
use tower_deadline_examples::serve;

async fn ticks() -> Body {
    let (sender, receiver) = mpsc::channel::<Result<String, Infallible>>(1);
    // Unlike `tokio::spawn`, this ties the producer to the request: it stops when the stream does.
    spawn(async move {
        for tick in 1..=5 {
            let left = Deadline::current().map(Deadline::remaining);
            let _ = sender.send(Ok(format!("tick {tick}, {left:.0?} left"))).await;
            sleep(Duration::from_millis(100)).await;
        }
    });
    Body::from_stream(ReceiverStream::new(receiver))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // The default bounds the wait for the head only. A caller's own deadline bounds the body too.
    let layer = DeadlineLayer.default_timeout(Duration::from_millis(250));
    let url = serve(Router::new().route("/", get(ticks)).layer(layer)).await?;
    let client = Client::builder(TokioExecutor::new()).build_http();

    for budget in [None, Some("250m")] {
        println!("grpc-timeout: {budget:?}");
        let request = budget
            .iter()
            .fold(http::Request::get(&url), |it, budget| it.header("grpc-timeout", *budget));
        let mut body = client.request(request.body(Body::empty())?).await?.into_body();
        while let Some(frame) = body.frame().await {
            match frame {
                Ok(frame) => println!("  {:?}", frame.into_data().unwrap_or_default()),
                Err(error) => {
                    println!("  cut: {error}");
                    break;
                }
            }
        }
    }
    Ok(())
}
