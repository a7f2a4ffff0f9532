//! An axum service whose handler knows nothing of deadlines.

use std::time::Duration;

use axum::{Router, extract::Path, routing::get};
use tokio::net::TcpListener;
use tower_deadline::DeadlineLayer;
use tower_http::trace::TraceLayer;

use crate::traces::RequestSpan;

pub async fn serve(listener: TcpListener, name: &'static str) -> anyhow::Result<()> {
    let answer = async move |Path(slow): Path<String>| {
        if slow == name {
            tokio::time::sleep(Duration::from_secs(30)).await;
        }
        name
    };
    let router = Router::new()
        .route("/{slow}", get(answer))
        .layer(DeadlineLayer)
        .layer(TraceLayer::new_for_http().make_span_with(RequestSpan(name)));
    Ok(axum::serve(listener, router).await?)
}
