//! The application on a server: it does what the scenario specifies for each RPC.

use std::{convert::Infallible, future::poll_fn, mem, sync::Arc, time::Duration};

use axum::{body::Body, response::IntoResponse};
use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    future::{BoxFuture, join},
    stream::{self, BoxStream},
};
use http::StatusCode;
use tokio::{sync::mpsc, task::JoinError};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};
use tower_deadline::{inherit, shield, spawn};
use tower_deadline_proto::probe::{Reply, Task, probe_server::Probe};

use crate::{
    baseline,
    context::Context,
    outgoing::{Backend, Relay},
    reader::Reader,
    scenario::{ErrorHandling, Executor, Kind, Ms, Outgoing, Rpc, RpcId},
    trace::{Event, Resource, Work},
    wire::read_id,
};

/// Longer than any drawn work.
const SHIELD_LIMIT: Duration = Duration::from_secs(10);

type Payloads = BoxStream<'static, Result<Vec<u8>, Status>>;
type Replies = BoxStream<'static, Result<Reply, Status>>;

#[derive(Clone)]
pub struct Application {
    pub context: Arc<Context>,
    pub backend: Option<Arc<Backend>>,
}

/// The part of an [`Exchange`] that a task can own.
#[derive(Clone)]
struct Worker {
    context: Arc<Context>,
    id: RpcId,
    plan: Rpc,
    outgoing: Option<(Arc<Backend>, Outgoing)>,
}

/// One RPC on its server.
struct Exchange {
    worker: Worker,
    /// `None` once it has been read, or if tonic has read it.
    request: Option<Reader>,
    relay: Option<Relay>,
}

impl Worker {
    /// On the baseline, work that must finish runs on a task of its own.
    async fn do_work(&self, duration: Ms) -> Result<(), Status> {
        let (context, id) = (self.context.clone(), self.id);
        if !self.plan.handler.is_shielded || duration == 0 {
            context.sleep(duration).await;
            return Ok(());
        }
        context.record_event(id, Event::ShieldStarted);
        let work = async move {
            context.sleep(duration).await;
            context.record_event(id, Event::ShieldFinished);
        };
        match self.context.has_library_on_server(id.hop) {
            true => Ok(shield(SHIELD_LIMIT, work).await?),
            false => tokio::spawn(work).await.map_err(convert_join_error),
        }
    }

    async fn do_work_and_call_backend(self) -> Result<Option<Relay>, Status> {
        let work = self.do_work(self.plan.handler.work_duration);
        let Some((backend, plan)) = &self.outgoing else { return work.await.map(|()| None) };
        let call = backend.fetch_value(self.id, *plan);
        if plan.is_concurrent {
            let (work_result, call_result) = join(work, call).await;
            return work_result.and(call_result);
        }
        work.await?;
        call.await
    }

    /// Starts `work` on the drawn executor. An inline `work` starts when the result is polled.
    fn start_work<T: Send + 'static>(
        &self,
        mut work: BoxFuture<'static, Result<T, Status>>,
    ) -> BoxFuture<'static, Result<T, Status>> {
        let (context, id) = (self.context.clone(), self.id);
        let task = match self.plan.handler.executor {
            Executor::Inline => return work,
            Executor::Inherit if context.is_server_layered(id.hop) => tokio::spawn(inherit(work)),
            Executor::Inherit => tokio::spawn(work),
            Executor::Spawn => {
                let guard = context.acquire_resource(id, Resource::SpawnedTask);
                // A task always gets its first poll, in which it may enter a shield.
                let mut has_started = false;
                let work = poll_fn(move |cx| {
                    let _guard = &guard;
                    if mem::replace(&mut has_started, true) {
                        context.record_poll(id);
                    }
                    work.poll_unpin(cx)
                });
                if self.context.is_server_layered(id.hop) {
                    return spawn(work).map(|result| result.map_err(convert_join_error)??).boxed();
                }
                tokio::spawn(baseline::run_until_cancelled(self.context.clone(), id, work))
            }
        };
        task.map(|result| result.map_err(convert_join_error)?).boxed()
    }

    /// DATA_LOSS is reserved for what the caller itself detects.
    fn convert_request_error(&self, status: Status) -> Status {
        if status.code() == Code::DataLoss {
            self.context.record_event(self.id, Event::RequestTruncated);
        }
        Status::internal(format!("cannot read the request: {}", status.message()))
    }

    /// A handler that swallows errors ends its stream cleanly if the request's deadline has passed.
    fn handle_relay_error(&self, status: Status) -> Result<(), Status> {
        let (_, plan) = self.outgoing.as_ref().expect("a relay has an outgoing call");
        self.context.record_event(self.id, Event::HandledError(plan.on_error));
        match plan.on_error == ErrorHandling::Swallow && self.context.has_expired(self.id) {
            true => Ok(()),
            false => Err(status),
        }
    }
}

fn convert_join_error(_: JoinError) -> Status {
    Status::internal("the handler's task panicked")
}

impl Exchange {
    /// Does everything that precedes the response head.
    async fn prepare_response(mut self) -> Result<Self, Status> {
        let Rpc { kind, handler, .. } = self.worker.plan;
        if handler.reads_first && kind != Kind::Chat {
            self.read_request().await?;
        }
        let work = self.worker.clone().do_work_and_call_backend().boxed();
        self.relay = self.worker.start_work(work).await?;
        if handler.rejects {
            return Err(Status::not_found("the application's own error"));
        }
        if kind != Kind::Chat {
            self.read_request().await?;
        }
        Ok(self)
    }

    async fn read_request(&mut self) -> Result<(), Status> {
        let Some(mut request) = self.request.take() else { return Ok(()) };
        request.read_to_end().await.map_err(|status| self.worker.convert_request_error(status))
    }

    fn create_payload(&self) -> Vec<u8> {
        vec![0; self.worker.plan.response.size]
    }

    async fn produce_item(&mut self, index: usize) -> Result<Option<Vec<u8>>, Status> {
        let response = self.worker.plan.response;
        if index == response.count {
            if let Some(relay) = self.relay.take() {
                relay
                    .read_to_end()
                    .await
                    .or_else(|status| self.worker.handle_relay_error(status))?;
            }
            return self.read_request().await.map(|()| None);
        }
        if let Some(request) = &mut self.request {
            request
                .read_item()
                .await
                .map_err(|status| self.worker.convert_request_error(status))?;
        }
        if let Some(relay) = &mut self.relay
            && let Err(status) = relay.read_item().await
        {
            return self.worker.handle_relay_error(status).map(|()| None);
        }
        self.worker.do_work(response.interval).await?;
        Ok(Some(self.create_payload()))
    }

    fn into_payloads(self) -> Payloads {
        let worker = self.worker.clone();
        let mut payloads = stream::try_unfold((self, 0), |(mut exchange, index)| async move {
            Ok(exchange.produce_item(index).await?.map(|item| (item, (exchange, index + 1))))
        })
        .boxed();
        if worker.plan.handler.executor != Executor::Inline {
            // If the task is dropped, the channel closes and the stream ends cleanly.
            let (sender, receiver) = mpsc::channel(1);
            let producer = async move {
                while let Some(item) = payloads.next().await
                    && sender.send(item).await.is_ok()
                {}
                Ok(())
            };
            drop(worker.start_work(producer.boxed()));
            payloads = ReceiverStream::new(receiver).boxed();
        }
        stream::unfold((payloads, 0), move |(mut payloads, index)| {
            if index < worker.plan.response.count {
                worker.context.record_work(worker.id, Work::ResponseItem);
            }
            async move { Some((payloads.next().await?, (payloads, index + 1))) }
        })
        .boxed()
    }
}

impl Application {
    fn begin_exchange(&self, headers: &http::HeaderMap) -> Exchange {
        let (context, id) = (self.context.clone(), read_id(headers));
        context.record_work(id, Work::Handler);
        let plan = context.scenario.get_rpc(id);
        let outgoing = self.backend.clone().zip(context.scenario.calls[id.index].outgoing);
        Exchange { worker: Worker { context, id, plan, outgoing }, request: None, relay: None }
    }

    fn begin_streaming_exchange(&self, request: Request<Streaming<Task>>) -> Exchange {
        let mut exchange = self.begin_exchange(request.metadata().as_ref());
        let lengths = request.into_inner().map_ok(|task| task.payload.len());
        exchange.request = Some(Reader::new(&self.context, exchange.worker.plan.request, lengths));
        exchange
    }

    pub async fn handle_http(
        self,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>, Infallible> {
        let mut exchange = self.begin_exchange(request.headers());
        let plan = exchange.worker.plan;
        exchange.request =
            Some(Reader::from_http(&self.context, plan.request, request.into_body()));
        Ok(match exchange.prepare_response().await {
            Ok(exchange) if plan.kind.streams_response() => {
                Body::from_stream(exchange.into_payloads()).into_response()
            }
            Ok(exchange) => exchange.create_payload().into_response(),
            Err(status) if status.code() == Code::NotFound => StatusCode::NOT_FOUND.into_response(),
            Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        })
    }
}

fn create_reply(payload: Vec<u8>) -> Reply {
    Reply { payload, ..Reply::default() }
}

async fn reply_with_message(exchange: Exchange) -> Result<Response<Reply>, Status> {
    Ok(Response::new(create_reply(exchange.prepare_response().await?.create_payload())))
}

async fn reply_with_stream(exchange: Exchange) -> Result<Response<Replies>, Status> {
    let payloads = exchange.prepare_response().await?.into_payloads();
    Ok(Response::new(payloads.map_ok(create_reply).boxed()))
}

#[tonic::async_trait]
impl Probe for Application {
    type DownloadStream = Replies;
    type ChatStream = Replies;

    async fn unary(&self, request: Request<Task>) -> Result<Response<Reply>, Status> {
        reply_with_message(self.begin_exchange(request.metadata().as_ref())).await
    }

    async fn download(&self, request: Request<Task>) -> Result<Response<Replies>, Status> {
        reply_with_stream(self.begin_exchange(request.metadata().as_ref())).await
    }

    async fn upload(&self, request: Request<Streaming<Task>>) -> Result<Response<Reply>, Status> {
        reply_with_message(self.begin_streaming_exchange(request)).await
    }

    async fn chat(&self, request: Request<Streaming<Task>>) -> Result<Response<Replies>, Status> {
        reply_with_stream(self.begin_streaming_exchange(request)).await
    }
}
