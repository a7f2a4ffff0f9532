//! The rows that have a peer doing the same job, or a part of it.

use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, StatusCode};
use tokio::task::yield_now;
use tokio_util::sync::CancellationToken;
use tower::{Layer, Service, layer::util::Identity, service_fn};
use tower_deadline::{CancelScope, Cause, DeadlineLayer, timeout};
use tower_deadline_benches::{
    hop,
    rounds::Contender,
    stack::{Bodiless, Payload, ThroughChannel, Unary, Wait, Yields, answer, incoming, outgoing},
};

use crate::Table;

pub fn budget(turn: u32) -> Duration {
    Duration::from_secs([30, 45, 12, 99, 20, 601, 15][turn as usize % 7])
}

pub fn run(table: &Table) {
    for workers in [2, 1] {
        hop::<Unary>(table, "one hop", workers, Yields(1));
        hop::<Unary>(
            table,
            "one hop through a `Channel`",
            workers,
            ThroughChannel(Box::leak(Box::default())),
        );
        let layer = DeadlineLayer.default_timeout(hop::DEFAULT_TIMEOUT);
        let row = ("one hop under `default_timeout`", workers);
        hop_with(table, row, layer, make_request_without_deadline, Yields(1));
        hop::<Bodiless>(table, "one hop with no bodies", workers, Yields(1));
        hop::<Unary>(table, "one hop that waits 16 times", workers, Yields(16));
        server_alone(table, workers);
        let ours = Contender::new("ours", |turn| timeout(budget(turn), yield_now()));
        let tokio = Contender::new("tokio", |turn| tokio::time::timeout(budget(turn), yield_now()));
        table.row("`timeout`", workers, &Contender::new("bare", |_| yield_now()), &[ours, tokio]);
    }
    scopes(table);
}

fn hop<B: Payload>(table: &Table, work: &str, workers: usize, wait: impl Wait) {
    hop_with(table, (work, workers), DeadlineLayer, incoming::<B>, wait);
}

fn hop_with<B: Payload>(
    table: &Table,
    (work, workers): (&str, usize),
    layer: DeadlineLayer,
    make_request: fn(u32) -> Request<B>,
    wait: impl Wait,
) {
    let contenders = [
        Contender::new("ours", move |turn| hop::layered(&layer, make_request(turn), wait)),
        Contender::new("by hand", move |turn| hop::by_hand(make_request(turn), wait)),
        Contender::new("timeout-context", move |turn| {
            hop::timeout_context(make_request(turn), wait)
        }),
    ];
    let bare = Contender::new("bare", move |turn| hop::bare(make_request(turn), wait));
    table.row(work, workers, &bare, &contenders);
}

fn make_request_without_deadline(turn: u32) -> Request<Unary> {
    let mut request = outgoing();
    request.extensions_mut().insert(turn);
    request
}

fn server_alone(table: &Table, workers: usize) {
    macro_rules! behind {
        ($name:literal, $layer:expr) => {
            Contender::new($name, |turn| {
                let handler = service_fn(|request| answer(request, Yields(1)));
                hop::finish($layer(budget(turn)).layer(handler).call(incoming::<Bodiless>(turn)))
            })
        };
    }
    const STATUS: StatusCode = StatusCode::GATEWAY_TIMEOUT;
    let contenders = [
        behind!("ours", |_| DeadlineLayer),
        behind!("tower", tower::timeout::TimeoutLayer::new),
        behind!("tower-http", |limit| tower_http::timeout::TimeoutLayer::with_status_code(
            STATUS, limit
        )),
    ];
    table.row("`DeadlineLayer` alone", workers, &behind!("bare", |_| Identity::new()), &contenders);
}

fn scopes(table: &Table) {
    for (work, children) in
        [("a scope made, awaited and cancelled", 0), ("a scope with 10,000 children", 10_000)]
    {
        let ours = Contender::new("ours", move |_| async move {
            let scope = CancelScope::new();
            let children: Vec<_> = (0..children).map(|_| scope.child()).collect();
            let waits = join_all(children.iter().map(CancelScope::cancelled));
            tokio::join!(scope.cancelled(), waits, async { scope.cancel(Cause::REQUESTED) });
        });
        let token = Contender::new("`CancellationToken`", move |_| async move {
            let token = CancellationToken::new();
            let children: Vec<_> = (0..children).map(|_| token.child_token()).collect();
            let waits = join_all(children.iter().map(CancellationToken::cancelled));
            tokio::join!(token.cancelled(), waits, async { token.cancel() });
        });
        table.row(work, 2, &Contender::new("bare", |_| async {}), &[ours, token]);
    }
}
