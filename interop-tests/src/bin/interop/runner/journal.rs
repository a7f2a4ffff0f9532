//! What has been heard of each call: from its client, from its handler and from the OTLP export.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tonic::Status;

use super::collector::Span;
use crate::{
    Result,
    protocol::{Echoes, Event, Messages},
};

/// How long anything that must happen may take. Work that is not stopped runs for a minute.
pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Record {
    started: Option<Started>,
    task_sizes: Vec<usize>,
    ended: Option<Ended>,
    reply_sizes: Vec<usize>,
    compressed: Vec<Messages>,
    answer: Option<Answer>,
    span: Option<Span>,
}

// Each `at` is when the runner heard, so never earlier than the event itself.

#[derive(Clone, Copy)]
pub struct Started {
    pub at: Instant,
    pub budget_ms: Option<f64>,
}

#[derive(Clone)]
pub struct Ended {
    pub at: Instant,
    pub finished: bool,
    pub task_sizes: Vec<usize>,
}

#[derive(Clone)]
pub struct Answer {
    pub at: Instant,
    pub status: Status,
    pub reply_sizes: Vec<usize>,
    pub echoes: Echoes,
}

#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<HashMap<String, Entry>>>);

/// One call's page of the journal. Its async methods wait for an event, and fail without it.
#[derive(Clone, Default)]
pub struct Entry(watch::Sender<Record>);

impl Journal {
    pub fn entry(&self, id: &str) -> Entry {
        let mut entries = self.0.lock().expect("no holder panics");
        entries.entry(id.to_owned()).or_default().clone()
    }

    pub fn add_event(&self, event: Event) {
        let at = Instant::now();
        match event {
            Event::Listening { .. } => {}
            Event::Started { id, budget_ms } => {
                self.amend(&id, |record| record.started = Some(Started { at, budget_ms }));
            }
            Event::Received { id, size } => self.amend(&id, |record| record.task_sizes.push(size)),
            Event::Ended { id, finished } => self.amend(&id, |record| {
                record.ended = Some(Ended { at, finished, task_sizes: record.task_sizes.clone() });
            }),
            Event::Reply { id, size } => self.amend(&id, |record| record.reply_sizes.push(size)),
            Event::Compressed { id, messages } => {
                self.amend(&id, |record| record.compressed.push(messages));
            }
            Event::Status { id, code, message, echoes } => self.amend(&id, |record| {
                let status = Status::new(code.into(), message);
                let reply_sizes = record.reply_sizes.clone();
                record.answer = Some(Answer { at, status, reply_sizes, echoes });
            }),
        }
    }

    pub fn add_span(&self, id: &str, span: Span) {
        self.amend(id, |record| record.span = Some(span));
    }

    fn amend(&self, id: &str, change: impl FnOnce(&mut Record)) {
        self.entry(id).0.send_modify(change);
    }
}

impl Entry {
    pub async fn started(&self) -> Result<Started> {
        self.wait("the handler did not start", |record| record.started).await
    }

    pub async fn ended(&self) -> Result<Ended> {
        self.wait("the handler did not stop", |record| record.ended.clone()).await
    }

    pub async fn replies(&self, count: usize) -> Result {
        self.wait("a reply did not come", |record| {
            (record.reply_sizes.len() >= count).then_some(())
        })
        .await
    }

    pub async fn compressed(&self, messages: Messages) -> Result {
        let complaint = format!("no compressed {} were seen", messages.as_str());
        self.wait(&complaint, |record| record.compressed.contains(&messages).then_some(())).await
    }

    pub async fn answer(&self) -> Result<Answer> {
        self.wait("the client got no status", |record| record.answer.clone()).await
    }

    pub async fn span(&self) -> Result<Span> {
        self.wait("no span was exported", |record| record.span.clone()).await
    }

    async fn wait<T>(&self, complaint: &str, read: impl Fn(&Record) -> Option<T>) -> Result<T> {
        let mut changes = self.0.subscribe();
        let heard = timeout(PATIENCE, changes.wait_for(|record| read(record).is_some())).await;
        let value = heard.ok().and_then(|record| read(&*record.ok()?));
        value.ok_or_else(|| format!("{complaint} within {PATIENCE:?}").into())
    }
}
