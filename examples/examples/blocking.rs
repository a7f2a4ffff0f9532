//! A driver that hangs costs two threads, shows in the ledger, and does not hold up the exit.

use std::{thread, time::Duration};

use tower_deadline::{blocking, with_deadline};

fn read_sensor() -> f32 {
    thread::sleep(Duration::from_secs(3600));
    21.5
}

#[tokio::main]
async fn main() {
    for attempt in 1..=3 {
        let reading = blocking::run("sensor", read_sensor);
        match with_deadline(Duration::from_millis(50), reading).await {
            Ok(degrees) => println!("attempt {attempt}: {degrees} degrees"),
            Err(error) => println!("attempt {attempt}: {error}"),
        }
    }
    for work in blocking::ledger() {
        println!("`{}`, from {}, was abandoned {:.0?} ago", work.label, work.call_site, work.age);
    }
}
