//! The wait for one attempt's response head.

use std::{
    error::Error,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::Response;
use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep};
use tonic::Status;
use tower::BoxError;

use super::{ResponseBody, status};
use crate::Deadline;

pin_project! {
    /// The inner service's future, with the body and the error of the whole call.
    pub(super) struct Attempt<F> {
        #[pin]
        response: F,
        // Boxed, because few methods have one. It is not a deadline of the call: a stamped header
        // would limit the response body too.
        recv_timer: Option<Pin<Box<Sleep>>>,
    }
}

impl<F> Attempt<F> {
    pub(super) fn new(response: F, recv_timeout: Option<Duration>) -> Self {
        Self { response, recv_timer: recv_timeout.map(|timeout| Box::pin(sleep(timeout))) }
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E: Into<BoxError>> Future for Attempt<F> {
    type Output = Result<Response<ResponseBody<B>>, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if let Poll::Ready(result) = this.response.poll(cx) {
            return Poll::Ready(result.map(|head| head.map(ResponseBody::new)).map_err(Into::into));
        }
        let Some(timer) = this.recv_timer else { return Poll::Pending };
        ready!(timer.as_mut().poll(cx));
        Poll::Ready(Err(RecvTimeout(Deadline::at(timer.deadline())).into()))
    }
}

/// The error of an attempt that got no response head within `perAttemptRecvTimeout`.
#[derive(Debug)]
pub(super) struct RecvTimeout(Deadline);

impl RecvTimeout {
    pub(super) fn to_status(&self) -> Status {
        let mut status = Status::deadline_exceeded(self.to_string());
        status.set_source(Arc::new(status::create_local_expiry(self.0)));
        status
    }
}

impl fmt::Display for RecvTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no response head arrived within perAttemptRecvTimeout")
    }
}

impl Error for RecvTimeout {}
