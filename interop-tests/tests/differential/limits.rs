//! The test's own model of a request's deadlines, so that no check relies on the library's.

use http::HeaderMap;

use crate::scenario::{LayerSettings, Ms};

const TIMEOUT_HEADER: &str = "grpc-timeout";
/// If present, it has the whole call's budget, and `grpc-timeout` ends at the response head.
const WHOLE_CALL_HEADER: &str = "deadline-whole-call";

/// Deadlines, as times since the run began.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub whole_call: Option<Ms>,
    /// It is cleared when the handler returns the response head.
    pub until_head: Option<Ms>,
}

pub fn find_earliest<const N: usize>(times: [Option<Ms>; N]) -> Option<Ms> {
    times.into_iter().flatten().min()
}

impl Limits {
    pub fn read_headers(headers: &HeaderMap, now: Ms) -> Self {
        let read_deadline = |name| Some(now + parse_timeout(headers.get(name)?.to_str().unwrap())?);
        let deadline = read_deadline(TIMEOUT_HEADER);
        match headers.contains_key(WHOLE_CALL_HEADER) {
            true => Self { whole_call: read_deadline(WHOLE_CALL_HEADER), until_head: deadline },
            false => Self { whole_call: deadline, until_head: None },
        }
    }

    pub fn write_headers(self, headers: &mut HeaderMap, now: Ms) {
        let format_timeout = |deadline: Option<Ms>| {
            let text = deadline.map_or("none".into(), |deadline| format!("{}m", deadline - now));
            text.parse().unwrap()
        };
        let deadline = self.compute_expiry(None);
        if deadline.is_some() {
            headers.insert(TIMEOUT_HEADER, format_timeout(deadline));
        }
        if deadline != self.whole_call {
            headers.insert(WHOLE_CALL_HEADER, format_timeout(self.whole_call));
        }
    }

    /// Applies one server layer that the request reaches at `now`.
    ///
    /// Two layers' reserves do not add up. `applied_reserve` is already subtracted from `self`.
    pub fn apply_settings(
        self,
        settings: LayerSettings,
        applied_reserve: Ms,
        has_header: bool,
        now: Ms,
    ) -> Self {
        let added_reserve = settings.reserve.saturating_sub(applied_reserve);
        let narrow = |inherited: Option<Ms>, timeout: Option<Ms>| {
            find_earliest([
                inherited.map(|deadline| deadline.saturating_sub(added_reserve)),
                timeout.map(|timeout| (now + timeout).saturating_sub(settings.reserve)),
            ])
        };
        Self {
            whole_call: narrow(self.whole_call, settings.max_timeout),
            until_head: narrow(self.until_head, settings.default_timeout.filter(|_| !has_header)),
        }
    }

    /// Removes `until_head` if the handler returned its head before it, at `responded_at`.
    pub fn clear_at_head(self, responded_at: Option<Ms>) -> Self {
        let is_in_force = |deadline: &Ms| responded_at.is_none_or(|time| time >= *deadline);
        Self { until_head: self.until_head.filter(is_in_force), ..self }
    }

    pub fn compute_expiry(self, responded_at: Option<Ms>) -> Option<Ms> {
        find_earliest([self.whole_call, self.clear_at_head(responded_at).until_head])
    }
}

fn parse_timeout(text: &str) -> Option<Ms> {
    if text == "none" {
        return None;
    }
    let (digits, unit) = text.split_at(text.len() - 1);
    let amount: u64 = digits.parse().unwrap();
    Some(match unit {
        "n" => amount.div_ceil(1_000_000),
        "u" => amount.div_ceil(1_000),
        "m" => amount,
        "S" => amount * 1_000,
        _ => panic!("unexpected unit in timeout header {text:?}"),
    })
}
