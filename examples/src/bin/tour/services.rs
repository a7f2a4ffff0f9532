//! A gateway and two services. Only the layers, one log line and one `shield` concern deadlines.

use std::{error::Error, time::Duration};

use axum::{
    Router,
    extract::{Query, State},
    http::StatusCode,
    response::IntoResponse,
    routing::post,
};
use serde::Deserialize;
use tokio::{net::TcpListener, time::sleep};
use tonic::{Request, Response, Status, transport::Server};
use tower_deadline::{
    Cancelled, DeadlineLayer, Layer, PropagateDeadline, PropagateDeadlineLayer, shield,
};
use tower_deadline_examples::incoming;
use tower_deadline_proto::shop::{
    Order, Receipt,
    orders_client::OrdersClient,
    orders_server::{Orders, OrdersServer},
    stock_client::StockClient,
    stock_server::{Stock, StockServer},
};
use tracing::{Instrument, info_span, warn};

use crate::traces::{TracedChannel, connect, reflection, request_span};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// Each service stops this much early, so that its caller is still there to hear who ran out of time.
fn deadlines(service: &str) -> DeadlineLayer {
    DeadlineLayer.name(service).reserve(Duration::from_millis(40))
}

pub async fn gateway(listener: TcpListener, orders_url: String) -> Outcome {
    let orders = OrdersClient::new(PropagateDeadlineLayer.layer(connect(orders_url).await?));
    let router = Router::new()
        .route("/checkout", post(checkout))
        .layer(deadlines("gateway").default_timeout(Duration::from_secs(2)))
        .layer(request_span("gateway"))
        .with_state(orders);
    Ok(axum::serve(listener, router).await?)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Basket {
    lookup_ms: u64,
    commit_ms: u64,
}

async fn checkout(
    State(mut orders): State<OrdersClient<PropagateDeadline<TracedChannel>>>,
    Query(Basket { lookup_ms, commit_ms }): Query<Basket>,
) -> axum::response::Response {
    sleep(Duration::from_millis(30)).await;
    let status = match orders.place(Order { lookup_ms, commit_ms }).await {
        Ok(receipt) => {
            return format!("reservation {}\n", receipt.get_ref().reservation).into_response();
        }
        Err(status) => status,
    };
    let Some(cancelled) = Cancelled::find(&status) else {
        return (StatusCode::BAD_GATEWAY, status.message().to_owned()).into_response();
    };
    if let Some(blame) = cancelled.blame() {
        warn!(blamed = blame.service(), "{cancelled}");
    }
    cancelled.into_response()
}

pub async fn orders(listener: TcpListener, stock_url: String) -> Outcome {
    let stock = StockClient::new(PropagateDeadlineLayer.layer(connect(stock_url).await?));
    let mut server = Server::builder().layer(request_span("orders")).layer(deadlines("orders"));
    let router = server.add_service(OrdersServer::new(OrderDesk { stock }));
    Ok(router.add_service(reflection()?).serve_with_incoming(incoming(listener)).await?)
}

struct OrderDesk {
    stock: StockClient<PropagateDeadline<TracedChannel>>,
}

#[tonic::async_trait]
impl Orders for OrderDesk {
    async fn place(&self, request: Request<Order>) -> Result<Response<Receipt>, Status> {
        sleep(Duration::from_millis(30)).await;
        let receipt = self.stock.clone().reserve(request.into_inner()).await?;
        Ok(Response::new(receipt.into_inner()))
    }
}

pub async fn stock(listener: TcpListener) -> Outcome {
    let mut server = Server::builder().layer(request_span("stock")).layer(deadlines("stock"));
    let router = server.add_service(StockServer::new(Warehouse));
    Ok(router.serve_with_incoming(incoming(listener)).await?)
}

struct Warehouse;

#[tonic::async_trait]
impl Stock for Warehouse {
    async fn reserve(&self, request: Request<Order>) -> Result<Response<Receipt>, Status> {
        let Order { lookup_ms, commit_ms } = request.into_inner();
        // A cancellation here just drops the handler, which has changed nothing yet.
        sleep(Duration::from_millis(lookup_ms)).instrument(info_span!("lookup")).await;

        // From here on it must finish, whoever is still listening.
        let commit = sleep(Duration::from_millis(commit_ms)).instrument(info_span!("commit"));
        shield(Duration::from_secs(5), commit).label("commit").await?;
        Ok(Response::new(Receipt { reservation: 1 }))
    }
}
