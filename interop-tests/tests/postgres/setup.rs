//! The ways to reach the server, and one way to call either interface.

use sqlx::{Execute, Executor, PgConnection, Postgres};
use tower_deadline::{
    postgres::{Error, PoolTransaction, Transaction},
    until_cancelled,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Direct,
    PgBouncer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interface {
    /// `postgres::Pool`.
    Pool,
    /// `postgres::run` and `postgres::begin`, on a `PgPool`.
    Closures,
    /// `tokio_postgres::Guard`, on a deadpool-postgres pool.
    Guard,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub route: Route,
    pub interface: Interface,
    pub has_tls: bool,
}

impl Setup {
    pub fn new(route: Route, interface: Interface) -> Self {
        Self { route, interface, has_tls: false }
    }
}

/// Makes tests of `async fn(Setup)`s: one on each route, for each interface in the brackets.
macro_rules! on_each_route {
    (@case $flavor:tt $case:ident [$($interface:ident),+]) => {
        #[allow(non_snake_case)]
        mod $case {$(
            mod $interface {
                on_each_route!(@test $flavor $case $interface Direct);
                on_each_route!(@test $flavor $case $interface PgBouncer);
            }
        )+}
    };
    (@test $flavor:tt $case:ident $interface:ident $route:ident) => {
        #[tokio::test(flavor = $flavor)]
        #[ignore = "needs PostgreSQL: run interop-tests/postgres"]
        async fn $route() {
            use $crate::setup::{Interface, Route, Setup};
            super::super::$case(Setup::new(Route::$route, Interface::$interface)).await;
            if (Route::$route, Interface::$interface) == (Route::PgBouncer, Interface::Guard) {
                // PgBouncer 1.18 crashes if the runtime ends while it forwards a cancel request.
                tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            }
        }
    };
    ($interfaces:tt $($case:ident),+ $(,)?) => {
        $(on_each_route!(@case "current_thread" $case $interfaces);)+
    };
}

/// A transaction of either interface.
#[derive(Debug)]
pub enum Tx {
    Pool(PoolTransaction),
    Closures(Transaction),
}

impl Tx {
    pub async fn execute<'q>(&mut self, sql: impl Execute<'q, Postgres> + 'q) -> Result<(), Error> {
        match self {
            Self::Pool(tx) => tx.execute(sql).await?,
            Self::Closures(tx) => tx.run(async |db| db.execute(sql).await).await?,
        };
        Ok(())
    }

    /// Runs `work` on the plain `PgConnection`.
    pub async fn raw<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T, Error> {
        match self {
            Self::Pool(tx) => {
                let db = sqlx::Acquire::acquire(tx).await?;
                Ok(until_cancelled(work(db)).await??)
            }
            Self::Closures(tx) => tx.run(work).await,
        }
    }

    pub async fn commit(self) -> Result<(), Error> {
        match self {
            Self::Pool(tx) => Ok(tx.commit().await?),
            Self::Closures(tx) => tx.commit().await,
        }
    }

    pub async fn rollback(self) -> Result<(), Error> {
        match self {
            Self::Pool(tx) => Ok(tx.rollback().await?),
            Self::Closures(tx) => tx.rollback().await,
        }
    }
}
