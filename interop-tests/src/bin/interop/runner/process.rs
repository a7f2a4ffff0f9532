//! A running driver. Dropping it kills the process.

use std::{
    collections::HashMap,
    net::SocketAddr,
    process::Stdio,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, Command},
    sync::Mutex,
    time::{Instant, timeout},
};
use tonic::{Code, Status};

use super::{
    journal::{Entry, Journal, PATIENCE},
    kind::Kind,
};
use crate::{
    Result,
    protocol::{CALL_ID, Call, Event, Order},
};

const STARTUP_LIMIT: Duration = Duration::from_secs(60);

pub struct Peer {
    pub kind: Kind,
    port: Option<u16>,
    journal: Journal,
    orders: Mutex<ChildStdin>,
    process: Child,
}

/// A call that has been ordered.
pub struct Placed {
    pub id: String,
    pub at: Instant,
    pub entry: Entry,
}

impl Peer {
    pub async fn start(kind: Kind, mut command: Command, journal: Journal) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn()?;
        let orders = Mutex::new(process.stdin.take().expect("piped"));
        let mut lines = BufReader::new(process.stdout.take().expect("piped")).lines();

        let first = timeout(STARTUP_LIMIT, lines.next_line()).await??.ok_or("it exited")?;
        let Event::Listening { port } = serde_json::from_str(&first)? else {
            return Err(format!("it began with {first}").into());
        };
        let events = journal.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                match serde_json::from_str(&line) {
                    Ok(event) => events.add_event(event),
                    Err(error) => eprintln!("{kind} wrote {line}: {error}"),
                }
            }
        });
        Ok(Self { kind, port, journal, orders, process })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(([127, 0, 0, 1], self.port.ok_or("this peer is only a client")?).into())
    }

    pub async fn call(
        &self,
        target: SocketAddr,
        call: Call,
        metadata: &[(&str, String)],
    ) -> Result<Placed> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed).to_string();
        let mut metadata: HashMap<_, _> =
            metadata.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        metadata.insert(CALL_ID.to_owned(), id.clone());

        let placed = Placed { id: id.clone(), at: Instant::now(), entry: self.journal.entry(&id) };
        self.send(Order::Call { id, target, metadata, call }).await?;
        Ok(placed)
    }

    pub async fn cancel(&self, call: &Placed) -> Result {
        self.send(Order::Cancel { id: call.id.clone() }).await
    }

    /// Opens the connection with a call that has no deadline.
    pub async fn warm_up(&self, target: SocketAddr) -> Result {
        let answer = self.call(target, Call::default(), &[]).await?.entry.answer().await;
        let status = answer.map_or_else(Status::from_error, |answer| answer.status);
        ensure!(status.code() == Code::Ok, "{}'s first call failed: {status}", self.kind);
        Ok(())
    }

    /// Ends the driver's input, on which it flushes its telemetry and exits.
    pub async fn stop(mut self) -> Result {
        drop(self.orders);
        let exit = timeout(PATIENCE, self.process.wait()).await??;
        ensure!(exit.success(), "{} ended with {exit}", self.kind);
        Ok(())
    }

    async fn send(&self, order: Order) -> Result {
        let line = serde_json::to_string(&order)? + "\n";
        let mut orders = self.orders.lock().await;
        Ok(timeout(PATIENCE, orders.write_all(line.as_bytes())).await??)
    }
}
