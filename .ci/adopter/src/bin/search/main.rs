//! Searches twice, and checks which calls reach the backends with no deadline.
//!
//! The arguments are the methods that are expected to. The library must warn of those, once each,
//! and every other call must carry its budget.

mod backend;
mod frontend;

mod proto {
    tonic::include_proto!("search");
}

use std::{
    collections::BTreeSet,
    fmt::Debug,
    sync::mpsc::{Sender, channel},
    time::Duration,
};

use anyhow::ensure;
use tokio::net::TcpListener;
use tonic::{
    service::Routes,
    transport::{Endpoint, Server, server::TcpIncoming},
};
use tower_deadline::DeadlineLayer;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use self::proto::{
    Empty, backend_server::BackendServer, frontend_client::FrontendClient,
    frontend_server::FrontendServer,
};

const BUDGET: Duration = Duration::from_secs(100);
const FILL_BUDGET: Duration = Duration::from_secs(30);
/// Two searches make seven calls each, and share one fill of the cache.
const CALLS: usize = 2 * 7 + 1;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let ((warn, warnings), (note, calls)) = (channel(), channel());
    tracing_subscriber::registry().with(MissingDeadlines(warn)).init();
    let backend = || serve(Routes::new(BackendServer::new(backend::Backend(note.clone()))));
    let frontend = frontend::Frontend::new(vec![backend().await?, backend().await?]);
    let frontend = serve(Routes::new(FrontendServer::new(frontend))).await?;

    let client = FrontendClient::connect(frontend).await?;
    let search = async || {
        let mut request = tonic::Request::new(Empty {});
        request.set_timeout(BUDGET);
        client.clone().search(request).await
    };
    tokio::try_join!(search(), search())?;

    let expected: BTreeSet<_> = std::env::args().skip(1).collect();
    let mut warned: Vec<_> = warnings.try_iter().collect();
    warned.sort();
    println!("the library warns of {warned:?}");
    let routes = expected.iter().map(|method| format!("/search.Backend/{method}"));
    ensure!(routes.eq(warned), "expected {expected:?}");

    let calls: Vec<_> = calls.try_iter().collect();
    ensure!(calls.len() == CALLS, "the backends got {calls:?}");
    for (method, budget) in calls {
        let whole = if method == "Schema" { FILL_BUDGET } else { BUDGET };
        let is_right = match budget {
            Some(budget) => !expected.contains(method) && (whole / 2..whole).contains(&budget),
            None => expected.contains(method),
        };
        ensure!(is_right, "{method} got a budget of {budget:?}");
    }
    Ok(())
}

async fn serve(routes: Routes) -> anyhow::Result<Endpoint> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let endpoint = Endpoint::from_shared(format!("http://{}", listener.local_addr()?))?;
    let server = Server::builder().layer(DeadlineLayer).add_routes(routes);
    #[allow(clippy::disallowed_methods, reason = "a server belongs to no request")]
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    Ok(endpoint)
}

/// Sends on the route of each `deadline.missing` event.
struct MissingDeadlines(Sender<String>);

impl<S: Subscriber> Layer<S> for MissingDeadlines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if (event.metadata().name(), field.name()) == ("deadline.missing", "route") {
                let route = format!("{value:?}").trim_matches('"').to_owned();
                self.0.send(route).expect("the check is listening");
            }
        });
    }
}
