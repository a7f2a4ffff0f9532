//! One hop: take a request, make one call under its deadline, and reply.
//!
//! The peers are written as plain futures, with none of the boxing that a real layer would add.

use std::{convert::Infallible, hint::black_box, time::Duration};

use futures_util::FutureExt;
use http::{HeaderValue, Request, Response};
use timeout_context::{Timeout, TimeoutPropagation};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tower::{Layer, Service, service_fn};
use tower_deadline::{DeadlineLayer, PropagateDeadlineLayer};

use crate::stack::{GRPC_TIMEOUT, Payload, Wait, answer, drain, outgoing, reply};

/// The budget of a request that brings none.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

fn handle<B: Payload, R: http_body::Body, F: Future<Output = Option<Response<R>>>>(
    request: Request<B>,
    call: impl FnOnce(Request<B>) -> F,
) -> impl Future<Output = Result<Response<B>, Infallible>> {
    let body = black_box(request).into_body();
    async move {
        drain(body).await;
        let downstream = call(outgoing()).await.expect("the call is in time").into_body();
        drain(downstream).await;
        Ok(reply())
    }
}

/// Reads the reply of a hop that was in time.
pub fn finish<B: http_body::Body, E>(
    response: impl Future<Output = Result<Response<B>, E>>,
) -> impl Future<Output = ()> {
    response
        .then(|response| drain(black_box(response.ok().expect("the hop is in time")).into_body()))
}

/// No deadline handling.
pub fn bare<B: Payload>(request: Request<B>, wait: impl Wait) -> impl Future<Output = ()> + Send {
    finish(handle(request, move |request| ok(answer(request, wait))))
}

/// Both layers.
pub fn layered<B: Payload, W: Wait>(
    layer: &DeadlineLayer,
    request: Request<B>,
    wait: W,
) -> impl Future<Output = ()> + Send + use<B, W> {
    let handler = service_fn(move |request: Request<B>| {
        handle(request, move |request| {
            let downstream = service_fn(move |request| answer(request, wait));
            ok(PropagateDeadlineLayer.layer(downstream).call(request))
        })
    });
    finish(layer.layer(handler).call(request))
}

/// A task-local, a `CancellationToken`, and `timeout_at` on both sides.
pub fn by_hand<B: Payload>(
    request: Request<B>,
    wait: impl Wait,
) -> impl Future<Output = ()> + Send {
    tokio::task_local! {
        static CONTEXT: (Instant, CancellationToken);
    }

    let call = move |mut request: Request<B>| {
        let (deadline, token) = CONTEXT.with(Clone::clone);
        let remaining = deadline.saturating_duration_since(Instant::now());
        let stamp = HeaderValue::try_from(format!("{}m", remaining.as_millis())).expect("digits");
        request.headers_mut().insert(&GRPC_TIMEOUT, stamp);
        let sent = timeout_at(deadline, token.run_until_cancelled_owned(answer(request, wait)));
        sent.map(|result| result.ok()??.ok())
    };
    let budget = request.headers().get(&GRPC_TIMEOUT).map_or(Some(DEFAULT_TIMEOUT), parse);
    let deadline = Instant::now() + budget.expect("a valid budget");
    let token = CancellationToken::new();
    let cancel_on_drop = token.clone().drop_guard();
    let handler = CONTEXT.scope((deadline, token), timeout_at(deadline, handle(request, call)));
    finish(handler.map(move |result| {
        drop(cancel_on_drop);
        result.expect("the hop is in time")
    }))
}

fn parse(value: &HeaderValue) -> Option<Duration> {
    let (count, unit) = value.to_str().ok()?.split_at_checked(value.len().checked_sub(1)?)?;
    let count = count.parse().ok()?;
    match unit {
        "n" => Some(Duration::from_nanos(count)),
        "u" => Some(Duration::from_micros(count)),
        "m" => Some(Duration::from_millis(count)),
        "S" => Some(Duration::from_secs(count)),
        "M" => Some(Duration::from_secs(count.checked_mul(60)?)),
        "H" => Some(Duration::from_secs(count.checked_mul(3600)?)),
        _ => None,
    }
}

/// The `timeout-context` crate, with a task-local.
pub fn timeout_context<B: Payload>(
    request: Request<B>,
    wait: impl Wait,
) -> impl Future<Output = ()> + Send {
    tokio::task_local! {
        static TIMEOUT: Timeout<Instant>;
    }

    let call = move |mut request: Request<B>| {
        let timeout = TIMEOUT.get();
        request.set_timeout_ctx("grpc-timeout", timeout.get_remaining_timeout());
        timeout.run_tokio(answer(request, wait)).map(|result| result.ok()?.ok())
    };
    let timeout =
        Timeout::new_tokio(request.get_timeout_ctx("grpc-timeout").unwrap_or(DEFAULT_TIMEOUT));
    let handler = TIMEOUT.scope(timeout, timeout.run_tokio(handle(request, call)));
    finish(handler.map(|result| result.expect("the hop is in time")))
}

fn ok<T, E>(future: impl Future<Output = Result<T, E>>) -> impl Future<Output = Option<T>> {
    future.map(Result::ok)
}
