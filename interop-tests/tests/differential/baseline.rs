//! What the baseline has instead of the library: the same deadlines, on tokio's timers and tokens.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    task::{self, Poll, Waker, ready},
};

use futures_util::{FutureExt, stream};
use http::{HeaderMap, Response, StatusCode};
use http_body::{Body, Frame};
use http_body_util::StreamBody;
use tokio::runtime::Handle;
use tonic::Status;
use tower::{Service, ServiceExt, service_fn};

use crate::{
    context::Context,
    limits::{Limits, find_earliest},
    scenario::{Protocol, RpcId},
    service::{BoxedBody, Reply, Stack, box_service, intercept_calls},
    trace::{Event, Timeline},
    wire::read_id,
};

/// Replaces `DeadlineLayer`. It enforces the limits that `probes::record_limits` has recorded.
pub fn enforce_limits<B: BoxedBody>(context: &Arc<Context>, inner: Stack<B>) -> Stack<B> {
    let context = context.clone();
    intercept_calls(inner, move |inner, mut request| {
        let (context, id) = (context.clone(), read_id(request.headers()));
        let hop = &context.scenario.hops[id.hop];
        let (reserve, grace) = (hop.find_max_reserve(), hop.server.settings.grace);
        let is_enforced = hop.is_enforcing();
        if !is_enforced {
            request = request.map(|body| limit_request_body(&context, id, body));
        }
        let mut request_body = Weak::new();
        if grace > 0 {
            request = request.map(|body| share_body(body, &mut request_body));
        }
        let mut handler = HandOffGuard {
            context: context.clone(),
            id,
            request_body,
            reply: Some(inner.call(request)),
        };
        let mut timer = context.create_timer();
        Box::pin(poll_fn(move |cx| {
            if let Poll::Ready(result) = handler.poll_reply(cx) {
                let limit = |body| if is_enforced { limit_body(&context, id, body) } else { body };
                return Poll::Ready(result.map(|response| response.map(limit)));
            }
            // A handler that is in a shield or its grace may use the reserve.
            let response_due_at = context.read_timeline(id, |timeline| {
                let is_shielded = timeline.count_unfinished_shields() > 0;
                Some(
                    timeline.find_expiry()?
                        + if is_shielded { reserve } else { reserve.min(grace) },
                )
            });
            ready!(timer.poll_until(cx, response_due_at.filter(|_| is_enforced)));
            Poll::Ready(Ok(match context.scenario.protocol {
                Protocol::Grpc => create_timeout_status().into_http(),
                _ => Response::builder().status(StatusCode::GATEWAY_TIMEOUT).body(B::default())?,
            }))
        }))
    })
}

/// In signal mode the handler outlives its deadline, but its reads of the request fail.
fn limit_request_body<B: BoxedBody>(context: &Arc<Context>, id: RpcId, body: B) -> B {
    let (mut timer, context) = (context.create_timer(), context.clone());
    body.intercept_polls(move |body, cx| {
        match timer.poll_until(cx, context.read_timeline(id, Timeline::find_expiry)) {
            Poll::Ready(()) => Poll::Ready(Some(Err(create_timeout_status().into()))),
            Poll::Pending => body.poll_next(cx),
        }
    })
}

/// Keeps `body` in a slot that `handle` points to. Reads fail once the slot has been emptied.
fn share_body<B: BoxedBody>(body: B, handle: &mut Weak<Mutex<Option<B>>>) -> B {
    let slot = Arc::new(Mutex::new(Some(body)));
    *handle = Arc::downgrade(&slot);
    B::wrap_body(StreamBody::new(stream::poll_fn(move |cx| match &mut *slot.lock().unwrap() {
        Some(body) => body.poll_next(cx),
        None => Poll::Ready(Some(Err(create_timeout_status().into()))),
    })))
}

/// Is always ready, as `DeadlineLayer` is, and waits for `inner` in the response future.
pub fn defer_readiness<B: BoxedBody>(inner: Stack<B>) -> Stack<B> {
    box_service(service_fn(move |request| -> Reply<B> {
        let mut inner = inner.clone();
        match inner.poll_ready(&mut task::Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => inner.call(request),
            _ => Box::pin(inner.oneshot(request)),
        }
    }))
}

/// If dropped unfinished, it moves the handler to a task for the rest of its `grace`.
///
/// A handler that is in a shield at its deadline stays on that task until the shield ends.
struct HandOffGuard<B: BoxedBody> {
    context: Arc<Context>,
    id: RpcId,
    /// A cancelled call must not keep its unread body.
    request_body: Weak<Mutex<Option<B>>>,
    /// It is `None` once the handler has finished or panicked.
    reply: Option<Reply<B>>,
}

impl<B: BoxedBody> HandOffGuard<B> {
    fn poll_reply(&mut self, cx: &mut task::Context<'_>) -> Poll<<Reply<B> as Future>::Output> {
        let mut reply = self.reply.take().expect("the future is not polled after it is ready");
        let polled = reply.poll_unpin(cx);
        self.reply = polled.is_pending().then_some(reply);
        polled
    }
}

impl<B: BoxedBody> Drop for HandOffGuard<B> {
    fn drop(&mut self) {
        let (Some(mut reply), Ok(runtime)) = (self.reply.take(), Handle::try_current()) else {
            return;
        };
        let (context, id) = (self.context.clone(), self.id);
        let (grace, has_expired) =
            (context.scenario.hops[id.hop].server.settings.grace, context.has_expired(id));
        if grace == 0 && !(has_expired && context.is_in_shield(id)) {
            return;
        }
        drop(self.request_body.upgrade().and_then(|slot| slot.lock().unwrap().take()));
        let expiry = context.read_timeline(id, Timeline::find_expiry);
        let grace_end = find_earliest([expiry, Some(context.now())]).map(|time| time + grace);
        let mut timer = context.create_timer();
        runtime.spawn(poll_fn(move |cx| match reply.poll_unpin(cx) {
            Poll::Ready(_) => Poll::Ready(()),
            Poll::Pending if context.is_in_shield(id) => Poll::Pending,
            Poll::Pending => timer.poll_until(cx, grace_end),
        }));
    }
}

/// A gRPC stream ends with a status, as it does when a handler's own stream yields an error.
fn limit_body<B: BoxedBody>(context: &Context, id: RpcId, body: B) -> B {
    if Body::size_hint(&body).exact().is_some() {
        return body;
    }
    let expiry = context.read_timeline(id, Timeline::find_expiry);
    let (mut timer, protocol) = (context.create_timer(), context.scenario.protocol);
    body.intercept_polls(move |body, cx| match timer.poll_until(cx, expiry) {
        Poll::Ready(()) if protocol == Protocol::Grpc => {
            let mut trailers = HeaderMap::new();
            create_timeout_status().add_header(&mut trailers).unwrap();
            Poll::Ready(Some(Ok(Frame::trailers(trailers))))
        }
        Poll::Ready(()) => Poll::Ready(Some(Err(create_timeout_status().into()))),
        Poll::Pending => body.poll_next(cx),
    })
}

/// Replaces `PropagateDeadlineLayer` at hop 1.
///
/// A call fails at its deadline. It also fails when its request's client disconnects, which only a
/// handler in its grace or an inherited task is still there to see.
pub fn limit_outgoing_calls<B: BoxedBody>(context: &Arc<Context>, inner: Stack<B>) -> Stack<B> {
    let context = context.clone();
    intercept_calls(inner, move |inner, mut request| {
        let (context, now) = (context.clone(), context.now());
        let parent_id = read_id(request.headers()).with_hop(0);
        let scenario = &context.scenario;
        let own_timeout = scenario.calls[parent_id.index].outgoing.and_then(|plan| plan.timeout);
        let own_deadline = find_earliest([own_timeout, scenario.hops[1].client.max_timeout])
            .map(|timeout| now + timeout);
        let token = match scenario.hops[0].is_observing() {
            true => Default::default(),
            false => context.get_disconnect_token(parent_id).clone(),
        };
        let mut timer = context.create_timer();
        let read_limits = move || {
            let limits = context.read_timeline(parent_id, |timeline| {
                let (_, limits) = timeline.find_limits().unwrap_or_default();
                limits.clear_at_head(timeline.find_time(&Event::Responded))
            });
            Limits { whole_call: find_earliest([limits.whole_call, own_deadline]), ..limits }
        };
        let limits = read_limits();
        if token.is_cancelled() || limits.compute_expiry(None).is_some_and(|time| time <= now) {
            return Box::pin(async { Err(create_timeout_status().into()) });
        }
        limits.write_headers(request.headers_mut(), now);

        let mut disconnect = Box::pin(token.cancelled_owned());
        let mut is_cancelled = move |cx: &mut task::Context<'_>| {
            disconnect.poll_unpin(cx).is_ready()
                || timer.poll_until(cx, read_limits().compute_expiry(None)).is_ready()
        };
        let mut reply = inner.call(request);
        Box::pin(async move {
            let head = poll_fn(|cx| match reply.poll_unpin(cx) {
                Poll::Pending if is_cancelled(cx) => {
                    Poll::Ready(Err(create_timeout_status().into()))
                }
                polled => polled,
            });
            Ok(head.await?.map(|body| {
                body.intercept_polls(move |body, cx| match is_cancelled(cx) {
                    true => Poll::Ready(Some(Err(create_timeout_status().into()))),
                    false => body.poll_next(cx),
                })
            }))
        })
    })
}

/// Replaces the library's `spawn`: outside a shield, `work` is dropped at a disconnect or deadline.
pub async fn run_until_cancelled<T>(
    context: Arc<Context>,
    id: RpcId,
    work: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let mut disconnect = pin!(context.get_disconnect_token(id).cancelled());
    let (mut work, mut timer) = (pin!(work), context.create_timer());
    let mut is_protected = true;
    poll_fn(|cx| {
        let is_disconnected = disconnect.poll_unpin(cx).is_ready();
        if (is_protected || !is_disconnected || context.has_expired(id))
            && let Poll::Ready(result) = work.poll_unpin(cx)
        {
            return Poll::Ready(result);
        }
        is_protected = context.is_in_shield(id);
        let expiry = context.read_timeline(id, Timeline::find_expiry);
        match !is_protected && (is_disconnected || timer.poll_until(cx, expiry).is_ready()) {
            true => Poll::Ready(Err(create_timeout_status())),
            false => Poll::Pending,
        }
    })
    .await
}

fn create_timeout_status() -> Status {
    Status::deadline_exceeded("the baseline's timeout expired")
}
