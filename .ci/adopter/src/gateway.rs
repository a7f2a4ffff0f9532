//! An axum app that uses sqlx, reqwest, hyper and tonic, with an error type of its own.

use std::time::Duration;

use axum::{
    Router,
    body::Body,
    extract::{Path, State},
    response::{IntoResponse, Response},
    routing::get,
};
use http::StatusCode;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use sqlx::PgPool;
use tokio::net::TcpListener;
use tonic::{metadata::MetadataMap, transport::Channel};
use tower::ServiceExt;
use tower_deadline::{DeadlineLayer, Layer, PropagateDeadline, PropagateDeadlineLayer, postgres};
use tower_http::trace::TraceLayer;

use crate::{
    shop::{Order, orders_client::OrdersClient},
    traces::{self, RequestSpan},
};

pub struct Urls {
    pub orders: String,
    pub prices: String,
    pub reviews: String,
}

#[derive(Clone)]
struct App {
    pool: PgPool,
    reqwest: ClientWithMiddleware,
    prices_url: String,
    hyper: PropagateDeadline<Client<HttpConnector, Body>>,
    reviews_url: String,
    orders: OrdersClient<PropagateDeadline<Channel>>,
}

#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error("database: {0}")]
    Database(#[from] postgres::Error),
    #[error("orders: {0}")]
    Orders(#[from] tonic::Status),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        (StatusCode::INTERNAL_SERVER_ERROR, self.to_string()).into_response()
    }
}

async fn checkout(
    State(mut app): State<App>,
    Path(slow): Path<String>,
) -> Result<String, AppError> {
    let query = sqlx::query("SELECT pg_sleep(30) WHERE $1 = 'gateway'").bind(&slow);
    postgres::run(&app.pool, async |db| query.execute(db).await).await?;
    let prices = app.prices(&slow).await?;
    let reviews = app.reviews(&slow).await?;
    let mut order = tonic::Request::new(Order { slow });
    *order.metadata_mut() = MetadataMap::from_headers(traces::context_headers());
    let items = app.orders.place(order).await?.into_inner().items;
    Ok(format!("{items} items, with {prices} and {reviews}"))
}

impl App {
    async fn prices(&self, slow: &str) -> anyhow::Result<String> {
        let request = self.reqwest.get(format!("{}/{slow}", self.prices_url));
        let response = request.headers(traces::context_headers()).send().await?;
        Ok(response.error_for_status()?.text().await?)
    }

    async fn reviews(&self, slow: &str) -> anyhow::Result<String> {
        let request =
            http::Request::get(format!("{}/{slow}", self.reviews_url)).body(Body::empty())?;
        let response = self
            .hyper
            .clone()
            .oneshot(traces::with_context(request))
            .await
            .map_err(anyhow::Error::from_boxed)?;
        anyhow::ensure!(response.status().is_success(), "reviews: {}", response.status());
        let body = axum::body::to_bytes(Body::new(response.into_body()), 1024).await?;
        Ok(String::from_utf8(body.into())?)
    }
}

pub async fn serve(listener: TcpListener, urls: Urls, pool: PgPool) -> anyhow::Result<()> {
    let channel = Channel::from_shared(urls.orders)?.connect().await?;
    let app = App {
        pool,
        reqwest: ClientBuilder::new(reqwest::Client::new()).with(PropagateDeadlineLayer).build(),
        prices_url: urls.prices,
        hyper: PropagateDeadlineLayer.layer(Client::builder(TokioExecutor::new()).build_http()),
        reviews_url: urls.reviews,
        orders: OrdersClient::new(PropagateDeadlineLayer.layer(channel)),
    };
    let router = Router::new()
        .route("/checkout/{slow}", get(checkout))
        .layer(DeadlineLayer.default_timeout(Duration::from_secs(10)))
        .layer(TraceLayer::new_for_http().make_span_with(RequestSpan("gateway")))
        .with_state(app);
    Ok(axum::serve(listener, router).await?)
}
