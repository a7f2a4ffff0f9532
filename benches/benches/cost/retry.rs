//! What retries and hedging add to a call that succeeds at its first attempt.

use std::iter;

use http::{Request, Uri};
use tokio::task::yield_now;
use tower::{Layer, Service, service_fn};
use tower_deadline::{
    Cancelled, PropagateDeadlineLayer,
    retry::{Retry, ServiceConfig},
    timeout,
};
use tower_deadline_benches::{
    hop,
    rounds::Contender,
    stack::{Unary, Yields, answer, outgoing},
};

use crate::{Table, peers::budget};

const POLICIES: [(&str, &str); 2] = [
    (
        "a retry policy",
        r#""retryPolicy": {"maxAttempts": 4, "initialBackoff": "0.1s", "maxBackoff": "1s",
            "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}"#,
    ),
    ("a hedging policy", r#""hedgingPolicy": {"maxAttempts": 2, "hedgingDelay": "1s"}"#),
];

pub fn run(table: &Table) {
    let channel = PropagateDeadlineLayer.layer(service_fn(|request| answer(request, Yields(1))));
    for (name, policy) in POLICIES {
        let json = format!(r#"{{"methodConfig": [{{"name": [{{}}], {policy}}}]}}"#);
        let config = ServiceConfig::from_json(&json).expect("a valid config");
        let (bare, ours) =
            (calls("bare", channel.clone()), calls("ours", config.layer(channel.clone())));
        table.row(&format!("service config with {name}, over the client layer"), 2, &bare, &[ours]);
    }

    let attempt = || async {
        yield_now().await;
        Ok::<_, Cancelled>(())
    };
    let retry = || Retry::new(iter::once(budget(0)));
    let bare = Contender::new("bare", move |turn| timeout(budget(turn), attempt()));
    let run = move |turn| timeout(budget(turn), async move { retry().run(attempt).await });
    let hedge = move |turn| timeout(budget(turn), async move { retry().hedge(attempt).await });
    table.row("`Retry::run`", 2, &bare, &[Contender::new("ours", run)]);
    table.row("`Retry::hedge`", 2, &bare, &[Contender::new("ours", hedge)]);
}

/// Unary calls under a deadline, each on a clone of `client`, as a handler would make them.
fn calls<S, B>(name: &'static str, client: S) -> Contender
where
    S: Service<Request<Unary>, Response = http::Response<B>, Future: Send> + Clone + Send + 'static,
    B: http_body::Body<Data: Send, Error: Send> + Send,
{
    Contender::new(name, move |turn| {
        let (mut client, mut request) = (client.clone(), outgoing());
        *request.uri_mut() = Uri::from_static("/shop.Stock/Reserve");
        timeout(budget(turn), async move { hop::finish(client.call(request)).await })
    })
}
