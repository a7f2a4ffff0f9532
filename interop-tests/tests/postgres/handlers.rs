//! `?` in a tonic handler and in an axum handler.

use axum::{Router, body::Body, extract::State, routing::post};
use http::StatusCode;
use http_body_util::BodyExt;
use sqlx::{AssertSqlSafe, Executor, PgPool};
use tokio::net::TcpListener;
use tonic::{
    Code, Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::ServiceExt;
use tower_deadline::{Cancelled, Cause, DeadlineLayer, postgres, with_deadline};
use tower_deadline_proto::shop::{
    Order, Receipt,
    stock_client::StockClient,
    stock_server::{Stock, StockServer},
};

use crate::{
    database::{Database, INSERT, SLEEP, ms},
    relay::Fate,
    setup::Setup,
};

struct Shelf(PgPool);

#[tonic::async_trait]
impl Stock for Shelf {
    async fn reserve(&self, order: Request<Order>) -> Result<Response<Receipt>, Status> {
        // Closures that borrow must leave the handler's future `Send`.
        let (order, unit) = (order.get_ref(), "ms".to_owned());
        let sleep = |millis: u64| {
            sqlx::query("SELECT pg_sleep_for(($1 || $2)::interval)").bind(millis as i64).bind(&unit)
        };
        postgres::run(&self.0, async |db| sleep(order.lookup_ms).execute(db).await).await?;
        let mut tx = postgres::begin(&self.0).await?;
        tx.run(async |db| sleep(order.commit_ms).execute(db).await).await?;
        tx.commit().await?;
        Ok(Response::new(Receipt { reservation: 1 }))
    }
}

async fn serve_stock(db: &Database) -> StockClient<Channel> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let server = Server::builder()
        .layer(DeadlineLayer)
        .add_service(StockServer::new(Shelf(db.pool.clone())));
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    StockClient::connect(address).await.unwrap()
}

const SLOW_ORDER: Order = Order { lookup_ms: 30_000, commit_ms: 0 };

async fn a_grpc_callers_disconnect_stops_the_statement(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut stock = serve_stock(&db).await;
    assert_eq!(stock.reserve(Order::default()).await.unwrap().get_ref().reservation, 1);
    tokio::select! {
        reply = stock.reserve(SLOW_ORDER) => panic!("ended: {reply:?}"),
        () = db.wait_for_sleepers(1) => {}
    }
    db.wait_for_sleepers(0).await;
    db.assert_clean().await;
}

async fn each_error_has_its_grpc_status(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let shelf = Shelf(db.pool.clone());
    let status = async |order| shelf.reserve(Request::new(order)).await.unwrap_err();
    assert_eq!(with_deadline(ms(100), status(SLOW_ORDER)).await.code(), Code::DeadlineExceeded);
    db.assert_clean().await;

    let out_of_range = status(Order { lookup_ms: i64::MAX as u64, commit_ms: 0 }).await;
    assert_eq!(out_of_range.code(), Code::Internal);
    assert_eq!(out_of_range.message(), "the database call failed");

    let commit = db.relay.hold("COMMIT");
    let lose_answer = async { commit.await.release(Fate::Unanswered) };
    assert_eq!(tokio::join!(status(Order::default()), lose_answer).0.code(), Code::Unknown);

    db.pool.close().await;
    assert_eq!(status(Order::default()).await.code(), Code::Unavailable);
}

async fn each_error_has_its_http_status(setup: Setup) {
    async fn handler(State(pool): State<PgPool>, sql: String) -> Result<(), postgres::Error> {
        postgres::run(&pool, async |db| db.execute(AssertSqlSafe(&*sql)).await).await?;
        Ok(())
    }
    let db = Database::start(setup, 1).await;
    let app = Router::new().route("/", post(handler)).with_state(db.pool.clone());
    let call = async |sql: &'static str| {
        let request = http::Request::post("/").body(Body::from(sql)).unwrap();
        let (head, body) = app.clone().oneshot(request).await.unwrap().into_parts();
        (head.status, body.collect().await.unwrap().to_bytes())
    };
    assert_eq!(call("SELECT").await.0, StatusCode::OK);
    assert_eq!(with_deadline(ms(100), call(SLEEP)).await.0, StatusCode::GATEWAY_TIMEOUT);
    assert_eq!(
        call("SELECT 'a secret'::int").await,
        (StatusCode::INTERNAL_SERVER_ERROR, "the database call failed\n".into())
    );
    db.assert_clean().await;
    db.pool.close().await;
    assert_eq!(call("SELECT").await.0, StatusCode::SERVICE_UNAVAILABLE);
}

async fn an_app_that_maps_sqlx_errors_itself_keeps_its_422_and_gains_a_504(setup: Setup) {
    async fn handler(State(pool): State<postgres::Pool>, sql: String) -> StatusCode {
        match pool.execute(AssertSqlSafe(sql)).await {
            Ok(_) => StatusCode::OK,
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Err(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
    let db = Database::start_with(setup, 1, "ALTER TABLE marks ADD UNIQUE (id)").await;
    let app = Router::new().route("/", post(handler)).layer(DeadlineLayer);
    let app = app.with_state(db.ours.clone().unwrap());
    for (sql, budget, status) in [(INSERT, "20S", 200), (INSERT, "20S", 422), (SLEEP, "100m", 504)]
    {
        let request = http::Request::post("/").header("grpc-timeout", budget);
        let reply = app.clone().oneshot(request.body(Body::from(sql)).unwrap()).await.unwrap();
        assert_eq!(reply.status(), status);
    }
    db.assert_settles_with(1).await;
}

async fn a_pools_cancellation_becomes_deadline_exceeded(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let error = with_deadline(ms(100), db.ours.as_ref().unwrap().execute(SLEEP)).await.unwrap_err();
    assert_eq!(Cancelled::find(&error).unwrap().cause(), Cause::DEADLINE);
    assert_eq!(Status::from(postgres::Error::from(error)).code(), Code::DeadlineExceeded);
}

on_each_route! {
    [Closures]
    a_grpc_callers_disconnect_stops_the_statement,
    each_error_has_its_grpc_status,
    each_error_has_its_http_status,
}

on_each_route! {
    [Pool]
    an_app_that_maps_sqlx_errors_itself_keeps_its_422_and_gains_a_504,
    a_pools_cancellation_becomes_deadline_exceeded,
}
