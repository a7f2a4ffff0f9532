//! tonic: the interceptor, and routing by a layered service's name.

use std::mem;

use http::Uri;
use tonic::{Request, Status, metadata::MetadataMap, server::NamedService, service::Interceptor};

use crate::{
    client::{Call, PropagateDeadlineLayer},
    server::DeadlineService,
};

impl<S: NamedService> NamedService for DeadlineService<S> {
    const NAME: &'static str = S::NAME;
}

/// Stamps what is left of the current deadline on each call, and refuses a spent one.
///
/// That is all that an interceptor can do: it cannot stop a call once sent, and tonic reports its
/// own timer as CANCELLED. Prefer [`PropagateDeadlineLayer`](struct@PropagateDeadlineLayer).
///
/// ```
/// use tonic::{service::interceptor::InterceptedService, transport::Channel};
/// use tower_deadline::DeadlineInterceptor;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let channel = Channel::from_static("http://127.0.0.1:50051").connect_lazy();
/// // What `StockClient::with_interceptor(channel, DeadlineInterceptor)` does:
/// let channel = InterceptedService::new(channel, DeadlineInterceptor);
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct DeadlineInterceptor;

impl Interceptor for DeadlineInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        // An interceptor is not shown the path.
        let (policy, uri) = (PropagateDeadlineLayer.policies().for_path(""), Uri::default());
        let mut headers = mem::take(request.metadata_mut()).into_headers();
        let mut call = Call::new();
        call.start(&policy, &headers, &uri, None)
            .map_err(|malformed| Status::internal(malformed.to_string()))?;
        // An interceptor never learns how its call ends.
        call.discard_report();
        if !call.stamp(&policy, &mut headers, None) {
            return Err(call.take_error().into());
        }
        call.report_stamp(&uri);
        *request.metadata_mut() = MetadataMap::from_headers(headers);
        Ok(request)
    }
}
