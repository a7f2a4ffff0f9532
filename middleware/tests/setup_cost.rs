//! The cost of setting up routes. It is counted in allocated bytes, so this has a process to itself.

use std::{alloc::System, time::Duration};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn measure_allocated_bytes(route_count: usize) -> usize {
    let region = Region::new(ALLOCATOR);
    let (mut server, mut client) = (DeadlineLayer, PropagateDeadlineLayer);
    for index in 0..route_count {
        let pattern = format!("/{route_count}/{index}/{{id}}");
        server = server.route(&pattern, DeadlineLayer.trust(|_| false));
        client = client.route(&pattern, PropagateDeadlineLayer.max_timeout(Duration::from_secs(1)));
    }
    server.clone().reloadable().1.set(server).unwrap();
    client.clone().reloadable().1.set(client).unwrap();
    region.change().bytes_allocated
}

#[test]
fn setup_cost_is_linear_in_the_route_count() {
    let (small, large) = (measure_allocated_bytes(100), measure_allocated_bytes(1000));
    assert!(large < small * 15, "{small} bytes for 100 routes, and {large} for 1,000");
}
