//! A tonic service that calls another from a task, through a stack of layers.

use std::time::Duration;

use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status,
    body::Body,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{ServiceBuilder, limit::ConcurrencyLimit, util::MapRequest};
use tower_deadline::{DeadlineLayer, PropagateDeadline, PropagateDeadlineLayer};
use tower_http::trace::TraceLayer;

use crate::{
    shop::{Count, Order, orders_server, stock_client::StockClient},
    traces::{self, RequestSpan},
};

type AddContext = fn(http::Request<Body>) -> http::Request<Body>;

struct Orders {
    stock: StockClient<PropagateDeadline<ConcurrencyLimit<MapRequest<Channel, AddContext>>>>,
}

#[tonic::async_trait]
impl orders_server::Orders for Orders {
    async fn place(&self, request: Request<Order>) -> Result<Response<Count>, Status> {
        let order = request.into_inner();
        if order.slow == "orders" {
            tokio::time::sleep(Duration::from_secs(30)).await;
        }
        let mut stock = self.stock.clone();
        let reserve = async move { stock.reserve(order).await };
        tower_deadline::spawn(reserve).await.expect("the task does not panic")?
    }
}

pub async fn serve(listener: TcpListener, stock: String) -> anyhow::Result<()> {
    let channel = ServiceBuilder::new()
        .layer(PropagateDeadlineLayer)
        .concurrency_limit(8)
        .map_request(traces::with_context as AddContext)
        .service(Channel::from_shared(stock)?.connect().await?);
    Server::builder()
        .layer(TraceLayer::new_for_grpc().make_span_with(RequestSpan("orders")))
        .layer(DeadlineLayer)
        .add_service(orders_server::OrdersServer::new(Orders { stock: StockClient::new(channel) }))
        .serve_with_incoming(TcpIncoming::from(listener))
        .await?;
    Ok(())
}
