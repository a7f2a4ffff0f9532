//! The application on a client: it makes one RPC and records the outcome.

use std::{convert::Infallible, sync::Arc};

use axum::body::Body;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode};
use tokio::time::timeout;
use tonic::{Code, Extensions, Request, Status, metadata::MetadataMap};
use tower::{Service, ServiceExt};
use tower_deadline_interop::ms;
use tower_deadline_proto::probe::{Task, probe_client::ProbeClient};

use crate::{
    context::Context,
    reader::{Reader, check_length},
    scenario::{Enforcement, Kind, Ms, Rpc, RpcId},
    service::Channel,
    trace::{Event, Outcome, Work},
    wire::write_id,
};

pub const URL: &str = "http://server.test/";

#[derive(Clone)]
pub enum Client {
    Grpc(Channel<tonic::body::Body>),
    Http(Channel<Body>),
}

/// Makes `calls[index]` at its start time, under its budget.
pub async fn make_call(context: &Arc<Context>, index: usize, client: &mut Client) {
    let call = &context.scenario.calls[index];
    context.sleep_until(call.start).await;
    let budget = call.budget.map(|(budget, enforcement)| match enforcement {
        Enforcement::Scope if !context.is_client_layered(0) => {
            (budget, Enforcement::HeaderAndTimeout)
        }
        _ => (budget, enforcement),
    });
    let mut caller = Caller::new(context, RpcId { index, hop: 0 });
    caller.header_budget =
        budget.filter(|(_, enforcement)| *enforcement != Enforcement::Scope).map(|(ms, _)| ms);
    let exchange = async {
        match caller.send_request(client).await? {
            Some(mut reader) => reader.read_to_end().await,
            None => Ok(()),
        }
    };
    let limited = async {
        match budget {
            Some((budget, Enforcement::Scope)) => {
                tower_deadline::timeout(ms(budget), exchange).await?
            }
            Some((budget, Enforcement::HeaderAndTimeout)) => {
                timeout(ms(budget), exchange).await.map_err(|_| Status::deadline_exceeded(""))?
            }
            Some((_, Enforcement::Header)) | None => exchange.await,
        }
    };
    if let Ok(result) = timeout(ms(call.disconnect_after), limited).await {
        caller.record_result(&result);
    }
}

/// One RPC on its client. It records [`Outcome::Dropped`] if it is dropped without a result.
pub struct Caller {
    context: Arc<Context>,
    id: RpcId,
    plan: Rpc,
    header_budget: Option<Ms>,
    has_result: bool,
}

impl Caller {
    pub fn new(context: &Arc<Context>, id: RpcId) -> Self {
        let plan = context.scenario.get_rpc(id);
        Self { context: context.clone(), id, plan, header_budget: None, has_result: false }
    }

    /// Returns the response body, unless it has already been read.
    pub async fn send_request(&self, client: &mut Client) -> Result<Option<Reader>, Status> {
        match client {
            Client::Grpc(channel) => self.send_grpc_request(channel).await,
            Client::Http(channel) => self.send_http_request(channel).await,
        }
    }

    pub fn record_result(&mut self, result: &Result<(), Status>) {
        let outcome = match result.as_ref().map_err(|status| (status.code(), status.message())) {
            Ok(()) | Err((Code::NotFound, _)) => Outcome::Answered,
            Err((Code::DataLoss, _)) => Outcome::Truncated,
            Err((code, message)) => Outcome::Failed(code, message.into()),
        };
        self.has_result = true;
        self.context.record_event(self.id, Event::Ended(outcome));
    }

    async fn send_grpc_request(
        &self,
        channel: &mut Channel<tonic::body::Body>,
    ) -> Result<Option<Reader>, Status> {
        let mut client = ProbeClient::new(channel);
        let create_task = |payload| Task { payload, ..Task::default() };
        let create_unary = || self.create_grpc_request(create_task(self.create_payload()));
        let create_streaming = || self.create_grpc_request(self.create_items().map(create_task));
        if !self.plan.kind.streams_response() {
            let reply = match self.plan.kind {
                Kind::Unary => client.unary(create_unary()).await?,
                _ => client.upload(create_streaming()).await?,
            };
            return check_length(self.plan.response, reply.get_ref().payload.len()).map(|()| None);
        }
        let replies = match self.plan.kind {
            Kind::Download => client.download(create_unary()).await?,
            _ => client.chat(create_streaming()).await?,
        };
        let lengths = replies.into_inner().map_ok(|reply| reply.payload.len());
        Ok(Some(Reader::new(&self.context, self.plan.response, lengths)))
    }

    async fn send_http_request(
        &self,
        channel: &mut Channel<Body>,
    ) -> Result<Option<Reader>, Status> {
        let body = match self.plan.kind.streams_request() {
            true => Body::from_stream(self.create_items().map(Ok::<_, Infallible>)),
            false => Body::from(self.create_payload()),
        };
        let mut request = http::Request::post(URL).body(body).unwrap();
        *request.headers_mut() = self.create_headers();
        let channel = channel.ready().await.map_err(Status::from_error)?;
        let response = channel.call(request).await.map_err(Status::from_error)?;
        let (head, body) = response.into_parts();
        if head.status == StatusCode::OK {
            return Ok(Some(Reader::from_http(&self.context, self.plan.response, body)));
        }
        // An HTTP/1.1 connection is reused only once the body has been read.
        let _ = axum::body::to_bytes(body, usize::MAX).await;
        match head.status {
            StatusCode::NOT_FOUND => Ok(None),
            other => Err(Status::unknown(other.as_str())),
        }
    }

    fn create_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        write_id(&mut headers, self.id);
        if let Some(budget) = self.header_budget {
            headers.insert("grpc-timeout", format!("{budget}m").parse().unwrap());
        }
        headers
    }

    fn create_grpc_request<T>(&self, message: T) -> Request<T> {
        let metadata = MetadataMap::from_headers(self.create_headers());
        Request::from_parts(metadata, Extensions::new(), message)
    }

    fn create_payload(&self) -> Vec<u8> {
        vec![0; self.plan.request.size]
    }

    /// Each item is due at a fixed offset from now, as if another task produced it.
    fn create_items(&self) -> impl Stream<Item = Vec<u8>> + Send + use<> {
        let (context, id, request) = (self.context.clone(), self.id, self.plan.request);
        let start = context.now();
        stream::iter(1..=request.count as u64).then(move |number| {
            let context = context.clone();
            async move {
                context.record_work(id, Work::RequestItem);
                context.sleep_until(start + number * request.interval).await;
                vec![0; request.size]
            }
        })
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if !self.has_result {
            self.context.record_event(self.id, Event::Ended(Outcome::Dropped));
        }
    }
}
