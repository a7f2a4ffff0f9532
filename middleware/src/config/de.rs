//! Deserializers for settings.
//!
//! Every value may be a string, as in an environment variable. A setting that is `null` is the same
//! as an omitted one.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    marker::PhantomData,
    time::Duration,
};

use http::{HeaderName, StatusCode};
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor},
};

use super::{headers::HeaderSetting, reload::Config, routes::Settings};
use crate::{names::intern, wire::TimeoutHeader};

/// Deserializes and validates a layer's settings. An error names its key and its route.
pub(crate) fn parse_config<'de, D: Deserializer<'de>, S: Settings + Deserialize<'de>>(
    deserializer: D,
) -> Result<Config<S>, D::Error> {
    let settings = serde_path_to_error::deserialize(deserializer).map_err(Error::custom)?;
    Config::from_settings(settings).map_err(Error::custom)
}

/// Unlike a bare `Option`, this does not require `Some(..)` in a format that has it, such as RON.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a number or a boolean")]
enum Nullable {
    Value(Option<Scalar>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Scalar {
    Text(String),
    Boolean(bool),
    Number(f64),
}

impl Nullable {
    fn into_text(self) -> Option<String> {
        let Self::Value(scalar) = self;
        scalar.map(|scalar| match scalar {
            Scalar::Text(text) => text,
            Scalar::Boolean(boolean) => boolean.to_string(),
            Scalar::Number(number) => number.to_string(),
        })
    }
}

/// Passes the trimmed text of a scalar to `parse`, and adds that text to the error.
fn parse_scalar<'de, D: Deserializer<'de>, T, E: fmt::Display>(
    deserializer: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let Some(text) = Nullable::deserialize(deserializer)?.into_text() else { return Ok(None) };
    parse(text.trim()).map(Some).map_err(|error| Error::custom(format!("{error} (got {text:?})")))
}

/// These are the booleans of YAML 1.1, so a bare `off` and a quoted one mean the same.
fn parse_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" => Some(true),
        "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

/// Parses a duration such as `250ms`, or `off`.
pub(crate) fn parse_duration_limit<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Option<Duration>>, D::Error> {
    parse_scalar(deserializer, |text| {
        if parse_switch(text) == Some(false) {
            return Ok(None);
        }
        // `M` is minutes in `grpc-timeout`, and months to humantime.
        if text.split(|character: char| !character.is_alphabetic()).any(|unit| unit == "M") {
            return Err("`M` would mean months; write `m` for minutes, or `ms`");
        }
        humantime::parse_duration(&text.to_ascii_lowercase())
            .map(Some)
            .map_err(|_| "write a duration with a unit, such as \"250ms\" or \"1.5s\", or \"off\"")
    })
}

/// Parses a non-negative integer, or `off`.
pub(crate) fn parse_count_limit<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Option<usize>>, D::Error> {
    parse_scalar(deserializer, |text| match parse_switch(text) {
        Some(false) => Ok(None),
        _ => text.parse().map(Some).map_err(|_| "write a whole number, or \"off\""),
    })
}

pub(crate) fn parse_boolean<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<bool>, D::Error> {
    parse_scalar(deserializer, |text| match text {
        "0" | "1" => Ok(text == "1"),
        _ => parse_switch(text).ok_or("write true or false"),
    })
}

/// Parses a fraction such as `0.1`, or a percentage such as `10%`.
pub(crate) fn parse_share<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<f64>, D::Error> {
    parse_scalar(deserializer, |text| {
        let share = match text.strip_suffix('%') {
            Some(percentage) => percentage.trim_end().parse().map(|percent: f64| percent / 100.0),
            None => text.parse(),
        };
        share.map_err(|_| "write a number between 0 and 1, such as 0.1")
    })
}

pub(crate) fn parse_status<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<StatusCode>, D::Error> {
    parse_scalar(deserializer, str::parse)
}

pub(crate) fn parse_name<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<&'static str>, D::Error> {
    Ok(Nullable::deserialize(deserializer)?.into_text().map(|name| intern(name.trim())))
}

/// Parses a map. A duplicate key is an error, where a map type would keep only the last value.
pub(crate) fn parse_entries<'de, D: Deserializer<'de>, V: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<(String, V)>, D::Error> {
    struct EntriesVisitor<V>(PhantomData<V>);

    impl<'de, V: Deserialize<'de>> Visitor<'de> for EntriesVisitor<V> {
        type Value = Vec<(String, V)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map")
        }

        fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
            Ok(Vec::new())
        }

        fn visit_none<E: Error>(self) -> Result<Self::Value, E> {
            Ok(Vec::new())
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let (mut entries, mut keys) = (Vec::new(), HashSet::new());
            while let Some((key, value)) = map.next_entry::<String, V>()? {
                if !keys.insert(key.clone()) {
                    return Err(Error::custom(format!("duplicate key {key:?}")));
                }
                entries.push((key, value));
            }
            Ok(entries)
        }
    }
    deserializer.deserialize_any(EntriesVisitor(PhantomData))
}

/// Parses a map from each header's name to its format, or to `off`.
pub(crate) fn parse_headers<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<HeaderSetting>, D::Error> {
    let (mut settings, mut formats) = (Vec::new(), HashMap::new());
    for (key, format) in parse_entries::<_, Nullable>(deserializer)? {
        let Some(format) = format.into_text() else { continue };
        let to_error = |cause: &str| Error::custom(format!("{key:?}: {cause}"));
        let name = HeaderName::try_from(key.trim()).map_err(|_| to_error("invalid header name"))?;
        let (name, format) = (intern(name.as_str()), format.trim().to_ascii_lowercase());
        settings.push(parse_header(name, &format).map_err(|cause| to_error(&cause))?);
        if formats.insert(name, format.clone()).is_some_and(|previous| previous != format) {
            return Err(to_error("duplicate header name with a different format"));
        }
    }
    Ok(settings)
}

fn parse_header(name: &'static str, format: &str) -> Result<HeaderSetting, String> {
    const BUILT_IN: [(&str, &str); 2] =
        [("grpc-timeout", "grpc"), ("connect-timeout-ms", "milliseconds")];
    if let Some((_, expected)) = BUILT_IN.iter().find(|(built_in, _)| *built_in == name)
        && format != *expected
    {
        return Err(format!(
            "this header is built in, so it cannot be turned off and its format is {expected:?} \
             (got {format:?}); to ignore callers' timeouts, use `DeadlineLayer::trust`"
        ));
    }
    let switch = parse_switch(format);
    let header = match (format, switch) {
        (_, Some(_)) if name == "envoy" => TimeoutHeader::envoy(),
        ("milliseconds", _) | (_, Some(false)) => TimeoutHeader::milliseconds(name),
        ("seconds", _) => TimeoutHeader::seconds(name),
        ("grpc", _) => TimeoutHeader::grpc(name),
        _ => {
            return Err(format!(
                "the format is \"milliseconds\", \"seconds\", \"grpc\" or \"off\", and \"envoy\" \
                 takes true or false (got {format:?})"
            ));
        }
    };
    Ok(HeaderSetting { header, is_enabled: switch != Some(false) })
}
