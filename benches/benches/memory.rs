//! The bytes that a call in flight holds, and the allocations of a hop.

use std::{alloc::System, time::Duration};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tower_deadline::DeadlineLayer;
use tower_deadline_benches::{
    hop,
    rounds::runtime,
    stack::{Bodiless, Forever, Payload, Unary, Yields, incoming},
};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const CALLS: u32 = 100_000;

fn bytes_in_flight<F: Future<Output = ()> + Send + 'static>(hop: impl Fn(u32) -> F) -> f64 {
    runtime(2).block_on(async {
        let region = Region::new(ALLOCATOR);
        // Boxed, or the task's size would be rounded up to a multiple of 128 bytes.
        (0..CALLS).for_each(|turn| drop(tokio::spawn(Box::pin(hop(turn)))));
        tokio::time::sleep(Duration::from_secs(1)).await;
        let change = region.change();
        (change.bytes_allocated - change.bytes_deallocated) as f64 / f64::from(CALLS)
    })
}

fn allocations<F: Future>(hop: impl Fn(u32) -> F) -> f64 {
    runtime(2).block_on(async {
        let region = Region::new(ALLOCATOR);
        for turn in 0..CALLS {
            hop(turn).await;
        }
        region.change().allocations as f64 / f64::from(CALLS)
    })
}

fn rows<B: Payload>(work: &str) {
    macro_rules! row {
        ($name:literal, $measure:ident, $wait:expr) => {
            let bare = $measure(|turn| hop::bare(incoming::<B>(turn), $wait));
            let ours =
                $measure(|turn| hop::layered(&DeadlineLayer, incoming::<B>(turn), $wait)) - bare;
            let by_hand = $measure(|turn| hop::by_hand(incoming::<B>(turn), $wait)) - bare;
            println!("| {}, {work} | {ours:.1} | {by_hand:.1} | {:.2} |", $name, ours / by_hand);
        };
    }
    row!("bytes a call in flight", bytes_in_flight, Forever);
    row!("allocations", allocations, Yields(1));
}

fn main() {
    println!("| added to one hop | ours | by hand | ratio |\n|---|--:|--:|--:|");
    rows::<Bodiless>("no bodies");
    rows::<Unary>("tonic's bodies");
}
