//! One gRPC call: how its attempts are sent, and what follows from each.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, request::Parts};
use tonic::{Code, Status, body::Body};
use tower::BoxError;
use tower_deadline_core::raw::Node;
use tower_service::Service;

use super::{
    ResponseBody,
    attempt::{Attempt, RecvTimeout},
    headers::{self, Pushback},
    method::Method,
    reconnect::Reconnect,
    replay::{Replay, Standing},
    status::{self, Reach},
};
use crate::{
    CancelScope, Cancelled, Deadline,
    policies::retry::{
        Throttle,
        attempts::{Call, Verdict},
        outcome::{Evidence, Outcome},
        schedule::{MIN_ATTEMPT, Turn},
    },
};

/// gRPC resends a call that the server turned away only once, because each resend is more load.
const RESENDS_IF_UNPROCESSED: u8 = 1;
/// It sets no limit for a call that never left, but connections that keep closing must not spin it.
const RESENDS_IF_UNSENT: u8 = 5;

pub(super) struct GrpcCall<'a, S> {
    inner: S,
    head: Parts,
    replay: Replay,
    method: Method,
    deadline: Option<Deadline>,
    throttle: &'a Throttle,
    reconnect: &'a Reconnect,
    /// The attempts that count before the latest one.
    previous: u32,
    /// The backoffs since the last pushback.
    backoffs: i32,
    unprocessed: u8,
    unsent: u8,
    /// Whether any attempt may have reached a handler.
    may_have_started: bool,
    /// Set from a failure to connect until an attempt ends in another way.
    connection_wait: Option<Box<ConnectionWait<'a>>>,
}

struct ConnectionWait<'a> {
    earlier_failures: i32,
    last_error: String,
    backoff: Option<BoxFuture<'a, ()>>,
    /// The client layer's refusal of the next attempt, which its `reserve` can bring forward.
    refusal: Option<Cancelled>,
}

impl<'a, S> GrpcCall<'a, S> {
    pub(super) fn new(
        inner: S,
        mut head: Parts,
        replay: Replay,
        method: Method,
        deadline: Option<Deadline>,
        throttle: &'a Throttle,
        reconnect: &'a Reconnect,
    ) -> Self {
        if method.is_hedged() {
            headers::set_hedged(&mut head.headers);
        }
        let (previous, backoffs, unprocessed, unsent) = (0, 0, 0, 0);
        Self {
            inner,
            head,
            replay,
            method,
            deadline,
            throttle,
            reconnect,
            previous,
            backoffs,
            unprocessed,
            unsent,
            may_have_started: false,
            connection_wait: None,
        }
    }

    /// The status of the call, if it expired or was cancelled while waiting for a connection.
    pub(super) fn get_unconnected_status(&self) -> Option<Status> {
        let wait = self.connection_wait.as_ref()?;
        let is_spent = |deadline: &Deadline| deadline.remaining() < MIN_ATTEMPT;
        let scope_limit = Node::current().and_then(|scope| scope.limits().current().copied());
        let cancelled = crate::check()
            .err()
            .or(wait.refusal)
            .or_else(|| {
                scope_limit.filter(|limit| is_spent(&limit.deadline)).map(|limit| limit.error())
            })
            .or_else(|| self.deadline.filter(is_spent).map(status::create_local_expiry))?;
        let cancelled = match self.may_have_started {
            true => cancelled.may_have_started(),
            false => cancelled.record_refusal(),
        };
        Some(status::create_unconnected_status(cancelled, &wait.last_error))
    }

    fn start_connection_wait(&mut self, error: &BoxError) {
        self.reconnect.record_failure();
        let earlier_failures =
            self.connection_wait.as_ref().map_or(0, |wait| wait.earlier_failures.saturating_add(1));
        self.connection_wait = Some(Box::new(ConnectionWait {
            earlier_failures,
            last_error: status::format_root_cause(error),
            backoff: Some(self.reconnect.wait_for_backoff(earlier_failures).boxed()),
            refusal: None,
        }));
    }

    fn judge_head<B>(
        &mut self,
        index: usize,
        code: Option<Code>,
        response: &mut Response<ResponseBody<B>>,
    ) -> Verdict {
        (self.may_have_started, self.connection_wait) = (true, None);
        if self.method.wait_for_ready {
            self.reconnect.record_response();
        }
        headers::set_previous_attempts(response.headers_mut(), self.previous);
        let retried = self.method.retried_codes();
        if code.is_some_and(|code| code != Code::Ok && retried.contains(code)) {
            // The head is kept in case no later attempt does better. A body would hold its stream.
            *response.body_mut() = ResponseBody::default();
            return self.close(index, Pushback::read(response.headers()).verdict());
        }
        if !self.replay.commit(index) {
            return Verdict::Superseded;
        }
        match code {
            Some(code) => {
                status::count(self.throttle, retried, code, Pushback::read(response.headers()))
            }
            None => response.body_mut().count_in(self.throttle.clone(), retried),
        }
        Verdict::Final
    }

    fn may_resend(&mut self, reach: Reach) -> bool {
        let (count, limit) = match reach {
            Reach::Unprocessed => (&mut self.unprocessed, RESENDS_IF_UNPROCESSED),
            Reach::Unsent => (&mut self.unsent, RESENDS_IF_UNSENT),
            Reach::Unconnected | Reach::Unknown => return false,
        };
        *count = count.saturating_add(1);
        *count <= limit
    }

    /// Ends a failed attempt. `verdict` stands if the request can still be sent again.
    fn close(&self, index: usize, verdict: Verdict) -> Verdict {
        match (self.replay.close(index), verdict) {
            (Standing::Superseded, _) => Verdict::Superseded,
            (Standing::Committed, Verdict::Retry { .. } | Verdict::Resend) => {
                Verdict::Stop { reason: "buffer_full" }
            }
            _ => verdict,
        }
    }
}

impl<S, B> Call<Attempt<S::Future>, Response<ResponseBody<B>>, BoxError> for GrpcCall<'_, S>
where
    S: Service<Request<Body>, Response = Response<B>>,
{
    fn start(&mut self, turn: Turn, scope: Option<&CancelScope>) -> Option<Attempt<S::Future>> {
        let mut request = Request::from_parts(self.head.clone(), self.replay.open(scope)?);
        self.previous = turn.previous;
        headers::set_previous_attempts(request.headers_mut(), turn.previous);
        if let Some(deadline) = self.deadline {
            headers::set_timeout(request.headers_mut(), deadline);
        }
        let recv_timeout = self.method.policy.and_then(|policy| policy.recv_timeout);
        Some(Attempt::new(self.inner.call(request), recv_timeout))
    }

    fn judge(
        &mut self,
        index: usize,
        outcome: &mut Outcome<Response<ResponseBody<B>>, BoxError>,
    ) -> Verdict {
        let error = match &mut outcome.result {
            Ok(response) => {
                let code = status::of_head(response);
                outcome.grpc_status = code.map(i32::from);
                return self.judge_head(index, code, response);
            }
            Err(error) => error,
        };
        let recv_timeout = error.downcast_ref().map(RecvTimeout::to_status);
        let has_timed_out = recv_timeout.map(|status| *error = status.into()).is_some();
        let (code, reach) = status::of_error(error);
        outcome.grpc_status = Some(code.into());
        // As in gRPC, an attempt that the deadline cuts ends the call with DEADLINE_EXCEEDED. An
        // earlier UNAVAILABLE would tell the caller that the server did nothing.
        outcome.refusal = Cancelled::find(&**error).filter(Cancelled::never_started);
        outcome.evidence = outcome.refusal.map_or(Evidence::Real, |_| Evidence::Refused);
        let (retried, mut pushback) = (self.method.retried_codes(), Pushback::None);
        if let Some(metadata) = status::metadata_of(error) {
            headers::set_previous_attempts(metadata, self.previous);
            pushback = Pushback::read(metadata);
            // The loop counts only what it may retry, and no refusal. But this one is the server's.
            if !retried.contains(code) || outcome.refusal.is_some() {
                status::count(self.throttle, retried, code, pushback);
            }
        }
        let is_resent = self.may_resend(reach);
        let is_unsent = matches!(reach, Reach::Unconnected | Reach::Unsent);
        let waits_for_connection = self.method.wait_for_ready && is_unsent && !is_resent;
        let local_refusal = outcome.refusal.filter(|_| status::metadata_of(error).is_none());
        match (&mut self.connection_wait, local_refusal) {
            _ if waits_for_connection => self.start_connection_wait(error),
            (Some(wait), Some(refusal)) => wait.refusal = Some(refusal),
            _ => self.connection_wait = None,
        }
        self.may_have_started |= reach == Reach::Unknown && outcome.refusal.is_none();
        let verdict = if waits_for_connection {
            outcome.evidence = Evidence::Unconnected;
            Verdict::Resend
        } else if is_resent {
            outcome.evidence = Evidence::Unclear;
            Verdict::Resend
        } else if has_timed_out || retried.contains(code) {
            pushback.verdict()
        } else {
            Verdict::Final
        };
        self.close(index, verdict)
    }

    fn next_pause(&mut self, pushback: Option<Duration>) -> Option<Duration> {
        let policy = self.method.policy.filter(|it| self.previous + 1 < it.max_attempts)?;
        let pause = pushback.unwrap_or_else(|| policy.pauses.after(self.backoffs));
        self.backoffs = if pushback.is_some() { 0 } else { self.backoffs + 1 };
        Some(pause)
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if let Some(wait) = &mut self.connection_wait
            && let Some(backoff) = &mut wait.backoff
        {
            ready!(backoff.poll_unpin(cx));
            wait.backoff = None;
        }
        self.inner.poll_ready(cx).map(|ready| ready.is_ok())
    }

    fn deadline(&self) -> Option<Deadline> {
        self.deadline
    }
}
