//! Which server process a connection has. sqlx keeps the protocol's cancel key private.

use std::{collections::HashMap, sync::Mutex};

use sqlx::{Connection, Executor, PgConnection, Row, SqlSafeStr, Statement, postgres::PgStatement};

use super::server::{IS_DIRECT, allow_refusal};
use crate::lock::lock;

const SERVER_START: &str = "(extract(epoch FROM pg_postmaster_start_time()) * 1e6)::int8";
const LOCK_COUNT: &str = "(SELECT count(*) FROM pg_lock_status() WHERE locktype = 'advisory' AND pid = pg_backend_pid())";

#[derive(Clone, Copy, Debug)]
pub(super) struct Backend {
    pid: i32,
    /// The server's times, in microseconds. They exclude another replica, and a reused `pid`.
    server_start: i64,
    identified_at: i64,
    /// The advisory locks that the session had then, such as those of `after_connect`.
    lock_count: i64,
}

impl Backend {
    async fn query(connection: &mut PgConnection) -> sqlx::Result<Self> {
        let now = "(extract(epoch FROM clock_timestamp()) * 1e6)::int8";
        // A pooler may have been put in front since the probe. With no row, there is no backend.
        let sql = format!(
            "SELECT pg_backend_pid(), {SERVER_START}, {now}, {LOCK_COUNT} WHERE {IS_DIRECT}"
        );
        let row = connection.fetch_one(sqlx::AssertSqlSafe(sql)).await?;
        Ok(Self {
            pid: row.try_get(0)?,
            server_start: row.try_get(1)?,
            identified_at: row.try_get(2)?,
            lock_count: row.try_get(3)?,
        })
    }

    /// A condition that holds once a cancelled borrower has no advisory lock left.
    ///
    /// A signal may have aborted its unlock. If the session has locks of its own, none is released,
    /// and a false condition closes the connection.
    pub(super) fn build_unlock_condition(&self) -> String {
        match self.lock_count {
            0 => "pg_advisory_unlock_all() IS NOT NULL".into(),
            lock_count => format!("{LOCK_COUNT} <= {lock_count}"),
        }
    }

    /// A query that applies `function` to this backend, unless it is committing.
    ///
    /// A signal would end the wait for a standby, and so reveal a write that is not replicated.
    pub(super) fn build_signal_query(&self, function: &str) -> String {
        let Self { pid, server_start, identified_at, .. } = self;
        format!(
            "SELECT {function}(pid)::int::int8 FROM pg_stat_get_activity({pid}) \
             WHERE {SERVER_START} = {server_start} \
             AND extract(epoch FROM backend_start) * 1e6 <= {identified_at} \
             AND wait_event IS DISTINCT FROM 'SyncRep' \
             AND NOT (state = 'active' AND query ~* '^[[:space:]]*(commit|end)')"
        )
    }
}

/// A prepared statement that identifies `connection`, or `None` if it has no statement cache.
///
/// sqlx has no other state for each connection. A cached statement costs no round trip, and its
/// columns keep their address for as long as a clone of it exists.
pub(super) async fn get_marker(connection: &mut PgConnection) -> sqlx::Result<Option<PgStatement>> {
    let marker = connection.prepare("SELECT 1 AS tower_deadline".into_sql_str()).await?;
    Ok((connection.cached_statements_size() > 0).then_some(marker))
}

/// The backends of a pool's connections, by the address of each one's marker.
#[derive(Default)]
pub(super) struct Backends(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_address: HashMap<usize, Entry>,
    lookup_count: u64,
}

struct Entry {
    _marker: PgStatement,
    backend: Option<Backend>,
    last_lookup: u64,
}

impl Backends {
    /// Takes two round trips on a new connection, and none later. Keeps `capacity` entries.
    pub(super) async fn identify(
        &self,
        connection: &mut PgConnection,
        capacity: usize,
    ) -> sqlx::Result<Option<Backend>> {
        let Some(marker) = allow_refusal(get_marker(connection).await)?.flatten() else {
            return Ok(None);
        };
        let address = marker.columns().as_ptr().addr();
        if let Some(backend) = lock(&self.0).get_backend(address) {
            return Ok(backend);
        }
        let backend = allow_refusal(Backend::query(connection).await)?;
        let mut entries = lock(&self.0);
        if entries.by_address.len() >= capacity {
            entries.evict_oldest();
        }
        let last_lookup = entries.lookup_count;
        entries.by_address.insert(address, Entry { _marker: marker, backend, last_lookup });
        Ok(backend)
    }
}

impl Entries {
    fn get_backend(&mut self, address: usize) -> Option<Option<Backend>> {
        self.lookup_count += 1;
        let entry = self.by_address.get_mut(&address)?;
        entry.last_lookup = self.lookup_count;
        Some(entry.backend)
    }

    fn evict_oldest(&mut self) {
        let oldest = self.by_address.iter().min_by_key(|(_, entry)| entry.last_lookup);
        if let Some((&address, _)) = oldest {
            self.by_address.remove(&address);
        }
    }
}
