//! A chain that is only observing predicts what it would do when enforcing.

use tower_deadline::{
    DeadlineLayer, PropagateDeadlineLayer,
    config::Mode::{self, Enforce, Observe, Signal},
    timeout,
};

use crate::support::*;

/// Each hop's budget in milliseconds, and whether it reported an expiry.
async fn three_hops(
    mode: Mode,
    protocol: (&str, &str),
    budget: u64,
    reserve: u64,
) -> [(u128, bool); 3] {
    let [(gateway, first), (orders, second), (stock, third)] =
        [(); 3].map(|()| reported(DeadlineLayer.mode(mode).reserve(ms(reserve))));
    let chain =
        relay(gateway.default_timeout(ms(budget)), relay(orders, server(stock, take_a_second)));
    let response = send(&chain, "/", &[protocol]).await;
    assert_eq!(text(response).await == "done", mode == Observe || budget > 1000);
    tokio::time::sleep(ms(1)).await;
    [first, second, third]
        .map(|it| it.take_one())
        .map(|it| (it.budget.unwrap().as_millis(), it.is_expired()))
}

#[tokio::test(start_paused = true)]
async fn every_hop_predicts_the_budget_and_the_expiry_that_it_later_enforces() {
    for protocol in [GRPC, HTTP] {
        for (budget, reserve, expected) in [
            (500, 0, [(500, true); 3]),
            (500, 10, [(500, true), (490, true), (480, true)]),
            (2000, 10, [(2000, false), (1990, false), (1980, false)]),
        ] {
            for mode in [Observe, Enforce] {
                let reported = three_hops(mode, protocol, budget, reserve).await;
                assert_eq!(reported, expected, "{mode:?}, {protocol:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_is_not_observing_ignores_the_observed_budget() {
    for mode in [Signal, Enforce] {
        let backend = server(DeadlineLayer.mode(mode), tell_budget);
        let gateway = relay(DeadlineLayer.mode(Observe).default_timeout(ms(500)), backend);
        assert_eq!(text(send(&gateway, "/", &[HTTP]).await).await, "None");
    }
}

#[tokio::test(start_paused = true)]
async fn an_observed_budget_that_is_untrusted_or_malformed_is_ignored() {
    let (layer, reports) = reported(DeadlineLayer.mode(Observe).trust(|head| head.uri == "/mesh"));
    for (path, sent, expected) in [
        ("/mesh", "5m", Some(ms(5))),
        ("/public", "5m", None),
        ("/mesh", "junk", None),
        ("/mesh", "5m/junk", None),
        ("/mesh", "", None),
    ] {
        assert_eq!(budget(&layer, path, &[("deadline-observed", sent)]).await, "None");
        assert_eq!(reports.take_one().budget, expected, "{path} {sent}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_observed_budget_is_shortened_by_a_timeout_in_the_handler() {
    let (backend, reports) = reported(DeadlineLayer.mode(Observe));
    let backend = server(backend, tell_budget);
    let gateway = server(DeadlineLayer.mode(Observe).default_timeout(ms(500)), move |_| {
        let backend = backend.clone();
        timeout(
            ms(200),
            async move { call(&PropagateDeadlineLayer, &backend, "/", &[]).await.unwrap() },
        )
    });
    assert_eq!(send(&gateway, "/", &[]).await.status(), 200);
    assert_eq!(reports.take_one().budget, Some(ms(200)));
}

#[tokio::test(start_paused = true)]
async fn a_client_that_only_observes_limits_nothing() {
    let (backend, reports) = reported(DeadlineLayer.mode(Observe));
    let client = parse(r#"{ "observe_only": true, "max_timeout": "100ms" }"#);
    let response = call(&client, &server(backend, take_a_second), "/", &[]).await.unwrap();
    assert_eq!(text(response).await, "done");
    assert!(reports.take_one().is_expired());
}
