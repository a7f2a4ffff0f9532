//! One process of every kind, all reporting to one journal.

use std::{collections::HashMap, path::PathBuf};

use super::{collector::Collector, journal::Journal, kind::Kind, process::Peer};
use crate::Result;

pub struct Fleet {
    pub built: PathBuf,
    pub journal: Journal,
    peers: HashMap<Kind, Peer>,
}

impl Fleet {
    pub async fn start(built: PathBuf) -> Result<Self> {
        let mut fleet = Self { built, journal: Journal::default(), peers: HashMap::new() };
        for kind in Kind::CLIENTS {
            let peer = fleet.start_peer(kind, None).await?;
            fleet.peers.insert(kind, peer);
        }
        Ok(fleet)
    }

    pub fn peer(&self, kind: Kind) -> &Peer {
        &self.peers[&kind]
    }

    /// Starts a further layered server, with an OTLP receiver that hears from it alone.
    pub async fn start_observed_server(&self) -> Result<(Peer, Collector)> {
        let collector = Collector::start(self.journal.clone())?;
        Ok((self.start_peer(Kind::Layers, Some(&collector)).await?, collector))
    }

    pub async fn stop(self) -> Result {
        for peer in self.peers.into_values() {
            peer.stop().await?;
        }
        Ok(())
    }

    async fn start_peer(&self, kind: Kind, collector: Option<&Collector>) -> Result<Peer> {
        let mut command = kind.command(&self.built)?;
        command.args(collector.map(|collector| format!("--otlp={}", collector.address)));
        let started = Peer::start(kind, command, self.journal.clone()).await;
        started.map_err(|error| format!("{kind} did not start: {error}").into())
    }
}
