//! Middleware that only records events. Every program has the same.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use tower::{BoxError, Service};

use crate::{
    context::{Context, ResourceGuard},
    limits::Limits,
    scenario::{LayerSettings, RpcId},
    service::{BoxedBody, Stack, intercept_calls},
    trace::{Event, Part, Resource, Timeline},
    wire::read_id,
};

type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

/// Records the request's head as the handler receives it, and what the handler returns.
pub fn record_handler<B: BoxedBody>(context: &Arc<Context>, inner: Stack<B>) -> Stack<B> {
    let context = context.clone();
    intercept_calls(inner, move |inner, request| {
        let (method, uri, headers) = (request.method(), request.uri(), request.headers());
        let (context, id) = (context.clone(), read_id(headers));
        let text = format!("{method} {uri} {:?}{}", request.version(), format_headers(headers));
        context.record_event(id, Event::Captured(Part::RequestHead, text));
        let mut reply = inner.call(request);
        Box::pin(poll_fn(move |cx| {
            context.record_poll(id);
            let (response, context) = (ready!(reply.poll_unpin(cx))?, context.clone());
            context.record_event(id, Event::Responded);
            Poll::Ready(Ok(response.map(|body| {
                inspect_frames(body, move |next, _| {
                    record_data(&context, id, next, Event::Produced)
                })
            })))
        }))
    })
}

/// Records the response's head and trailers as the caller receives them.
pub fn record_response_metadata<B: BoxedBody>(context: &Arc<Context>, inner: Stack<B>) -> Stack<B> {
    let context = context.clone();
    intercept_calls(inner, move |inner, request| {
        let (context, id) = (context.clone(), read_id(request.headers()));
        Box::pin(inner.call(request).map_ok(move |response| {
            let text = format!("{}{}", response.status(), format_headers(response.headers()));
            context.record_event(id, Event::Captured(Part::ResponseHead, text));
            response.map(|body| {
                inspect_frames(body, move |next, _| {
                    if let Some(trailers) = next.iter().flatten().find_map(Frame::trailers_ref) {
                        let text = format_headers(trailers);
                        context.record_event(id, Event::Captured(Part::Trailers, text));
                    }
                })
            })
        }))
    })
}

/// Records how long the server keeps each body, and what the transport does with the response.
pub fn record_transport<B: BoxedBody>(context: &Arc<Context>, inner: Stack<B>) -> Stack<B> {
    let context = context.clone();
    intercept_calls(inner, move |inner, request| {
        let (context, id) = (context.clone(), read_id(request.headers()));
        let request = request.map(|body| {
            let guard = context.acquire_resource(id, Resource::RequestBody);
            let mut guard = Some(guard).filter(|_| !body.is_end_stream());
            inspect_frames(body, move |_, is_last| drop(guard.take_if(|_| is_last)))
        });
        let resource = Some(context.acquire_resource(id, Resource::Response));
        // A tuple drops its first field first, so the disconnect is recorded before its effects.
        let mut state = (Some(ResponseGuard { context, id, resource }), inner.call(request));
        Box::pin(poll_fn(move |cx| {
            let (guard, reply) = &mut state;
            let response = ready!(reply.poll_unpin(cx))?;
            let mut guard = guard.take().expect("the future is not polled after it is ready");
            let is_handlers_body = response.status() == StatusCode::OK;
            guard.resource.take_if(|_| response.body().is_end_stream());
            Poll::Ready(Ok(response.map(|body| {
                inspect_frames(body, move |next, is_last| {
                    let guard = &mut guard;
                    if is_handlers_body {
                        record_data(&guard.context, id, next, Event::Forwarded);
                    }
                    guard.resource.take_if(|_| is_last);
                })
            })))
        }))
    })
}

/// Records [`Event::Disconnected`] if it is dropped while it has `resource`.
struct ResponseGuard {
    context: Arc<Context>,
    id: RpcId,
    resource: Option<ResourceGuard>,
}

impl Drop for ResponseGuard {
    fn drop(&mut self) {
        if self.resource.is_some() {
            self.context.record_event(self.id, Event::Disconnected);
            self.context.get_disconnect_token(self.id).cancel();
        }
    }
}

/// Records the lifetime of each call's future, for which a limit around it keeps a permit.
pub fn record_permit<B: BoxedBody>(
    context: &Arc<Context>,
    permit: Resource,
    inner: Stack<B>,
) -> Stack<B> {
    let context = context.clone();
    intercept_calls(inner, move |inner, request| {
        let guard = context.acquire_resource(read_id(request.headers()), permit);
        Box::pin(inner.call(request).inspect(move |_| drop(guard)))
    })
}

/// Records the limits that a server layer with `settings` gives a request that arrives here.
pub fn record_limits<B: BoxedBody>(
    context: &Arc<Context>,
    settings: LayerSettings,
    inner: Stack<B>,
) -> Stack<B> {
    let context = context.clone();
    intercept_calls(inner, move |inner, request| {
        let (id, now) = (read_id(request.headers()), context.now());
        let in_headers = Limits::read_headers(request.headers(), now);
        let outer = context.read_timeline(id, Timeline::find_limits);
        let applied_reserve =
            outer.map_or(0, |_| context.scenario.hops[id.hop].server.settings.reserve);
        let (caller_limits, inherited) = outer.unwrap_or((in_headers, in_headers));
        let limits = inherited.apply_settings(
            settings,
            applied_reserve,
            in_headers != Limits::default(),
            now,
        );
        context.record_event(id, Event::Admitted { caller_limits, limits });
        inner.call(request)
    })
}

/// Calls `inspect` with each result of `body`, and with whether it is the last.
fn inspect_frames<B: BoxedBody>(
    body: B,
    mut inspect: impl FnMut(&NextFrame, bool) + Send + Unpin + 'static,
) -> B {
    body.intercept_polls(move |body, cx| {
        let next = ready!(body.poll_next(cx));
        let is_data = matches!(&next, Some(Ok(frame)) if frame.is_data());
        inspect(&next, !is_data || body.is_end_stream());
        Poll::Ready(next)
    })
}

fn record_data(context: &Context, id: RpcId, next: &NextFrame, create_event: fn(usize) -> Event) {
    if let Some(data) = next.iter().flatten().find_map(Frame::data_ref) {
        context.record_event(id, create_event(data.len()));
    }
}

/// Formats the headers in sorted order, without the date, the timeout and the library's metadata.
fn format_headers(headers: &HeaderMap) -> String {
    let mut lines: Vec<_> = headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.to_str().unwrap()))
        .filter(|(name, _)| !matches!(*name, "date" | "grpc-timeout"))
        .filter(|(name, _)| !name.starts_with("deadline-"))
        .collect();
    lines.sort_by_key(|(name, _)| *name);
    lines.into_iter().flat_map(|(name, value)| [", ", name, ": ", value]).collect()
}
