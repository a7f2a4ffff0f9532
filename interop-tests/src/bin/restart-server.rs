//! The replica that the `restart` test restarts: a tonic server, set up as in the guide.
//!
//! It prints `began ID` and `ended ID` for each call. With `--baseline` it uses no part of the library.

use std::net::SocketAddr;

use clap::Parser;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use tonic::{
    Request, Response, Status, Streaming,
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{ServingStatus, server::health_reporter};
use tower::BoxError;
use tower_deadline::{
    DeadlineLayer, shield,
    shutdown::{LingeringListener, Shutdown},
};
use tower_deadline_interop::ms;
use tower_deadline_proto::{
    probe::{
        Reply, Task,
        probe_server::{Probe, ProbeServer},
    },
    shop::{
        Order, Receipt,
        stock_server::{Stock, StockServer},
    },
};

#[derive(Clone, Copy, Parser)]
struct Replica {
    address: SocketAddr,
    #[arg(long)]
    baseline: bool,
}

/// Logs the start of a call, and returns a future that logs its end after `duration_ms`.
fn start_work<T>(request: &Request<T>, duration_ms: u64) -> impl Future<Output = ()> + use<T> {
    let id = request.metadata().get("call-id").and_then(|id| id.to_str().ok());
    let id = id.expect("every call has a call-id").to_owned();
    println!("began {id}");
    async move {
        sleep(ms(duration_ms)).await;
        println!("ended {id}");
    }
}

#[tonic::async_trait]
impl Stock for Replica {
    async fn reserve(&self, request: Request<Order>) -> Result<Response<Receipt>, Status> {
        let commit = start_work(&request, request.get_ref().commit_ms);
        match self.baseline {
            true => tokio::spawn(commit).await.expect("the commit does not panic"),
            false => shield(ms(5000), commit).await?,
        }
        Ok(Response::new(Receipt::default()))
    }
}

type Replies = BoxStream<'static, Result<Reply, Status>>;

#[tonic::async_trait]
impl Probe for Replica {
    type DownloadStream = Replies;
    type ChatStream = Replies;

    async fn unary(&self, request: Request<Task>) -> Result<Response<Reply>, Status> {
        start_work(&request, request.get_ref().wait_ms).await;
        Ok(Response::new(Reply::default()))
    }

    /// Sends one reply at once, and another after `wait_ms`.
    async fn download(&self, request: Request<Task>) -> Result<Response<Replies>, Status> {
        let work = stream::once(start_work(&request, request.get_ref().wait_ms));
        Ok(Response::new(stream::iter([()]).chain(work).map(|()| Ok(Reply::default())).boxed()))
    }

    async fn upload(&self, _: Request<Streaming<Task>>) -> Result<Response<Reply>, Status> {
        Err(Status::unimplemented("Upload is not served"))
    }

    async fn chat(&self, _: Request<Streaming<Task>>) -> Result<Response<Replies>, Status> {
        Err(Status::unimplemented("Chat is not served"))
    }
}

async fn serve_as_in_guide(routes: Routes, address: SocketAddr) -> Result<(), BoxError> {
    let shutdown = Shutdown::on_signal()?;
    let (readiness, (reporter, health)) = (shutdown.readiness(), health_reporter());
    tokio::spawn(async move {
        readiness.wait_until_draining().await;
        reporter.set_service_status("", ServingStatus::NotServing).await;
    });

    let layer = DeadlineLayer.route("/grpc.health.v1.Health/Watch", DeadlineLayer.endless(true));
    let server = Server::builder().layer(layer).add_routes(routes).add_service(health);
    let incoming = LingeringListener::new(TcpIncoming::bind(address)?.with_nodelay(Some(true)));
    let report = shutdown.serve(|stop| server.serve_with_incoming_shutdown(incoming, stop)).await?;
    println!("{report}");
    Ok(())
}

async fn serve_baseline(routes: Routes, address: SocketAddr) -> Result<(), BoxError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let server = Server::builder().add_routes(routes).add_service(health_reporter().1);
    Ok(server.serve_with_shutdown(address, async { _ = terminate.recv().await }).await?)
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), BoxError> {
    let replica = Replica::parse();
    let routes = Routes::new(ProbeServer::new(replica)).add_service(StockServer::new(replica));
    match replica.baseline {
        true => serve_baseline(routes, replica.address).await,
        false => serve_as_in_guide(routes, replica.address).await,
    }
}
