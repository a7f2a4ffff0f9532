//! Jobs carry their deadlines through a queue, and the consumer skips one that waited too long.

use std::{collections::HashMap, time::Duration};

use opentelemetry::propagation::{Extractor, Injector};
use tokio::{sync::mpsc, time::sleep};
use tower_deadline::{message, with_deadline};

/// How far the consumer's clock may be ahead of the producer's.
const SKEW: Duration = Duration::from_millis(20);

/// It stands for a Kafka record, a NATS message or a row.
struct Job {
    name: &'static str,
    headers: HashMap<String, String>,
}

fn job(name: &'static str) -> Job {
    let mut headers = HashMap::new();
    if let Some(value) = message::stamp() {
        headers.set(message::HEADER, value);
    }
    Job { name, headers }
}

async fn consume(mut queue: mpsc::Receiver<Job>) {
    while let Some(Job { name, headers }) = queue.recv().await {
        let work = sleep(Duration::from_millis(200));
        match message::run(Extractor::get(&headers, message::HEADER), SKEW, work).await {
            Ok(()) => println!("{name}: done"),
            Err(error) => println!("{name}: {error}"),
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (producer, queue) = mpsc::channel(8);
    for (name, budget_ms) in [("report", 5000), ("preview", 100), ("invoice", 5000)] {
        let publish = async { producer.send(job(name)).await };
        with_deadline(Duration::from_millis(budget_ms), publish).await?;
    }
    drop(producer);
    consume(queue).await;
    Ok(())
}
