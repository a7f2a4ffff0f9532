//! One request, from its admission until the last of its work has ended.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Request, StatusCode};
use tower_deadline_core::{
    Cancelled, Cause, Deadline, Outcome, Phase,
    raw::{Cancellation, Limits, Node, RequestState},
};

use super::{
    caller::Caller,
    error_response::ReplyFormat,
    observe::Observation,
    policy::PolicyRef,
    report::{Ending, Reporter},
};
use crate::{body::Releaser, config::Mode, telemetry::RequestSpan};

pub(super) struct Call {
    scope: Arc<Node>,
    /// Under [`Mode::Signal`], the parent of `scope`.
    outer_scope: Option<Arc<Node>>,
    /// It is `Some` under [`Mode::Observe`].
    observation: Option<Box<Observation>>,
    caller: Caller,
    policy: PolicyRef,
    format: ReplyFormat,
    reporter: Reporter,
    upload: Option<Releaser>,
    /// Whether the head limit is this layer's own, and not one that its scope inherited.
    has_own_head_limit: bool,
    has_finished: bool,
}

impl Call {
    #[inline(always)]
    pub(super) fn new<B>(
        request: &Request<B>,
        (scope, outer_scope): (Arc<Node>, Option<Arc<Node>>),
        caller: Caller,
        policy: PolicyRef,
        mode: Mode,
        own_head_limit: Option<Deadline>,
    ) -> Self {
        let inherited_is_earlier =
            |own| scope.limits().head().is_some_and(|head| head.deadline < own);
        Self {
            observation: (mode == Mode::Observe).then(|| Observation::new(&scope)),
            has_own_head_limit: own_head_limit.is_some_and(|own| !inherited_is_earlier(own)),
            format: ReplyFormat::new(request, caller.protocol, caller.names_codec),
            reporter: Reporter::new(request, caller.protocol, &policy),
            scope,
            outer_scope,
            caller,
            policy,
            upload: None,
            has_finished: false,
        }
    }

    /// The scope that the handler runs in.
    #[inline]
    pub(super) fn scope(&self) -> &Arc<Node> {
        &self.scope
    }

    /// The scope whose cancellation drops the handler. Except under [`Mode::Signal`] it is the same.
    #[inline]
    pub(super) fn enforced_scope(&self) -> &Arc<Node> {
        self.outer_scope.as_ref().unwrap_or(&self.scope)
    }

    #[inline]
    pub(super) fn mode(&self) -> Mode {
        match (&self.outer_scope, &self.observation) {
            (None, None) => Mode::Enforce,
            (Some(_), _) => Mode::Signal,
            (None, Some(_)) => Mode::Observe,
        }
    }

    #[inline]
    pub(super) fn request(&self) -> &RequestState {
        self.scope.find_request().expect("the scope is a request's").1
    }

    #[inline]
    pub(super) fn caller(&self) -> &Caller {
        &self.caller
    }

    #[inline]
    pub(super) fn policy(&self) -> &PolicyRef {
        &self.policy
    }

    #[inline]
    pub(super) fn format(&self) -> &ReplyFormat {
        &self.format
    }

    #[inline]
    pub(super) fn span(&self) -> &RequestSpan {
        self.reporter.span()
    }

    #[inline]
    pub(super) fn observation(&self) -> Option<&Observation> {
        self.observation.as_deref()
    }

    /// The limits that are in force or, if the request is only observed, those that would be.
    #[inline]
    pub(super) fn limits(&self) -> &Limits {
        self.observation().map_or(self.scope.limits(), Observation::limits)
    }

    /// What cancelled the request or, if it is only observed, what would have.
    #[inline]
    pub(super) fn cancellation(&self) -> Option<&Cancellation> {
        self.observation().and_then(Observation::cancellation).or(self.scope.cancellation())
    }

    /// How long a cancelled handler is kept. One that has not started has nothing to finish.
    #[inline]
    pub(super) fn grace(&self) -> Duration {
        let grace = self.policy.grace;
        let has_grace = !grace.is_zero() && self.request().get_unstarted_path_hash().is_none();
        if has_grace { grace } else { Duration::ZERO }
    }

    /// Call this at the first poll, which is the first moment at which every kind of span is current.
    #[inline]
    pub(super) fn begin(&mut self) {
        self.reporter.capture_span();
        self.reporter.report_admission(self);
    }

    /// The handler has returned a response head, so a default timeout has done its job.
    #[inline]
    pub(super) fn record_head(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.reporter.record_head(status, headers);
        self.request().set_responded();
        if self.has_own_head_limit && !self.scope.check_deadline() && self.cancellation().is_none()
        {
            self.limits().clear_head();
        }
    }

    pub(super) fn set_upload(&mut self, upload: Releaser) {
        self.upload = Some(upload);
    }

    /// Drops the unread body of a cancelled request, which frees the connection for other requests.
    #[inline]
    pub(super) fn release_upload(&self) {
        self.upload.iter().for_each(Releaser::release);
    }

    pub(super) fn record_stream_start(&mut self) {
        self.reporter.record_stream_start();
    }

    /// The response future or the response body was dropped unfinished.
    pub(super) fn record_disconnect(&self) {
        let disconnect = self.caller.classify_disconnect(self.limits(), self.request());
        match self.observation() {
            Some(observation) => {
                observation.record(disconnect);
                // The scope is about to end, and SCOPE_ENDED would run these tasks' error paths.
                self.scope.cancel_spawned_tasks(Cancellation::disconnect(Cancelled::new(
                    Cause::CALLER_GONE,
                )));
            }
            None => self.enforced_scope().cancel_with(disconnect),
        }
    }

    /// The caller has had all that it will get, but the cancelled handler is still running.
    pub(super) fn record_hand_off(&self) {
        self.release_upload();
        self.reporter.report_answer(self);
    }

    /// The work has ended. The arguments are reported only if it was cancelled.
    ///
    /// `phase` is used unless the work has recorded another.
    #[inline(always)]
    pub(super) fn finish(
        &mut self,
        phase: Phase,
        outcome: Outcome,
        original_error: Option<String>,
    ) {
        self.has_finished = true;
        if self.request().is_upload_aborted() {
            self.record_disconnect();
        }
        self.release_upload();
        self.reporter.report_end(self, Ending { phase, outcome, original_error });
        self.scope.end();
        self.outer_scope.iter().for_each(Node::end);
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        // Only a panic, or the end of the runtime, drops a call that has not finished.
        if !self.has_finished {
            self.scope.cancel(Cause::REQUESTED);
            self.finish(Phase::Handler, Outcome::Dropped, None);
        }
    }
}
