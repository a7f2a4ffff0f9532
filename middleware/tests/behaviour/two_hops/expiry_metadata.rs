//! The expiry metadata that a server sends to its client.

use std::{convert::Infallible, future::pending};

use futures_util::{FutureExt, future::BoxFuture, stream};
use http::{Request, Response};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_deadline::{Cancelled, DeadlineLayer, Origin, PropagateDeadlineLayer};

use crate::support::*;

/// Runs `call` in a handler with a 100 ms budget, and returns its error's `origin` and `never_started`.
async fn get_expiry_metadata<F>(call: F) -> Option<(Option<Origin>, bool)>
where
    F: Future<Output = Result<Response<AnyBody>, BoxError>> + Send + 'static,
{
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let handler = |_| async {
        let error = match call.await {
            Ok(response) => Received::collect(response.into_body()).await.error,
            Err(error) => Some(error),
        };
        let cancelled = error.and_then(|error| Cancelled::find(error.as_ref()));
        sender.send(cancelled.map(|error| (error.origin(), error.never_started()))).unwrap();
        make_ok_response()
    };
    serve_request(DeadlineLayer, make_request_with_timeout("100m"), handler).await;
    receiver.await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn client_reads_origin_and_never_started() {
    let (reserve, needs_more) = (DeadlineLayer.reserve(ms(50)), DeadlineLayer.min_budget(ms(500)));
    for headers in [&[GRPC][..], &[]] {
        let get_metadata = |server| {
            get_expiry_metadata(call_through_layers(server, make_request(headers), pending))
        };
        assert_eq!(get_metadata(reserve.clone()).await, Some((Some(Origin::Caller), false)));
        assert_eq!(get_metadata(needs_more.clone()).await, Some((Some(Origin::Caller), true)));
    }
    let capped =
        call_through_layers(DeadlineLayer.max_timeout(ms(10)), make_request(&[GRPC]), pending);
    assert_eq!(get_expiry_metadata(capped).await, Some((Some(Origin::Local), false)));

    let stalls =
        || async { make_response("application/grpc", make_stream_body(stream::pending())) };
    let truncated = call_through_layers(reserve, make_request(&[GRPC]), stalls);
    assert_eq!(get_expiry_metadata(truncated).await, Some((Some(Origin::Caller), false)));
}

#[tokio::test(start_paused = true)]
async fn relay_forwards_only_origin() {
    let middle = || async {
        let refused =
            call_through_layers(DeadlineLayer.min_budget(ms(500)), make_request(&[GRPC]), pending)
                .await;
        tonic::Status::from_error(refused.unwrap_err()).into_http()
    };
    let layered = call_through_layers(DeadlineLayer, make_request(&[GRPC]), middle);
    assert_eq!(get_expiry_metadata(layered).await, Some((Some(Origin::Caller), false)));

    // A middle hop without the layers copies its backend's metadata, which describes another call.
    let baseline_middle = service_fn(|_: Request<AnyBody>| async {
        let spent = make_request(&[GRPC, ("grpc-timeout", "0m")]);
        let served = tokio::spawn(serve_request(DeadlineLayer, spent, |_| pending()));
        Ok::<_, Infallible>(served.await.unwrap().map(AnyBody::new))
    });
    let baseline = async move {
        let response =
            PropagateDeadlineLayer.layer(baseline_middle).oneshot(make_request(&[GRPC])).await;
        Ok(response?.map(AnyBody::new))
    };
    assert_eq!(get_expiry_metadata(baseline).await, None);
}

#[tokio::test(start_paused = true)]
async fn header_forwarding_cannot_claim_never_started() {
    fn forward(mut request: Request<AnyBody>, path: &str) -> BoxFuture<'static, Response<AnyBody>> {
        (*request.uri_mut(), *request.extensions_mut()) =
            (path.parse().unwrap(), Default::default());
        let backend = serve_request(DeadlineLayer.min_budget(secs(1)), request, |_| pending());
        tokio::spawn(backend).map(|served| served.unwrap().map(AnyBody::new)).boxed()
    }
    let baseline: fn(_) -> _ = |request| forward(request, "/other");
    let layered: fn(_) -> _ = |request| {
        let served =
            tokio::spawn(serve_request(DeadlineLayer, request, |request| forward(request, "/")));
        served.map(|served| served.unwrap().map(AnyBody::new)).boxed()
    };
    for hop in [baseline, layered] {
        let middle = service_fn(move |request| hop(request).map(Ok::<_, Infallible>));
        let middle = tower::util::BoxCloneService::new(middle);
        let call = PropagateDeadlineLayer.layer(middle).oneshot(make_request(&[GRPC]));
        let call = call.map(|response| Ok(response?.map(AnyBody::new))).boxed();
        assert!(get_expiry_metadata(call).await.is_none_or(|(_, never_started)| !never_started));
    }
}
