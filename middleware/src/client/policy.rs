//! The client layer's settings as the user gave them, and as they apply to a route.

use std::{iter, time::Duration};

#[cfg(feature = "serde")]
use crate::config::de;
use crate::{
    config::{self, Callback, HeaderSetting, merge_headers},
    names::Name,
    report::OutgoingReport,
    wire::TimeoutHeader,
};

/// What the client layer does with a call that has no deadline. Such calls are always counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum MissingDeadline {
    /// It sends the call.
    #[default]
    #[cfg_attr(feature = "serde", serde(alias = "Allow", alias = "ALLOW"))]
    Allow,
    /// It sends the call, and emits a `deadline.missing` warning the first time for each route.
    #[cfg_attr(feature = "serde", serde(alias = "Warn", alias = "WARN"))]
    Warn,
    /// It fails the call without sending it. A gRPC caller gets FAILED_PRECONDITION.
    #[cfg_attr(feature = "serde", serde(alias = "Refuse", alias = "REFUSE"))]
    Refuse,
}

pub(super) type OnReport = Callback<dyn Fn(&OutgoingReport) + Send + Sync>;
pub(crate) type PolicyRef = config::PolicyRef<Settings>;

#[derive(Clone, Debug, Default)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(default, deny_unknown_fields, expecting = "a map of settings")
)]
pub(crate) struct Settings {
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_duration_limit"))]
    pub(super) reserve: Option<Option<Duration>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_duration_limit"))]
    pub(super) max_timeout: Option<Option<Duration>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_name"))]
    pub(super) label: Option<Name>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_name"))]
    pub(super) target: Option<Name>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_headers"))]
    pub(super) headers: Vec<HeaderSetting>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_boolean"))]
    pub(super) observe_only: Option<bool>,
    pub(super) missing_deadline: Option<MissingDeadline>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_entries"))]
    pub(super) routes: Vec<(String, Self)>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(super) on_report: Option<OnReport>,
}

#[derive(Debug)]
pub(crate) struct Policy {
    pub(super) route: Option<&'static str>,
    pub(super) reserve: Duration,
    pub(super) max_timeout: Option<Duration>,
    pub(super) label: Option<&'static str>,
    pub(super) target: Option<&'static str>,
    pub(super) headers: Vec<TimeoutHeader>,
    pub(super) observe_only: bool,
    pub(super) missing_deadline: MissingDeadline,
    pub(super) on_report: Option<OnReport>,
}

impl config::Settings for Settings {
    type Policy = Policy;

    #[inline]
    fn default_policy() -> &'static Policy {
        static DEFAULT: Policy = Policy {
            route: None,
            reserve: Duration::ZERO,
            max_timeout: None,
            label: None,
            target: None,
            headers: Vec::new(),
            observe_only: false,
            missing_deadline: MissingDeadline::Allow,
            on_report: None,
        };
        &DEFAULT
    }

    fn routes(&self) -> &[(String, Self)] {
        &self.routes
    }

    fn resolve(&self, base: &Policy, route: Option<&'static str>) -> Result<Policy, String> {
        if self.max_timeout == Some(Some(Duration::ZERO)) {
            return Err("max_timeout is zero; for no limit, pass `None` or write \"off\"".into());
        }
        let to_outgoing = |setting: &HeaderSetting| HeaderSetting {
            header: setting.header.clone().outgoing(),
            ..*setting
        };
        let outgoing_headers: Vec<_> = self.headers.iter().map(to_outgoing).collect();
        Ok(Policy {
            route,
            reserve: self.reserve.map_or(base.reserve, Option::unwrap_or_default),
            max_timeout: self.max_timeout.unwrap_or(base.max_timeout),
            label: self.label.or(base.label),
            target: self.target.or(base.target),
            headers: merge_headers(&base.headers, &outgoing_headers),
            observe_only: self.observe_only.unwrap_or(base.observe_only),
            missing_deadline: self.missing_deadline.unwrap_or(base.missing_deadline),
            on_report: self.on_report.as_ref().or(base.on_report.as_ref()).cloned(),
        })
    }

    fn inherit_callbacks(&mut self, previous: &Self) {
        self.on_report = self.on_report.take().or(previous.on_report.clone());
    }

    fn split_callbacks(&self) -> impl Iterator<Item = Option<Self>> {
        let on_report = self.on_report.clone();
        iter::once(on_report.is_some().then(|| Self { on_report, ..Self::default() }))
    }
}
