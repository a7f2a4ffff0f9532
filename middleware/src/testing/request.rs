//! Serves the work under test as a request, so that it is stopped by the server layer's own code.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock, Weak},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{AbortHandle, BoxFuture, abortable},
};
use http::Response;
use tokio::{task::JoinHandle, time::sleep};
use tower_deadline_core::raw::{Cancellation, Node};
use tower_service::Service;

use super::Ending;
use crate::{DeadlineLayer, Layer, Tracker};

const BUDGET: Duration = Duration::from_secs(600);
/// A finalizer can have the rest of the budget, so cleanup gets more than that.
const TIME_FOR_CLEANUP: Duration = Duration::from_secs(1200);

pub(super) struct Request {
    /// Stands for the connection: it ends with the response, and aborting it is a disconnect.
    pub(super) connection: JoinHandle<()>,
    scope: Arc<OnceLock<Weak<Node>>>,
    tracker: Tracker,
    work: AbortHandle,
}

impl Request {
    pub(super) fn start(work: impl Future + Send + 'static) -> Self {
        let (tracker, scope) = (Tracker::new(), Arc::new(OnceLock::new()));
        let ((abortable, work), slot) = (abortable(work), scope.clone());
        let handler: Handler = Box::pin(async move {
            slot.get_or_init(|| Node::current().as_ref().map_or_else(Weak::new, Arc::downgrade));
            drop(abortable.await);
            Ok(Response::default())
        });
        let request = http::Request::builder()
            .header("grpc-timeout", format!("{}S", BUDGET.as_secs()))
            .body(handler)
            .expect("the header is valid");
        let response = DeadlineLayer.tracker(tracker.clone()).layer(RunBody).call(request);
        Self { connection: tokio::spawn(response.map(drop)), scope, tracker, work }
    }

    pub(super) fn stop(&self, ending: Ending) {
        match ending {
            // Moving the clock to the deadline would also end the wait that is being tested.
            Ending::Expiry => {
                if let Some(scope) = self.scope.get().and_then(Weak::upgrade)
                    && let Some(limit) = scope.limits().current()
                {
                    let mut expiry = Cancellation::now(limit.error());
                    // The caller of an inferred expiry is not waiting for the real deadline.
                    expiry.is_inferred = true;
                    scope.cancel_with(expiry);
                }
            }
            Ending::HangUp => self.connection.abort(),
            Ending::Shutdown => self.tracker.shutdown(),
            Ending::Drop => self.work.abort(),
        }
    }

    /// Waits for the library's tasks, and then for about a minute for any others.
    ///
    /// Those others may be meant to last, as an actor is, so it is no failure if they do.
    pub(super) async fn cleaned_up(&self) -> Result<(), String> {
        let drained = self.tracker.drain(TIME_FOR_CLEANUP).await;
        drained.map_err(|left| format!("cleanup had not ended after 20 minutes, with {left}"))?;
        for doublings in 0..16 {
            sleep(Duration::from_millis(1 << doublings)).await;
            if tokio::runtime::Handle::current().metrics().num_alive_tasks() == 0 {
                break;
            }
        }
        Ok(())
    }
}

type Handler = BoxFuture<'static, Result<Response<String>, Infallible>>;

/// A service whose requests have their handler for a body.
#[derive(Clone)]
struct RunBody;

impl Service<http::Request<Handler>> for RunBody {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Handler;

    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Handler>) -> Handler {
        request.into_body()
    }
}
