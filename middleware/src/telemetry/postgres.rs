//! The events of the `sqlx` and `tokio-postgres` features.

use super::event::event;

/// A connection was closed, to stop its statement or because it was not known to be clean.
pub(crate) fn connection_closed() {
    event!(INFO, "postgres.connection_closed");
}

/// A pool's backends cannot be signalled, and do not notice a closed socket during a statement.
#[cfg(feature = "sqlx")]
pub(crate) fn socket_not_watched() {
    event!(
        WARN,
        "postgres.socket_not_watched",
        advice = "statements outside a transaction run on after a cancellation; behind a pooler, \
                  run `ALTER ROLE <yours> SET client_connection_check_interval = 200`"
    );
}

/// The extra connection that stops statements could not be opened, or failed.
pub(crate) fn cancel_failed(error: &(dyn std::error::Error + 'static)) {
    event!(WARN, "postgres.cancel_failed", error);
}

/// An error became a reply that leaves out its details.
#[cfg(all(feature = "sqlx", any(feature = "axum", feature = "tonic")))]
pub(crate) fn failed(error: &(dyn std::error::Error + 'static)) {
    event!(ERROR, "postgres.failed", error);
}
