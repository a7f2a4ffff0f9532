//! What the examples share: a free port to serve on.

use std::io;

use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;

/// Binds a free loopback port, and returns it with its URL.
pub async fn listen() -> io::Result<(TcpListener, String)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    Ok((listener, url))
}

/// The connections of `listener`, with the `TCP_NODELAY` that tonic sets on ports that it binds.
pub fn incoming(listener: TcpListener) -> TcpIncoming {
    TcpIncoming::from(listener).with_nodelay(Some(true))
}

/// Serves `router` in the background, and returns its URL.
pub async fn serve(router: axum::Router) -> io::Result<String> {
    let (listener, url) = listen().await?;
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(url)
}

/// Compiles and runs every snippet of the README and the docs.
#[cfg(doctest)]
mod snippets {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )*};
    }

    pages! {
        readme: "README.md",
        cancellation: "docs/cancellation.md",
        carrying: "docs/carrying.md",
        guide: "docs/guide.md",
        operations: "docs/operations.md",
        overload: "docs/overload.md",
        policies: "docs/policies.md",
        postgres: "docs/postgres.md",
        reliability: "docs/reliability.md",
        retry: "docs/retry.md",
        shutdown: "docs/shutdown.md",
        telemetry: "docs/telemetry.md",
        testing: "docs/testing.md",
    }
}
