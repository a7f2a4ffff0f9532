//! Which ways of stopping a statement a pool's server allows. It is probed once.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, Row};

use super::backend::get_marker;

/// The socket check that a transaction sets for itself where its backend cannot be signalled.
pub(super) const LOCAL_CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// sqlx sends `DateStyle` in its startup message. A pooler applies it with SET instead.
pub(super) const IS_DIRECT: &str =
    "EXISTS (SELECT FROM pg_settings WHERE name = 'DateStyle' AND source = 'client')";

/// The default allows no way, which leaves every statement to run as with bare sqlx.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Server {
    /// Whether each connection keeps one backend, which can be identified.
    pub(super) can_signal: bool,
    /// The user's `client_connection_check_interval`, if it stops a statement within a second.
    pub(super) check_interval: Option<Duration>,
    /// Whether a transaction may set [`LOCAL_CHECK_INTERVAL`].
    pub(super) can_set_check: bool,
}

impl Server {
    pub(super) async fn probe(connection: &mut PgConnection) -> sqlx::Result<Self> {
        Ok(allow_refusal(Self::read_settings(connection).await)?.unwrap_or_default())
    }

    async fn read_settings(connection: &mut PgConnection) -> sqlx::Result<Self> {
        let settings = format!(
            "SELECT {IS_DIRECT}, \
             (SELECT setting::int8 FROM pg_settings WHERE name = 'client_connection_check_interval'), \
             current_setting('log_lock_waits')::bool"
        );
        let row = connection.fetch_one(AssertSqlSafe(settings)).await?;
        let (is_direct, logs_lock_waits): (bool, bool) = (row.try_get(0)?, row.try_get(2)?);
        let interval_ms: Option<i64> = row.try_get(1)?;

        let can_signal = is_direct && get_marker(connection).await?.is_some();
        let check_interval = interval_ms
            .filter(|millis| (1..=1000).contains(millis))
            .map(|millis| Duration::from_millis(millis.unsigned_abs()));
        // Each check would log a lock wait again. A server on Windows refuses the setting.
        let can_set_check = !can_signal
            && interval_ms == Some(0)
            && !logs_lock_waits
            && allow_refusal(connection.begin_with(add_local_check("BEGIN")).await)?.is_some();
        // This reads the replies to the transaction's rollback, and to its refusal.
        connection.flush().await?;
        Ok(Self { can_signal, check_interval, can_set_check })
    }
}

/// Appends [`LOCAL_CHECK_INTERVAL`] to `begin`. The line break ends any comment in it.
pub(super) fn add_local_check(begin: &str) -> AssertSqlSafe<String> {
    let millis = LOCAL_CHECK_INTERVAL.as_millis();
    AssertSqlSafe(format!("{begin}\n; SET LOCAL client_connection_check_interval = {millis}"))
}

/// Turns the server's error into `None`, so that no query of ours fails a call that sqlx would run.
pub(super) fn allow_refusal<T>(result: sqlx::Result<T>) -> sqlx::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error @ sqlx::Error::Io(_)) => Err(error),
        Err(_) => Ok(None),
    }
}
