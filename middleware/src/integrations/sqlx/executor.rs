//! sqlx's `Executor` and `Acquire`, for the pool, its connections and its transactions.

use std::pin::pin;

use async_stream::try_stream;
use futures_util::{TryStreamExt, future::BoxFuture, stream::BoxStream};
use sqlx::{
    Acquire, Describe, Either, Execute, Executor, PgConnection, PgPool, PgTransaction, Postgres,
    SqlStr,
    postgres::{PgQueryResult, PgRow, PgStatement, PgTypeInfo},
};

use super::{Connection, Pool, PoolTransaction, wait::before_start};

type Steps<'e> = BoxStream<'e, sqlx::Result<Either<PgQueryResult, PgRow>>>;
type Reply<'e, T> = BoxFuture<'e, sqlx::Result<T>>;

impl<'p> Executor<'p> for &'_ Pool {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E: Execute<'q, Postgres> + 'q>(self, query: E) -> Steps<'e> {
        let pool = self.clone();
        Box::pin(try_stream! {
            // The connection is dropped before an error is yielded, so that its statement stops.
            let end = {
                let mut connection = Connection::take_for_statement(&pool).await?;
                let mut steps = pin!(connection.stream(query));
                loop {
                    match steps.try_next().await {
                        Ok(Some(step)) => yield step,
                        end => break end,
                    }
                }
            };
            end?;
        })
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> Reply<'e, Option<PgRow>>
    where
        E: Execute<'q, Postgres> + 'q,
    {
        let pool = self.clone();
        Box::pin(
            async move { Connection::take_for_statement(&pool).await?.fetch_optional(query).await },
        )
    }

    fn prepare_with<'e>(self, sql: SqlStr, types: &'e [PgTypeInfo]) -> Reply<'e, PgStatement>
    where
        'p: 'e,
    {
        let pool = self.clone();
        Box::pin(async move {
            Connection::take_for_statement(&pool).await?.prepare_with(sql, types).await
        })
    }

    fn describe<'e>(self, sql: SqlStr) -> Reply<'e, Describe<Postgres>> {
        let pool = self.clone();
        Box::pin(async move { Connection::take_for_statement(&pool).await?.describe(sql).await })
    }
}

impl<'p> Acquire<'p> for &'_ Pool {
    type Database = Postgres;
    type Connection = Connection;

    fn acquire(self) -> Reply<'p, Connection> {
        let pool = self.clone();
        Box::pin(async move { Ok(*Pool::acquire(&pool).await?) })
    }

    fn begin(self) -> Reply<'p, PgTransaction<'p>> {
        let pool = PgPool::clone(self);
        Box::pin(before_start(async move { pool.begin().await }))
    }
}

/// Implements both traits for a mutable reference to each type, which coerces to a `Connection`.
macro_rules! on_a_connection {
    ($($holder:ty),*) => {$(
        impl<'c> Executor<'c> for &'c mut $holder {
            type Database = Postgres;

            fn fetch_many<'e, 'q: 'e, E: Execute<'q, Postgres> + 'q>(self, query: E) -> Steps<'e>
            where
                'c: 'e,
            {
                Box::pin(Connection::stream(self, query))
            }

            fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> Reply<'e, Option<PgRow>>
            where
                'c: 'e,
                E: Execute<'q, Postgres> + 'q,
            {
                Box::pin(Connection::call(self, move |db| db.fetch_optional(query)))
            }

            fn prepare_with<'e>(
                self,
                sql: SqlStr,
                types: &'e [PgTypeInfo],
            ) -> Reply<'e, PgStatement>
            where
                'c: 'e,
            {
                Box::pin(Connection::call(self, move |db| db.prepare_with(sql, types)))
            }

            fn describe<'e>(self, sql: SqlStr) -> Reply<'e, Describe<Postgres>>
            where
                'c: 'e,
            {
                Box::pin(Connection::call(self, move |db| db.describe(sql)))
            }
        }

        impl<'c> Acquire<'c> for &'c mut $holder {
            type Database = Postgres;
            type Connection = &'c mut PgConnection;

            fn acquire(self) -> Reply<'c, &'c mut PgConnection> {
                Box::pin(Connection::exposed(self).call(|db| Box::pin(async move { Ok(db) })))
            }

            fn begin(self) -> Reply<'c, PgTransaction<'c>> {
                Box::pin(Connection::exposed(self).call(Acquire::begin))
            }
        }
    )*};
}

on_a_connection!(Connection, Box<Connection>, PoolTransaction);
