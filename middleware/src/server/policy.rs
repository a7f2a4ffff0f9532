//! The server layer's settings as the user gave them, and as they apply to a route.

use std::{sync::Arc, time::Duration};

use http::{StatusCode, request::Parts};
use tower_deadline_core::{Blame, Phase, Tracker, raw};

#[cfg(feature = "serde")]
use crate::config::de;
use crate::{
    config::{self, Callback, HeaderSetting, Mode, merge_headers},
    names::Name,
    report::RequestReport,
    wire::TimeoutHeader,
};

type Trust = Callback<dyn Fn(&Parts) -> bool + Send + Sync>;
type OnReport = Callback<dyn Fn(&RequestReport) + Send + Sync>;
pub(super) type PolicyRef = config::PolicyRef<Settings>;

/// For a limit, `Some(None)` turns it off.
#[derive(Clone, Debug, Default)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(default, deny_unknown_fields, expecting = "a map of settings")
)]
pub(super) struct Settings {
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_duration_limit"))]
    pub(super) default_timeout: Option<Option<Duration>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_duration_limit"))]
    pub(super) max_timeout: Option<Option<Duration>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_duration_limit"))]
    pub(super) reserve: Option<Option<Duration>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_duration_limit"))]
    pub(super) grace: Option<Option<Duration>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_duration_limit"))]
    pub(super) min_budget: Option<Option<Duration>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_duration_limit"))]
    pub(super) shield_ceiling: Option<Option<Duration>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_count_limit"))]
    pub(super) max_handed_off: Option<Option<usize>>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_name"))]
    pub(super) label: Option<Name>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_name"))]
    pub(super) name: Option<Name>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_headers"))]
    pub(super) headers: Vec<HeaderSetting>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_status"))]
    pub(super) http_status: Option<StatusCode>,
    pub(super) mode: Option<Mode>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_share"))]
    pub(super) share: Option<f64>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_boolean"))]
    pub(super) serve_during_shutdown: Option<bool>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_boolean"))]
    pub(super) endless: Option<bool>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "de::parse_entries"))]
    pub(super) routes: Vec<(String, Self)>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(super) trust: Option<Trust>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(super) tracker: Option<Tracker>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(super) on_report: Option<OnReport>,
}

#[derive(Debug)]
pub(super) struct Policy {
    /// The pattern that matched, if these are a route's settings.
    pub(super) route: Option<&'static str>,
    pub(super) default_timeout: Option<Duration>,
    pub(super) max_timeout: Option<Duration>,
    pub(super) reserve: Duration,
    pub(super) grace: Duration,
    pub(super) min_budget: Duration,
    pub(super) max_handed_off: usize,
    pub(super) label: Option<&'static str>,
    pub(super) name: Option<&'static str>,
    pub(super) headers: Vec<TimeoutHeader>,
    pub(super) http_status: StatusCode,
    mode: Mode,
    share: f64,
    pub(super) serve_during_shutdown: bool,
    pub(super) endless: bool,
    pub(super) trust: Option<Trust>,
    pub(super) on_report: Option<OnReport>,
    /// It is `None` unless the tracker or the shield ceiling is set.
    pub(super) scope_settings: Option<Arc<raw::Settings>>,
}

impl config::Settings for Settings {
    type Policy = Policy;

    #[inline]
    fn default_policy() -> &'static Policy {
        static DEFAULT: Policy = Policy {
            route: None,
            default_timeout: None,
            max_timeout: None,
            reserve: Duration::ZERO,
            grace: Duration::ZERO,
            min_budget: Duration::ZERO,
            max_handed_off: 10_000,
            label: None,
            name: None,
            headers: Vec::new(),
            http_status: StatusCode::GATEWAY_TIMEOUT,
            mode: Mode::Enforce,
            share: 1.0,
            serve_during_shutdown: false,
            endless: false,
            trust: None,
            on_report: None,
            scope_settings: None,
        };
        &DEFAULT
    }

    fn routes(&self) -> &[(String, Self)] {
        &self.routes
    }

    fn resolve(&self, base: &Policy, route: Option<&'static str>) -> Result<Policy, String> {
        let policy = Policy {
            route,
            default_timeout: self.default_timeout.unwrap_or(base.default_timeout),
            max_timeout: self.max_timeout.unwrap_or(base.max_timeout),
            reserve: self.reserve.map_or(base.reserve, Option::unwrap_or_default),
            grace: self.grace.map_or(base.grace, Option::unwrap_or_default),
            min_budget: self.min_budget.map_or(base.min_budget, Option::unwrap_or_default),
            max_handed_off: self
                .max_handed_off
                .map_or(base.max_handed_off, |limit| limit.unwrap_or(usize::MAX)),
            label: self.label.or(base.label),
            name: self.name.or(base.name),
            headers: merge_headers(&base.headers, &self.headers),
            http_status: self.http_status.unwrap_or(base.http_status),
            mode: self.mode.unwrap_or(base.mode),
            // A share belongs to the mode that it was set with.
            share: self.share.unwrap_or(if self.mode.is_some() { 1.0 } else { base.share }),
            serve_during_shutdown: self.serve_during_shutdown.unwrap_or(base.serve_during_shutdown),
            endless: self.endless.unwrap_or(base.endless),
            trust: self.trust.as_ref().or(base.trust.as_ref()).cloned(),
            on_report: self.on_report.as_ref().or(base.on_report.as_ref()).cloned(),
            scope_settings: self.resolve_scope_settings(base),
        };
        policy.validate(self).map(|()| policy)
    }

    fn inherit_callbacks(&mut self, previous: &Self) {
        self.trust = self.trust.take().or(previous.trust.clone());
        self.tracker = self.tracker.take().or(previous.tracker.clone());
        self.on_report = self.on_report.take().or(previous.on_report.clone());
    }

    fn split_callbacks(&self) -> impl Iterator<Item = Option<Self>> {
        [
            self.trust.is_some().then(|| Self { trust: self.trust.clone(), ..Self::default() }),
            self.tracker
                .is_some()
                .then(|| Self { tracker: self.tracker.clone(), ..Self::default() }),
            self.on_report
                .is_some()
                .then(|| Self { on_report: self.on_report.clone(), ..Self::default() }),
        ]
        .into_iter()
    }
}

impl Settings {
    fn resolve_scope_settings(&self, base: &Policy) -> Option<Arc<raw::Settings>> {
        if self.tracker.is_none() && self.shield_ceiling.is_none() {
            return base.scope_settings.clone();
        }
        let base = base.scope_settings.as_deref().unwrap_or_else(|| raw::Settings::standard());
        let ceiling = self.shield_ceiling.map(|ceiling| ceiling.unwrap_or(Duration::MAX));
        Some(Arc::new(base.with(self.tracker.as_ref(), ceiling)))
    }
}

impl Policy {
    /// Draws the mode of one request. Those outside the share are only observed.
    #[inline]
    pub(super) fn draw_mode(&self) -> Mode {
        if self.share >= 1.0 || fastrand::f64() < self.share { self.mode } else { Mode::Observe }
    }

    fn validate(&self, settings: &Settings) -> Result<(), String> {
        let Self { reserve, min_budget, .. } = *self;
        let timeouts =
            [("default_timeout", self.default_timeout), ("max_timeout", self.max_timeout)];
        for (name, timeout) in timeouts {
            match timeout {
                Some(Duration::ZERO) => {
                    return Err(format!(
                        "{name} is zero; for no limit, pass `None` or write \"off\""
                    ));
                }
                Some(timeout) if reserve >= timeout => {
                    return Err(format!("reserve ({reserve:?}) is not below {name} ({timeout:?})"));
                }
                Some(timeout) if min_budget > timeout - reserve => {
                    return Err(format!(
                        "min_budget ({min_budget:?}) is above {name} ({timeout:?}) minus \
                         reserve ({reserve:?}), so requests would be refused"
                    ));
                }
                _ => {}
            }
        }
        // A route's cap may be below the server's default, so only its own default is compared.
        if let (Some(default), Some(max)) = (settings.default_timeout.flatten(), self.max_timeout)
            && default > max
        {
            return Err(format!("default_timeout ({default:?}) is above max_timeout ({max:?})"));
        }
        if !self.http_status.is_client_error() && !self.http_status.is_server_error() {
            return Err(format!("http_status ({}) is not an error status", self.http_status));
        }
        if self.max_handed_off == 0 {
            return Err("max_handed_off is zero, so every request would be refused".into());
        }
        if !(0.0..=1.0).contains(&self.share) {
            return Err(format!("share ({}) is not between 0 and 1", self.share));
        }
        if let Some(name) =
            self.name.filter(|name| Blame::new(name, reserve, Phase::Handler).is_none())
        {
            return Err(format!(
                "name ({name:?}) is not 1 to 32 ASCII letters, digits, `.`, `-` and `_`"
            ));
        }
        Ok(())
    }
}
