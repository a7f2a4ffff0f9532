//! Both layers' settings, as people write them in a file.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use tower_deadline::{
    DeadlineLayer, Layer, PropagateDeadlineLayer, TimeoutHeader, Tracker, client::MissingDeadline,
    config::Mode, timeout,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn durations_are_read_as_people_write_them() {
    for (value, expected) in [
        (r#""250ms""#, "Some(250ms)"),
        (r#""1.5s""#, "Some(1.5s)"),
        (r#""2m""#, "Some(120s)"),
        (r#""1m 30s""#, "Some(90s)"),
        (r#"" 5 seconds ""#, "Some(5s)"),
        (r#""250MS""#, "Some(250ms)"),
        (r#""2 Minutes""#, "Some(120s)"),
        (r#""false""#, "None"),
        (r#""off""#, "None"),
        (r#""Off""#, "None"),
        // This is what YAML 1.1 makes of a bare `off`.
        ("false", "None"),
    ] {
        let file = format!(r#"{{ "max_timeout": {value} }}"#);
        assert_eq!(budget(&parse(&file), "/", &[]).await, expected, "{value}");
        assert_eq!(stamp(&parse(&file), "/").await, expected, "{value}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_servers_route_takes_what_it_leaves_out_from_its_layer() {
    let layer = parse(
        r#"{
            "default_timeout": "2s", "reserve": "100ms", "min_budget": "50ms", "http_status": 408,
            "grace": "off", "shield_ceiling": "1m", "max_handed_off": 500,
            "headers": { "Expect-Within": "seconds", "envoy": true },
            "routes": {
                "/reports/{id}": { "default_timeout": "1m", "label": "reports" },
                "/events": { "default_timeout": "off", "reserve": "off", "max_handed_off": "off" }
            }
        }"#,
    );
    assert_eq!(budget(&layer, "/", &[]).await, "Some(1.9s)");
    assert_eq!(budget(&layer, "/reports/7", &[]).await, "Some(59.9s)");
    assert_eq!(budget(&layer, "/events", &[]).await, "None");
    assert_eq!(budget(&layer, "/events", &[("expect-within", "0.5")]).await, "Some(500ms)");
    let envoy = [("x-envoy-expected-rq-timeout-ms", "300")];
    assert_eq!(budget(&layer, "/", &envoy).await, "Some(200ms)");

    let server = server(layer, take_a_second);
    let (refused, duration) = timed(send(&server, "/", &[("grpc-timeout", "149m")])).await;
    assert_eq!((refused.status().as_u16(), duration), (408, ms(0)));
    let expired = send(&server, "/reports/7", &[("grpc-timeout", "500m")]).await;
    assert_eq!(text(expired).await, "the caller's deadline was exceeded (reports)\n");
}

#[tokio::test(start_paused = true)]
async fn a_clients_route_takes_what_it_leaves_out_from_its_layer() {
    let layer = parse(
        r#"{
            "max_timeout": "200ms", "reserve": "100ms",
            "routes": { "/shop.Stock/{method}": { "max_timeout": "off" } }
        }"#,
    );
    for (path, expected) in [("/", "Some(200ms)"), ("/shop.Stock/Watch", "Some(900ms)")] {
        assert_eq!(timeout(ms(1000), stamp(&layer, path)).await.unwrap(), expected);
    }

    let layer = parse(r#"{ "max_timeout": "2s", "headers": { "x-budget": "milliseconds" } }"#);
    let echo = server(DeadlineLayer, async |request: Request| {
        request.headers()["x-budget"].as_bytes().to_vec()
    });
    assert_eq!(text(call(&layer, &echo, "/", &[]).await.unwrap()).await, "2000");
}

/// Checks the error for each setting, at the top of a file and in a route.
fn assert_rejected<L: DeserializeOwned + Debug>(cases: &[(&str, &str)]) {
    for (settings, cause) in cases {
        let key = settings.split('"').nth(1).unwrap();
        let error = |file: String| serde_json::from_str::<L>(&file).unwrap_err().to_string();
        let at_top = error(format!("{{ {settings} }}"));
        let in_route = error(format!(r#"{{ "routes": {{ "/users/{{id}}": {{ {settings} }} }} }}"#));
        assert!(in_route.contains("/users/{id}"), "{in_route}");
        for error in [at_top, in_route] {
            assert!(error.contains(key) && error.contains(cause), "{settings}: {error}");
        }
    }
}

#[test]
fn every_error_names_its_key_and_its_route() {
    let on_both = [
        (r#""max_timeuot": "1s""#, "unknown field"),
        (r#""on_report": "log""#, "unknown field"),
        (r#""max_timeout": 250"#, "with a unit"),
        (r#""max_timeout": "250""#, "with a unit"),
        (r#""max_timeout": "-1s""#, "with a unit"),
        (r#""max_timeout": """#, "with a unit"),
        (r#""max_timeout": true"#, "with a unit"),
        (r#""max_timeout": ["1s"]"#, "expected a string"),
        (r#""max_timeout": "2M""#, "months"),
        (r#""max_timeout": "0s""#, "is zero"),
        (r#""max_timeout": "1s", "max_timeout": "2s""#, "duplicate"),
        (r#""label": {}"#, "expected a string"),
        (r#""headers": { "x-budget": "hours" }"#, "the format is"),
        (r#""headers": { "x budget": "seconds" }"#, "invalid header name"),
        (r#""headers": { "grpc-timeout": "off" }"#, "cannot be turned off"),
        (r#""headers": { "Connect-Timeout-Ms": false }"#, "cannot be turned off"),
        (r#""headers": { "grpc-timeout": "seconds" }"#, "its format is \"grpc\""),
        (r#""headers": { "X-A": "seconds", "x-a": "off" }"#, "duplicate header name"),
        (r#""headers": { "x-a": "seconds", "x-a": "grpc" }"#, "duplicate key"),
    ];
    assert_rejected::<DeadlineLayer>(&on_both);
    assert_rejected::<PropagateDeadlineLayer>(&on_both);
    assert_rejected::<PropagateDeadlineLayer>(&[(r#""missing_deadline": "deny""#, "`refuse`")]);
    assert_rejected::<DeadlineLayer>(&[
        (r#""trust": true"#, "unknown field"),
        (r#""mode": "dry_run""#, "`observe`"),
        (r#""share": 10"#, "between 0 and 1"),
        (r#""share": "0,1""#, "such as 0.1"),
        (r#""share": "NaN""#, "between 0 and 1"),
        (r#""serve_during_shutdown": "maybe""#, "true or false"),
        (r#""http_status": 200"#, "not an error status"),
        (r#""http_status": 42"#, "invalid status"),
        (r#""max_handed_off": 0"#, "is zero"),
        (r#""max_handed_off": 1.5"#, "whole number"),
        (r#""name": "stock, phase=queue""#, "ASCII letters"),
        (r#""default_timeout": "2s", "max_timeout": "1s""#, "above max_timeout"),
        (r#""reserve": "1s", "default_timeout": "1s""#, "not below default_timeout"),
        (r#""min_budget": "2s", "max_timeout": "1s""#, "above max_timeout"),
    ]);
}

#[test]
fn a_bad_route_is_an_error_that_names_it() {
    for (routes, expected) in [
        (r#""/a": {}, "/a": { "max_timeout": "1s" }"#, r#"duplicate key "/a""#),
        (r#""/a": null"#, "routes./a: invalid type: null, expected a map of settings"),
        (r#""/a/{x}": {}, "/a/{y}": {}"#, r#"route "/a/{y}": "#),
        (r#""shop.Orders/Place": {}"#, r#"route "shop.Orders/Place": a pattern starts with `/`"#),
        (r#""/users/:id": {}"#, r#"route "/users/:id": write a parameter as `{name}`"#),
        (r#""/a": { "routes": { "/b": {} } }"#, r#"route "/a": a route cannot have routes"#),
    ] {
        let file = format!(r#"{{ "routes": {{ {routes} }} }}"#);
        let server = serde_json::from_str::<DeadlineLayer>(&file).unwrap_err();
        let client = serde_json::from_str::<PropagateDeadlineLayer>(&file).unwrap_err();
        for error in [server.to_string(), client.to_string()] {
            assert!(error.contains(expected), "{error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_liveness_route_is_served_during_a_shutdown() {
    let tracker = Tracker::new();
    let layer: DeadlineLayer =
        parse(r#"{ "routes": { "/live": { "serve_during_shutdown": true } } }"#);
    let server = server(layer.tracker(tracker.clone()), take_a_second);
    let statuses = async || {
        let (live, work) = tokio::join!(send(&server, "/live", &[]), send(&server, "/work", &[]));
        (live.status().as_u16(), work.status().as_u16())
    };
    let shut_down = async {
        tokio::time::sleep(ms(10)).await;
        tracker.shutdown();
        timed(tracker.drain(ms(5000))).await
    };
    assert_eq!(tokio::join!(statuses(), shut_down), ((200, 503), (Ok(()), ms(0))));
    assert_eq!(statuses().await, (200, 503));
}

/// Checks that each pair of documents gives the same settings, at the top level and in a route.
fn assert_equivalent<L: DeserializeOwned + Debug>(cases: &[(&str, &str)]) {
    for (actual, expected) in cases {
        for template in ["{ $ }", r#"{ "routes": { "/a": { $ } } }"#] {
            let describe = |keys| format!("{:?}", parse::<L>(&template.replace('$', keys)));
            assert_eq!(describe(actual), describe(expected));
        }
    }
}

#[test]
fn values_may_be_strings_in_any_case() {
    assert_equivalent::<DeadlineLayer>(&[
        (r#""mode": "Observe""#, r#""mode": "observe""#),
        (r#""mode": "SIGNAL""#, r#""mode": "signal""#),
        (r#""share": "0.1""#, r#""share": 0.1"#),
        (r#""share": "10 %""#, r#""share": 0.1"#),
        (r#""http_status": "503""#, r#""http_status": 503"#),
        (r#""http_status": 503.0"#, r#""http_status": 503"#),
        (r#""max_handed_off": " 7""#, r#""max_handed_off": 7"#),
        (r#""serve_during_shutdown": "True""#, r#""serve_during_shutdown": true"#),
        (r#""endless": "true""#, r#""endless": true"#),
        (r#""serve_during_shutdown": "0""#, r#""serve_during_shutdown": false"#),
        (r#""headers": { "x-a": "Seconds" }"#, r#""headers": { "x-a": "seconds" }"#),
        (r#""headers": { "ENVOY": "true" }"#, r#""headers": { "envoy": true }"#),
    ]);
    assert_equivalent::<PropagateDeadlineLayer>(&[
        (r#""label": 7"#, r#""label": "7""#),
        (r#""target": " inventory ""#, r#""target": "inventory""#),
        (r#""observe_only": "yes""#, r#""observe_only": true"#),
        (r#""missing_deadline": "Warn""#, r#""missing_deadline": "warn""#),
    ]);
}

const SERVER_FIXTURE: &str = include_str!("fixtures/server-0.1.0.json");
const CLIENT_FIXTURE: &str = include_str!("fixtures/client-0.1.0.json");

#[test]
fn null_is_an_omitted_key() {
    fn assert_null_is_omitted<L: DeserializeOwned + Debug>(fixture: &str) {
        for key in parse::<serde_json::Map<_, _>>(fixture).keys() {
            assert_equivalent::<L>(&[(&format!("{key:?}: null"), "")]);
        }
        assert_equivalent::<L>(&[(r#""headers": { "x-a": null }"#, "")]);
    }
    assert_null_is_omitted::<DeadlineLayer>(SERVER_FIXTURE);
    assert_null_is_omitted::<PropagateDeadlineLayer>(CLIENT_FIXTURE);
}

#[tokio::test(start_paused = true)]
async fn a_route_removes_or_replaces_a_header_of_its_layer() {
    let file = r#"{
        "headers": { "x-budget": "milliseconds", "envoy": true },
        "routes": {
            "/off": { "headers": { "X-Budget": "off", "envoy": false } },
            "/seconds": { "headers": { "x-budget": "seconds" } }
        }
    }"#;
    let headers = [("x-budget", "2"), ("x-envoy-expected-rq-timeout-ms", "3000")];
    for (path, expected) in [("/", "Some(2ms)"), ("/off", "None"), ("/seconds", "Some(2s)")] {
        assert_eq!(budget(&parse(file), path, &headers).await, expected);
    }

    let client = parse::<PropagateDeadlineLayer>(file).max_timeout(ms(2000));
    let echo = server(DeadlineLayer, async |request: Request| {
        let names = ["x-budget", "x-envoy-upstream-rq-timeout-ms"];
        format!("{:?}", names.map(|name| request.headers().get(name)))
    });
    for (path, expected) in [("/", r#"[Some("2000"), Some("2000")]"#), ("/off", "[None, None]")] {
        assert_eq!(text(call(&client, &echo, path, &[]).await.unwrap()).await, expected);
    }
}

#[test]
fn no_pattern_panics() {
    let parse_pattern = |pattern: &str| {
        serde_json::from_value::<DeadlineLayer>(serde_json::json!({ "routes": { pattern: {} } }))
    };
    let build_pattern =
        |count| (0..count).map(|index| format!("/{{p{index}}}")).collect::<String>();
    assert!(parse_pattern(&(build_pattern(25) + "/{{literal}}/{*rest}")).is_ok());
    for count in [26, 30] {
        let error = parse_pattern(&build_pattern(count)).unwrap_err().to_string();
        assert!(error.ends_with(&format!("parameter count ({count}) is above the limit (25)")));
    }

    let mut random = fastrand::Rng::with_seed(7);
    let tokens = ["/", "{", "}", "*", "a", "é", "{a}", "{*a}"];
    for _ in 0..5000 {
        let suffix: String =
            (0..random.usize(..8)).map(|_| random.choice(tokens).unwrap()).collect();
        if let Err(error) = parse_pattern(&format!("/{suffix}")) {
            assert!(error.to_string().starts_with("route \"/"), "{error}");
        }
    }
}

#[test]
#[should_panic(expected = r#"route "/a/{y}": "#)]
fn a_clients_conflicting_route_panics_when_it_is_added() {
    let layer: PropagateDeadlineLayer = parse(r#"{ "routes": { "/a/{x}": {} } }"#);
    drop(layer.label("lookup").route("/a/{y}", PropagateDeadlineLayer));
}

#[tokio::test(start_paused = true)]
async fn the_server_settings_of_version_0_1_0_keep_their_meaning() {
    let expected = DeadlineLayer
        .name("orders")
        .label("api")
        .default_timeout(ms(1500))
        .max_timeout(ms(90_000))
        .reserve(ms(100))
        .grace(ms(200))
        .min_budget(ms(50))
        .shield_ceiling(ms(2000))
        .max_handed_off(1)
        .http_status(http::StatusCode::REQUEST_TIMEOUT)
        .header(TimeoutHeader::seconds("expect-within"))
        .header(TimeoutHeader::milliseconds("x-ms"))
        .header(TimeoutHeader::grpc("x-grpc"))
        .header(TimeoutHeader::envoy())
        .mode(Mode::Enforce)
        .share(1.0)
        .serve_during_shutdown(false)
        .route(
            "/events",
            DeadlineLayer.default_timeout(None).max_timeout(None).max_handed_off(None),
        )
        .route("/reports/{id}", DeadlineLayer.mode(Mode::Signal).default_timeout(ms(200)))
        .route("/files/{*path}", DeadlineLayer.mode(Mode::Observe))
        .route("/live", DeadlineLayer.serve_during_shutdown(true));
    let layer: DeadlineLayer = parse(SERVER_FIXTURE);
    assert_eq!(describe_policies(&layer), describe_policies(&expected));
    assert_eq!(budget(&layer, "/", &[("x-unused", "500")]).await, "Some(1.4s)");
    assert_eq!(budget(&layer, "/events", &[]).await, "None");
}

#[tokio::test(start_paused = true)]
async fn the_client_settings_of_version_0_1_0_keep_their_meaning() {
    let expected = PropagateDeadlineLayer
        .reserve(ms(100))
        .max_timeout(ms(500))
        .label("lookup")
        .target("inventory")
        .header(TimeoutHeader::milliseconds("x-budget"))
        .header(TimeoutHeader::envoy())
        .observe_only(false)
        .missing_deadline(MissingDeadline::Refuse)
        .route("/shop.Inventory/{method}", PropagateDeadlineLayer.max_timeout(None))
        .route("/observed", PropagateDeadlineLayer.observe_only(true));
    let layer: PropagateDeadlineLayer = parse(CLIENT_FIXTURE);
    assert_eq!(describe_policies(&layer), describe_policies(&expected));
    let backend =
        server(DeadlineLayer.header(TimeoutHeader::milliseconds("x-budget")), tell_budget);
    assert_eq!(text(call(&layer, &backend, "/", &[]).await.unwrap()).await, "Some(500ms)");
}

/// Returns the `Debug` output of the resolved policies, which a layer holds once it has been applied.
fn describe_policies(layer: &(impl Layer<()> + Debug)) -> String {
    drop(layer.layer(()));
    let description = format!("{layer:?}");
    description[description.find("layer_policy").unwrap()..].to_owned()
}
