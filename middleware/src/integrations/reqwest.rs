//! reqwest, through reqwest-middleware.

use std::{error::Error, fmt, future::poll_fn, io, pin::pin};

use async_trait::async_trait;
use http::{Extensions, Uri};
use http_body_util::BodyExt;
use reqwest::{Body, Request, Response, ResponseBuilderExt};
use reqwest_middleware::{Middleware, Next};

use crate::{
    BoxError, Cancelled, PropagateDeadlineLayer,
    client::{Call, Policy, ResponseBody, classify_head},
};

/// The layer's rules, for reqwest. Add it last, so that each retry is stamped anew.
///
/// It enforces the deadline itself and leaves reqwest's timeouts as they are, so it never lengthens
/// one. A request's own timeout also bounds what is stamped.
///
/// ```
/// use tower_deadline::PropagateDeadlineLayer;
///
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(PropagateDeadlineLayer)
///     .build();
/// ```
#[async_trait]
impl Middleware for PropagateDeadlineLayer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let uri = Uri::try_from(request.url().as_str()).unwrap_or_default();
        let (policy, mut call) = (self.policies().for_path(uri.path()), Call::new());
        let response = send(&mut call, &policy, request, &uri, extensions, next).await;
        let response = response.inspect_err(|error| call.fail(error))?;

        let mut url = http::Response::builder().url(response.url().clone());
        let mut response = http::Response::from(response);
        response
            .extensions_mut()
            .extend(url.extensions_mut().map(std::mem::take).unwrap_or_default());
        let response = response.map(|body| ResponseBody::new(body, &mut call).map_err(as_timeout));
        Ok(response.map(Body::wrap).into())
    }
}

async fn send(
    call: &mut Call,
    policy: &Policy,
    mut request: Request,
    uri: &Uri,
    extensions: &mut Extensions,
    next: Next<'_>,
) -> reqwest_middleware::Result<Response> {
    let cap = request.timeout().copied();
    call.start(policy, request.headers(), uri, cap).map_err(failure)?;
    if call.stamp(policy, request.headers_mut(), cap) {
        call.report_stamp(uri);
        if let Some(body) = request.body_mut() {
            call.guard_reqwest_upload(body);
        }
        let mut sent = pin!(next.run(request, extensions));
        match poll_fn(|cx| call.poll_head(cx, |cx| sent.as_mut().poll(cx))).await {
            Some(Ok(response)) => {
                let error = classify_head(call, response.status(), response.headers(), uri.path());
                return error.map_or(Ok(response), |error| Err(failure(error)));
            }
            Some(Err(error)) if !call.check_deadline() => return Err(error),
            Some(Err(_)) | None => {}
        }
    }
    Err(failure(poll_fn(|cx| call.poll_error(cx)).await))
}

/// reqwest's `is_timeout` looks for an `io::Error` among the sources.
fn as_timeout(error: BoxError) -> BoxError {
    Cancelled::find(error.as_ref()).map_or(error, |cancelled| io::Error::from(cancelled).into())
}

fn failure(error: impl Into<BoxError>) -> reqwest_middleware::Error {
    reqwest_middleware::Error::middleware(Failure(error.into()))
}

/// reqwest-middleware shows only an error's source, so ours goes one level down.
#[derive(Debug)]
struct Failure(BoxError);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for Failure {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.0.as_ref())
    }
}
