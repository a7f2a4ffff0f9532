//! Reads and checks the JSON of a service config.

use std::{fmt, mem, time::Duration};

use serde::Deserialize;
use serde_json::{Map, Value};
use tonic::Code;

use super::method::{Codes, Method, Methods, Pauses, Policy};
use crate::{
    config::Error,
    policies::retry::{schedule::MAX_ATTEMPTS, throttle::TokenSettings},
};

fn invalid(problem: impl fmt::Display) -> Error {
    Error(format!("invalid service config: {problem}"))
}

fn invalid_field(field: impl fmt::Display, problem: impl fmt::Display) -> Error {
    invalid(format_args!("{field}: {problem}"))
}

pub(super) struct Parsed {
    pub(super) methods: Methods,
    pub(super) retry_throttling: Option<TokenSettings>,
    pub(super) ignored_fields: Vec<String>,
}

pub(super) fn parse(text: &str) -> Result<Parsed, Error> {
    // RFC 8259 lets a parser ignore a byte order mark, which Windows editors write.
    let object = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(invalid)?;
    let mut json = Value::Object(object);
    normalize_json(&mut json);
    let config: Config = serde_path_to_error::deserialize(json)
        .map_err(|error| invalid_field(error.path(), error.inner()))?;

    let (mut methods, ignored_fields) = (Methods::default(), config.list_ignored_fields());
    for (index, entry) in config.method_config.into_iter().flatten().enumerate() {
        let field = format!("methodConfig[{index}]");
        let method = entry.to_method(&field)?;
        for (index, Name { service, method: name, .. }) in
            entry.name.into_iter().flatten().enumerate()
        {
            let bad_name = |problem| invalid_field(format!("{field}.name[{index}]"), problem);
            let (service, name) = (service.unwrap_or_default(), name.unwrap_or_default());
            if service.is_empty() && !name.is_empty() {
                return Err(bad_name("a `method` needs a `service`"));
            }
            if !methods.insert(service, name, method) {
                return Err(bad_name("this name appears twice"));
            }
        }
    }
    let retry_throttling = config
        .retry_throttling
        .map(|fields| TokenSettings::new(fields.max_tokens.0, fields.token_ratio.0))
        .transpose()
        .map_err(|(name, rule)| invalid_field(format!("retryThrottling.{name}"), rule))?;
    Ok(Parsed { methods, retry_throttling, ignored_fields })
}

/// Go matches field names in any case, and configs written for it often say `MaxAttempts`.
/// Protobuf's JSON also allows `max_attempts`. No value has significant spaces around it.
fn normalize_json(json: &mut Value) {
    const FIELDS: &str = "methodConfig name service method timeout waitForReady retryPolicy \
        maxAttempts initialBackoff maxBackoff backoffMultiplier retryableStatusCodes \
        perAttemptRecvTimeout hedgingPolicy hedgingDelay nonFatalStatusCodes retryThrottling \
        maxTokens tokenRatio";
    match json {
        Value::String(text) => *text = text.trim().to_owned(),
        Value::Array(items) => items.iter_mut().for_each(normalize_json),
        Value::Object(fields) => {
            for (key, mut value) in mem::take(fields) {
                normalize_json(&mut value);
                // A leading or trailing underscore is not snake case: it disables a field.
                let is_disabled = key.starts_with('_') || key.ends_with('_');
                let letters = if is_disabled { key.clone() } else { key.replace('_', "") };
                let known = FIELDS.split(' ').find(|field| field.eq_ignore_ascii_case(&letters));
                fields.insert(known.map_or(key, str::to_owned), value);
            }
        }
        _ => {}
    }
}

type IgnoredFields = Map<String, Value>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    method_config: Option<Vec<MethodConfig>>,
    retry_throttling: Option<RetryThrottling>,
    #[serde(flatten)]
    ignored: IgnoredFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct MethodConfig {
    name: Option<Vec<Name>>,
    timeout: Option<Seconds>,
    wait_for_ready: Option<Flag>,
    retry_policy: Option<RetryPolicy>,
    hedging_policy: Option<HedgingPolicy>,
    #[serde(flatten)]
    ignored: IgnoredFields,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Name {
    service: Option<String>,
    method: Option<String>,
    #[serde(flatten)]
    ignored: IgnoredFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct RetryPolicy {
    max_attempts: Attempts,
    initial_backoff: PositiveSeconds,
    max_backoff: PositiveSeconds,
    backoff_multiplier: Positive,
    retryable_status_codes: Option<Vec<StatusCode>>,
    per_attempt_recv_timeout: Option<Seconds>,
    #[serde(flatten)]
    ignored: IgnoredFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct HedgingPolicy {
    max_attempts: Attempts,
    hedging_delay: Option<Seconds>,
    non_fatal_status_codes: Option<Vec<StatusCode>>,
    #[serde(flatten)]
    ignored: IgnoredFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct RetryThrottling {
    max_tokens: Positive,
    token_ratio: Positive,
    #[serde(flatten)]
    ignored: IgnoredFields,
}

impl Config {
    fn list_ignored_fields(&self) -> Vec<String> {
        let mut paths = Vec::new();
        let mut add_paths = |prefix: &str, fields: Option<&IgnoredFields>| {
            let present = fields.into_iter().flatten().filter(|(_, value)| !value.is_null());
            paths.extend(present.map(|(key, _)| format!("{prefix}{key}")));
        };
        add_paths("", Some(&self.ignored));
        add_paths("retryThrottling.", self.retry_throttling.as_ref().map(|fields| &fields.ignored));
        for (index, entry) in self.method_config.iter().flatten().enumerate() {
            let prefix = format!("methodConfig[{index}].");
            add_paths(&prefix, Some(&entry.ignored));
            for (index, name) in entry.name.iter().flatten().enumerate() {
                add_paths(&format!("{prefix}name[{index}]."), Some(&name.ignored));
            }
            let (retry, hedging) = (entry.retry_policy.as_ref(), entry.hedging_policy.as_ref());
            add_paths(&format!("{prefix}retryPolicy."), retry.map(|policy| &policy.ignored));
            add_paths(&format!("{prefix}hedgingPolicy."), hedging.map(|policy| &policy.ignored));
        }
        paths
    }
}

impl MethodConfig {
    /// `path` is this entry's, for an error.
    fn to_method(&self, path: &str) -> Result<Method, Error> {
        let policy = match (&self.retry_policy, &self.hedging_policy) {
            (Some(_), Some(_)) => {
                return Err(invalid_field(path, "has both a `retryPolicy` and a `hedgingPolicy`"));
            }
            (Some(retry), None) => Some(retry.to_policy(path)?),
            (None, Some(hedging)) => Some(Policy {
                max_attempts: hedging.max_attempts.0,
                codes: collect_codes(hedging.non_fatal_status_codes.as_deref()),
                pauses: Pauses::Hedging(hedging.hedging_delay.map_or(Duration::ZERO, |it| it.0)),
                recv_timeout: None,
            }),
            (None, None) => None,
        };
        let wait_for_ready = self.wait_for_ready.is_some_and(|flag| flag.0);
        Ok(Method { timeout: to_timeout(self.timeout), wait_for_ready, policy })
    }
}

impl RetryPolicy {
    fn to_policy(&self, entry_path: &str) -> Result<Policy, Error> {
        let codes = collect_codes(self.retryable_status_codes.as_deref());
        let recv_timeout = to_timeout(self.per_attempt_recv_timeout);
        if codes == Codes::default() && recv_timeout.is_none() {
            let path = format!("{entry_path}.retryPolicy.retryableStatusCodes");
            return Err(invalid_field(
                path,
                "must list a code, unless `perAttemptRecvTimeout` is set",
            ));
        }
        let pauses = Pauses::Backoff {
            initial: self.initial_backoff.0,
            max: self.max_backoff.0,
            multiplier: self.backoff_multiplier.0,
        };
        Ok(Policy { max_attempts: self.max_attempts.0, codes, pauses, recv_timeout })
    }
}

fn collect_codes(codes: Option<&[StatusCode]>) -> Codes {
    codes.into_iter().flatten().map(|code| code.0).collect()
}

/// Zero means no timeout to gRPC's C core, and could not be meant in any other way.
fn to_timeout(seconds: Option<Seconds>) -> Option<Duration> {
    seconds.map(|seconds| seconds.0).filter(|timeout| !timeout.is_zero())
}

/// Declares a type that is read as `$from` and then checked, so that an error has the field's path.
macro_rules! checked {
    ($name:ident($inner:ty), $rule:literal, |$value:ident: $from:ty| $check:expr) => {
        #[derive(Clone, Copy)]
        struct $name($inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
                let $value = <$from>::deserialize(json)?;
                $check.map(Self).ok_or_else(|| serde::de::Error::custom($rule))
            }
        }
    };
}

checked!(Positive(f64), "must be a number above 0", |json: Value| {
    number(&json).filter(|&number| number > 0.0)
});
checked!(Attempts(u32), "must be a whole number above 1", |json: Value| {
    let count = number(&json).filter(|&count| count > 1.0 && count.fract() == 0.0);
    count.map(|count| (count as u32).min(MAX_ATTEMPTS))
});
checked!(Seconds(Duration), "must be a duration in seconds, such as \"0.25s\"", |json: Value| {
    json.as_str().and_then(duration)
});
checked!(PositiveSeconds(Duration), "must be above 0", |seconds: Seconds| {
    (!seconds.0.is_zero()).then_some(seconds.0)
});
checked!(
    StatusCode(Code),
    "must be a status code, such as \"UNAVAILABLE\" or 14",
    |json: Value| { status_code(&json) }
);
checked!(Flag(bool), "must be true or false", |json: Value| {
    json.as_bool().or_else(|| json.as_str()?.to_ascii_lowercase().parse().ok())
});

/// Protobuf's JSON allows a number to be quoted.
fn number(json: &Value) -> Option<f64> {
    json.as_f64().or_else(|| json.as_str()?.parse().ok()).filter(|number: &f64| number.is_finite())
}

/// Protobuf's `Duration`. Go also takes `.25s`.
fn duration(text: &str) -> Option<Duration> {
    const MAX_SECONDS: u64 = 315_576_000_000;
    let text = text.strip_suffix('s')?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = [whole, fraction].concat();
    if digits.is_empty() || fraction.len() > 9 || !digits.bytes().all(|it| it.is_ascii_digit()) {
        return None;
    }
    let seconds = format!("0{whole}").parse().ok().filter(|&seconds| seconds <= MAX_SECONDS)?;
    Some(Duration::new(seconds, format!("{fraction:0<9}").parse().ok()?))
}

fn status_code(json: &Value) -> Option<Code> {
    const NAMES: &str = "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND \
        ALREADY_EXISTS PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED \
        OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED";
    let is_meant = |&(code, name): &(i32, &str)| {
        json.as_f64() == Some(code.into())
            || json.as_str().is_some_and(|text| text.eq_ignore_ascii_case(name))
    };
    (0..).zip(NAMES.split(' ')).find(is_meant).map(|(code, _)| Code::from_i32(code))
}
