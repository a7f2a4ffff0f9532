//! The events on the request's span.

use std::future::pending;

use tower_deadline::{DeadlineLayer, shield, spawn, timeout};
use tracing::{Instrument, info_span};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn limits_and_calls_emit_events() {
    let spans = export_spans(async |_| {
        let call = serve_request(DeadlineLayer, make_request_with_timeout("100m"), |_| async {
            let _ = timeout(ms(30), async { drop(spawn(pending::<()>())) }).await;
            let _ = timeout(ms(30), pending::<()>()).label("db").await;
            let _ = timeout(secs(9), call_stalled_peer()).label("outlasted by the caller's").await;
            let _ = shield(secs(50), pending::<()>()).label("refund").await;
            make_ok_response()
        });
        drop(call.instrument(info_span!("request")).await);
    });
    let expected = [
        "spawn.scope_ended ",
        "deadline.expired budget_ms=30 label=db origin=local outcome=dropped overrun_ms=0",
        "deadline.propagated budget_ms=70 path=/",
        "deadline.expired budget_ms=30000 label=refund origin=local outcome=dropped overrun_ms=0",
        "shield.ceiling_reached ceiling_ms=30000 label=refund",
        "deadline.expired budget_ms=100 origin=caller outcome=late_ok overrun_ms=30000",
    ];
    assert_eq!(format_events(find_span(&spans.await, "request")), expected);
}
