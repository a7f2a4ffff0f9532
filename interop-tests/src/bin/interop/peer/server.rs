//! Serves Probe on one port: over gRPC, and with the layers also over gRPC-Web and Connect.

use axum::middleware::from_fn;
use http::Request;
use tonic::{
    body::Body,
    codec::CompressionEncoding::Gzip,
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tonic_web::GrpcWebLayer;
use tower::{Layer, layer::layer_fn, steer::Steer};
use tower_deadline::DeadlineLayer;
use tower_deadline_proto::probe::probe_server::ProbeServer;
use tower_http::trace::TraceLayer;

use super::{client::Client, compression, connect, handlers::Handlers, metadata};
use crate::{
    Result,
    protocol::{CALL_ID, CAPPED, SERVER_LIMIT},
};

/// Returns the port.
pub fn start(layers: bool, onward: Client) -> Result<u16> {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    let port = incoming.local_addr()?.port();
    let probe = ProbeServer::new(Handlers { onward }).accept_compressed(Gzip).send_compressed(Gzip);
    let grpc = Routes::new(probe)
        .into_axum_router()
        .layer(from_fn(metadata::echo))
        .layer(from_fn(compression::on_request));
    if !layers {
        tokio::spawn(Server::builder().add_routes(grpc.into()).serve_with_incoming(incoming));
        return Ok(port);
    }

    // With no failure event of tower-http's, only the deadline layer can mark a span as an error.
    let trace = TraceLayer::new_for_grpc().make_span_with(call_span).on_failure(());
    let deadlines = layer_fn(|routes: Routes| {
        let plain = DeadlineLayer.layer(routes.clone());
        let capped = DeadlineLayer.max_timeout(SERVER_LIMIT).layer(routes);
        Steer::new([plain, capped], |request: &Request<Body>, _: &[_]| {
            usize::from(request.headers().contains_key(CAPPED))
        })
    });
    // The translations sit inside the deadline layer, so that it meets each protocol's own framing.
    let protocols = grpc.layer(GrpcWebLayer::new()).layer(from_fn(connect::translate));
    let mut server = Server::builder().accept_http1(true).layer(trace).layer(deadlines);
    tokio::spawn(server.add_routes(protocols.into()).serve_with_incoming(incoming));
    Ok(port)
}

fn call_span(request: &Request<Body>) -> tracing::Span {
    let id = request.headers().get(CALL_ID).and_then(|id| id.to_str().ok());
    tracing::info_span!("call", { CALL_ID } = id)
}
