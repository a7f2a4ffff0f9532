//! A tonic service that runs a transaction.

use sqlx::PgPool;
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};
use tower_deadline::{DeadlineLayer, postgres};
use tower_http::trace::TraceLayer;

use crate::{
    shop::{Count, Order, stock_server},
    traces::RequestSpan,
};

struct Stock {
    pool: PgPool,
}

#[tonic::async_trait]
impl stock_server::Stock for Stock {
    async fn reserve(&self, request: Request<Order>) -> Result<Response<Count>, Status> {
        let order = request.into_inner();
        let mut tx = postgres::begin(&self.pool).await?;
        let items = tx
            .run(async |db| {
                sqlx::query("SELECT pg_sleep(30) WHERE $1 = 'stock'")
                    .bind(&order.slow)
                    .execute(&mut *db)
                    .await?;
                sqlx::query_scalar("SELECT 3::int8").fetch_one(db).await
            })
            .await?;
        tx.commit().await?;
        Ok(Response::new(Count { items }))
    }
}

pub async fn serve(listener: TcpListener, pool: PgPool) -> anyhow::Result<()> {
    Server::builder()
        .layer(TraceLayer::new_for_grpc().make_span_with(RequestSpan("stock")))
        .layer(DeadlineLayer)
        .add_service(stock_server::StockServer::new(Stock { pool }))
        .serve_with_incoming(TcpIncoming::from(listener))
        .await?;
    Ok(())
}
