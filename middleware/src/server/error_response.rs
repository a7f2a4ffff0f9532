//! The response that is sent in place of a handler's, and the metadata that describes an expiry.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use tower_deadline_core::{
    Blame, Cancelled, Cause, Origin, Outcome, Phase,
    raw::{Cancellation, Node},
};

use super::{body::ResponseBody, call::Call, caller::Caller, policy::Policy};
use crate::{
    body::ReadAhead,
    wire::{self, Code, Expiry, Protocol, Refusal, TIMED_OUT_BY_ENVOY},
};

/// What is kept of a request, to answer it after it has gone to its handler.
pub(super) struct ReplyFormat {
    content_type: Option<Box<HeaderValue>>,
    is_head_request: bool,
    is_connect_request: bool,
}

impl ReplyFormat {
    #[inline]
    pub(super) fn new<B>(request: &Request<B>, protocol: Protocol, names_codec: bool) -> Self {
        let echoed = names_codec.then(|| protocol.content_type_to_echo(request.headers()));
        Self {
            content_type: echoed.flatten().map(Box::new),
            is_head_request: request.method() == Method::HEAD,
            is_connect_request: request.method() == Method::CONNECT,
        }
    }

    /// Whether the body of a response with `status` goes on the wire.
    #[inline]
    pub(super) fn sends_body(&self, status: StatusCode) -> bool {
        !self.is_head_request && !matches!(status.as_u16(), 204 | 304)
    }

    /// Whether a response with `status` hands the connection over to the handler.
    #[inline]
    pub(super) fn is_upgrade(&self, status: StatusCode) -> bool {
        status == StatusCode::SWITCHING_PROTOCOLS
            || (self.is_connect_request && status.is_success())
    }
}

/// Returns the status for a cancelled call.
pub(super) fn get_refusal(call: &Call) -> Refusal {
    let cancellation = call.enforced_scope().cancellation().or(call.scope().cancellation());
    cancellation.expect("the scope is cancelled").error.into()
}

/// Answers a call whose handler has not succeeded, so that its caller may retry.
pub(super) fn build_failure(call: &Call, mut refusal: Refusal) -> Response<ResponseBody> {
    let is_callers_limit =
        |cancellation: &Cancellation| cancellation.error.origin() == Some(Origin::Caller);
    // Envoy retries UNAVAILABLE and not DEADLINE_EXCEEDED, and its caller may have time left.
    if call.caller().is_envoys_budget
        && call.caller().protocol.is_grpc()
        && refusal.code == Code::Expired
        && call.scope().cancellation().is_some_and(is_callers_limit)
    {
        refusal = Refusal { code: Code::Unavailable, message: TIMED_OUT_BY_ENVOY.into() };
        return encode(call, &refusal, true);
    }
    encode(call, &refusal, refusal.code == Code::Expired)
}

/// Answers and ends a cancelled call whose handler has been dropped.
pub(super) fn answer_dropped(mut call: Call) -> Response<ResponseBody> {
    let response = build_failure(&call, get_refusal(&call));
    call.finish(Phase::Handler, Outcome::Dropped, None);
    response
}

/// Encodes `refusal` in the caller's protocol.
pub(super) fn encode(call: &Call, refusal: &Refusal, is_expiry: bool) -> Response<ResponseBody> {
    let (format, policy) = (call.format(), call.policy());
    let content_type = format.content_type.as_deref().cloned();
    let mut response = call.caller().protocol.refuse(refusal, content_type, policy.http_status);
    if let Some(expiry) = call.scope().cancellation().filter(|_| is_expiry) {
        let source = ExpirySource { scope: call.scope(), caller: call.caller(), policy };
        source.write_metadata(response.headers_mut(), expiry.error, Phase::Handler);
    }
    if format.is_head_request {
        response.body_mut().clear();
    }
    response.map(|bytes| ResponseBody::new(ReadAhead::from_bytes(bytes)))
}

/// Describes an expiry that the handler has returned before its own deadline.
///
/// That happens when an outgoing call or the next hop keeps a reserve, or that hop refuses the call.
/// Unless the limit was a local one, the request has run out of time, and is reported as expired.
#[inline]
pub(super) fn describe_returned_expiry(call: &Call, response: &mut Response<ResponseBody>) {
    let error = response.extensions().get::<Cancelled>().copied();
    #[cfg(feature = "tonic")]
    let error = error.or_else(|| Cancelled::find(response.extensions().get::<tonic::Status>()?));
    let Some(error) = error else { return };
    let scope = call.scope();
    let is_requests_limit = error.origin().is_some_and(|origin| origin != Origin::Local);
    if is_requests_limit && scope.limits().initial().is_some() && !scope.is_cancelled() {
        scope.cancel_with(Cancellation::now(error.may_have_started()));
        call.request().resolve_phase(Phase::Outbound);
    }
    let phase = if is_requests_limit { Phase::Outbound } else { Phase::Handler };
    let source = ExpirySource { scope, caller: call.caller(), policy: call.policy() };
    source.write_metadata(response.headers_mut(), error, phase);
}

/// What the metadata of an expiry is computed from.
pub(super) struct ExpirySource<'a> {
    pub(super) scope: &'a Arc<Node>,
    pub(super) caller: &'a Caller,
    pub(super) policy: &'a Policy,
}

impl ExpirySource<'_> {
    /// Writes nothing unless `error` is an expiry. `phase` is used unless the request has a known one.
    pub(super) fn write_metadata(&self, headers: &mut HeaderMap, error: Cancelled, phase: Phase) {
        let Self { scope, caller, policy } = *self;
        let request = scope.find_request().filter(|_| error.cause() == Cause::DEADLINE);
        let Some((_, request)) = request else { return };
        let expiry = Expiry {
            is_callers_limit: error.origin() == Some(Origin::Caller),
            budget: caller.budget.shortest(),
            unstarted_path_hash: request.get_unstarted_path_hash(),
        };
        expiry.write(headers);

        let phase = if scope.is_cancelled() { request.resolve_phase(phase) } else { phase };
        let own_blame = || {
            // A shorter limit inside the handler has not spent the request's budget.
            let name =
                policy.name.filter(|_| error.origin().is_some_and(|by| by != Origin::Local))?;
            let limits = scope.limits();
            let limit =
                if phase == Phase::ResponseBody { limits.current() } else { limits.initial() };
            Blame::new(name, caller.get_initial_budget(limit?, policy.reserve), phase)
        };
        wire::write_blame(headers, error.blame().or_else(own_blame).filter(|_| caller.is_trusted));
    }
}
