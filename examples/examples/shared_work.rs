//! Two callers share a cache fill. The first runs out of time, and the second still gets the value.

use std::time::Duration;

use tokio::time::sleep;
use tower_deadline::{shared::SharedWork, with_deadline};

async fn fetch_price() -> u32 {
    println!("fetching, once");
    sleep(Duration::from_millis(100)).await;
    42
}

#[tokio::main]
async fn main() {
    let fills = SharedWork::new(Duration::from_secs(5));
    let price_within =
        async |budget| match with_deadline(budget, fills.run("tea", fetch_price)).await {
            Ok(price) => println!("with {budget:?}: {price}"),
            Err(cancelled) => println!("with {budget:?}: {cancelled}"),
        };
    tokio::join!(price_within(Duration::from_millis(20)), price_within(Duration::from_secs(1)));
}
