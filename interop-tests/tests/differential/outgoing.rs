//! A handler's call to the backend, and what the handler does when that call fails.

use std::{
    panic,
    sync::{Arc, Mutex},
};

use tokio::sync::OnceCell;
use tonic::Status;
use tower_deadline::with_deadline;
use tower_deadline_interop::ms;

use crate::{
    caller::{Caller, Client},
    context::Context,
    reader::Reader,
    scenario::{ErrorHandling, Outgoing, RpcId},
    trace::Event,
};

/// The client of hop 1, which the first server's handlers share.
pub struct Backend {
    context: Arc<Context>,
    client: Mutex<Client>,
    /// Whether the cached value is a fallback.
    cache: OnceCell<bool>,
}

/// The backend's response stream.
pub struct Relay {
    reader: Reader,
    caller: Caller,
}

impl Backend {
    pub fn new(context: &Arc<Context>, client: Client) -> Self {
        Self { context: context.clone(), client: Mutex::new(client), cache: OnceCell::new() }
    }

    /// Makes the outgoing call of the request `id`. Returns its response if that is to be relayed.
    pub async fn fetch_value(&self, id: RpcId, plan: Outgoing) -> Result<Option<Relay>, Status> {
        let call_backend = async || {
            let result = self.call_backend(id.with_hop(1), plan).await;
            if result.is_err() {
                self.context.record_event(id, Event::HandledError(plan.on_error));
            }
            result
        };
        let is_fallback = match plan.on_error {
            ErrorHandling::Cache => {
                *self.cache.get_or_init(|| async { call_backend().await.is_err() }).await
            }
            on_error => match call_backend().await {
                Err(_) if on_error == ErrorHandling::Swallow => true,
                // It unwinds as `unwrap` does, but skips the hook that reports unexpected panics.
                Err(status) if on_error == ErrorHandling::Unwrap => {
                    panic::resume_unwind(Box::new(status))
                }
                result => return result,
            },
        };
        if is_fallback {
            self.context.record_event(id, Event::UsedFallback);
        }
        Ok(None)
    }

    async fn call_backend(&self, id: RpcId, plan: Outgoing) -> Result<Option<Relay>, Status> {
        let mut client = self.client.lock().unwrap().clone();
        let mut caller = Caller::new(&self.context, id);
        let exchange = async {
            match caller.send_request(&mut client).await? {
                Some(mut reader) if !plan.is_relayed => reader.read_to_end().await.map(|()| None),
                reader => Ok(reader),
            }
        };
        // On the baseline, `limit_outgoing_calls` applies this timeout.
        let result = match plan.timeout.filter(|_| self.context.is_client_layered(id.hop)) {
            Some(timeout) => with_deadline(ms(timeout), exchange).await,
            None => exchange.await,
        };
        if let Ok(Some(reader)) = result {
            return Ok(Some(Relay { reader, caller }));
        }
        let result = result.map(|_| ());
        caller.record_result(&result);
        result.map(|()| None)
    }
}

impl Relay {
    pub async fn read_item(&mut self) -> Result<(), Status> {
        let result = self.reader.read_item().await;
        if result.is_err() {
            self.caller.record_result(&result);
        }
        result
    }

    pub async fn read_to_end(mut self) -> Result<(), Status> {
        let result = self.reader.read_to_end().await;
        self.caller.record_result(&result);
        result
    }
}
