//! Which configs are accepted, and what they mean.

use serde_json::{Value, json};
use tonic::{Code, body::Body};
use tower_deadline::retry::ServiceConfig;

use crate::support::{DOWN, OK, call, client, config, fails, request, retry_policy, status};

async fn timeout_of(config: &ServiceConfig, path: &str) -> Option<String> {
    let (client, channel) = client(config, &[OK]);
    status(&client, request(path, Body::empty())).await;
    channel.attempts()[0].header("grpc-timeout").map(str::to_owned)
}

#[tokio::test(start_paused = true)]
async fn the_most_specific_name_wins_and_inherits_nothing() {
    let text = r#"{"loadBalancingConfig": [{"round_robin": {}}], "methodConfig": [
        {"name": [{"service": null}], "timeout": "1s", "waitForReady": true},
        {"name": [{"service": "a.S", "method": ""}], "timeout": "2s"},
        {"name": [{"service": "a.S", "method": "M"}, {"service": "b.S", "method": "M"}], "timeout": "3s"},
        {"name": [{"service": "a.S", "method": "Watch"}]},
        {"name": [], "timeout": "9s"}
    ]}"#;
    let config = ServiceConfig::from_json(text).unwrap();
    let cases = [
        ("/c.S/M", 1),
        ("/b.S/N", 1),
        ("/a.S/N", 2),
        ("/a.S/M", 3),
        ("/prefix/b.S/M", 3),
        ("/", 1),
    ];
    for (path, seconds) in cases {
        assert_eq!(timeout_of(&config, path).await, Some(format!("{seconds}000m")), "{path}");
    }
    assert_eq!(timeout_of(&config, "/a.S/Watch").await, None);
    assert_eq!(timeout_of(&ServiceConfig::from_json("{}").unwrap(), "/a.S/M").await, None);
}

#[tokio::test(start_paused = true)]
async fn durations_are_protobufs_and_zero_is_no_timeout() {
    let cases = [
        ("1.5s", Some("1500m")),
        (".01s", Some("10000000n")),
        ("0.012345678s", Some("12345678n")),
        ("315576000000s", Some("2147483S")),
        ("0s", None),
    ];
    for (text, stamp) in cases {
        let config = config(json!({ "timeout": text }));
        assert_eq!(timeout_of(&config, "/a.S/M").await.as_deref(), stamp);
    }
}

#[tokio::test(start_paused = true)]
async fn it_reads_the_spellings_that_go_and_java_accept() {
    let config = config(json!({ "RetryPolicy": {
        "MaxAttempts": 4.0,
        "InitialBackoff": ".01s ",
        "max_backoff": ".01s",
        "BackoffMultiplier": "1",
        "RetryableStatusCodes": [" unavailable", "Resource_Exhausted", 16],
    }}));
    let steps = [DOWN, fails(Code::ResourceExhausted), fails(Code::Unauthenticated), OK];
    assert_eq!(call(&client(&config, &steps).0).await, Code::Ok);
}

#[test]
fn a_bad_value_is_an_error_that_names_its_field() {
    let mut policy = retry_policy(2);
    policy["perAttemptRecvTimeout"] = json!("0s");
    let good = json!({
        "methodConfig": [
            { "name": [{ "service": "a" }], "timeout": "1s", "waitForReady": true, "retryPolicy": policy },
            { "name": [{ "service": "b" }], "hedgingPolicy":
                { "maxAttempts": 2, "hedgingDelay": "0s", "nonFatalStatusCodes": [] } },
        ],
        "retryThrottling": { "maxTokens": 1000, "tokenRatio": 0.001 },
    });
    drop(ServiceConfig::from_json(&good.to_string()).unwrap());

    let durations =
        json!([1, "1", "s", ".s", "-1s", "1ms", "1e3s", "0.0000000001s", "315576000001s"]);
    let cases = [
        ("methodConfig", json!([{}, 1])),
        ("methodConfig[0].timeout", durations),
        ("methodConfig[0].waitForReady", json!([1, "yes", []])),
        ("methodConfig[0].retryPolicy.perAttemptRecvTimeout", json!([1, "-1s", "200ms"])),
        ("methodConfig[0].name[0]", json!([{ "method": "M" }, "a"])),
        ("methodConfig[1].name[0]", json!([{ "service": "a", "method": null }])),
        ("methodConfig[0].name[0].service", json!([1])),
        ("methodConfig[0].retryPolicy.maxAttempts", json!([1, 0, -2, 2.5, "x", null])),
        ("methodConfig[0].retryPolicy.initialBackoff", json!(["0s", 1])),
        ("methodConfig[0].retryPolicy.maxBackoff", json!(["0s", null])),
        ("methodConfig[0].retryPolicy.backoffMultiplier", json!([0, -1, "NaN", "inf"])),
        ("methodConfig[0].retryPolicy.retryableStatusCodes", json!([[], "UNAVAILABLE"])),
        ("methodConfig[0].retryPolicy.retryableStatusCodes[0]", json!([17, -1, 1.5, "DOWN"])),
        ("methodConfig[1].hedgingPolicy.maxAttempts", json!([1])),
        ("methodConfig[1].hedgingPolicy.hedgingDelay", json!(["soon"])),
        ("methodConfig[1].hedgingPolicy.nonFatalStatusCodes", json!([14])),
        ("retryThrottling.maxTokens", json!([0, 1001])),
        ("retryThrottling.tokenRatio", json!([0, 0.0001])),
    ];
    for (field, values) in cases {
        let pointer = format!("/{}", field.replace(['.', '['], "/").replace(']', ""));
        for value in values.as_array().unwrap() {
            let mut bad = good.clone();
            *bad.pointer_mut(&pointer).unwrap() = value.clone();
            assert!(error(&bad).contains(&format!(" {field}: ")), "{value}: {}", error(&bad));
        }
    }

    let mut both = good;
    both["methodConfig"][1]["retryPolicy"] = retry_policy(2);
    assert!(error(&both).contains("methodConfig[1]: has both"));
    let missing = json!({ "retryThrottling": { "maxTokens": 1 } });
    assert!(error(&missing).ends_with("retryThrottling: missing field `tokenRatio`"));
    for text in ["", "{", "[]", "null"] {
        assert!(ServiceConfig::from_json(text).is_err(), "{text}");
    }
}

#[test]
fn every_field_that_has_no_effect_is_reported() {
    let mut policy = retry_policy(2);
    (policy["waitForReady"], policy["perAttemptRecvTimeout"]) = (json!(true), json!("1s"));
    let config = json!({
        "healthCheckConfig": { "serviceName": "" },
        "loadBalancingConfig": [{ "round_robin": {} }],
        "loadBalancingPolicy": null,
        "retryThrottling": { "maxTokens": 10, "tokenRatio": 1, "minTokens": 1 },
        "methodConfig": [
            { "name": [{ "service": "a", "methods": ["M"] }], "retryPolicy": policy,
              "wait_for_ready": true, "maxRequestMessageBytes": 1, "maxResponseMessageBytes": "1" },
            { "hedgingPolicy": { "maxAttempts": 2, "perAttemptRecvTimeout": "1s" } },
        ],
    });
    let expected = [
        "healthCheckConfig",
        "loadBalancingConfig",
        "retryThrottling.minTokens",
        "methodConfig[0].maxRequestMessageBytes",
        "methodConfig[0].maxResponseMessageBytes",
        "methodConfig[0].name[0].methods",
        "methodConfig[0].retryPolicy.waitForReady",
        "methodConfig[1].hedgingPolicy.perAttemptRecvTimeout",
    ];
    assert_eq!(ServiceConfig::from_json(&config.to_string()).unwrap().ignored_fields(), expected);
}

fn error(config: &Value) -> String {
    ServiceConfig::from_json(&config.to_string()).unwrap_err().to_string()
}

#[tokio::test(start_paused = true)]
async fn a_byte_order_mark_padding_and_null_fields_are_ignored() {
    let json = json!({ "retryThrottling": null, "methodConfig": [
        { "name": [{ "service": " a.S", "method": "M " }], "timeout": "1s", "retryPolicy": null, "hedgingPolicy": null },
        { "name": null, "timeout": null },
    ]});
    let config = ServiceConfig::from_json(&format!("\u{feff}{json}")).unwrap();
    assert_eq!(timeout_of(&config, "/a.S/M").await.as_deref(), Some("1000m"));
}
