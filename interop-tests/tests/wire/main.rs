//! The layers on real sockets, beside stock tonic, axum, hyper and reqwest.

mod composition;
mod grpc_streams;
mod grpc_unary;
mod grpc_web;
mod http;
mod promptness;
mod reqwest;
mod resets;
mod uploads;

use tonic::Request;
use tower_deadline_interop::ms;
use tower_deadline_proto::probe::Task;

/// Longer than any test runs.
const FOREVER_MS: u64 = 600_000;

fn waiting(wait_ms: u64) -> Task {
    Task { wait_ms, ..Task::default() }
}

/// A request with a `grpc-timeout`, as a stock client sends it.
fn within<T>(budget_ms: u64, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(ms(budget_ms));
    request
}
