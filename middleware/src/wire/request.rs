//! Reads everything that the layers need from a request's head.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri, header::ACCEPT};

use super::{
    header::{CONNECT_TIMEOUT, GRPC_TIMEOUT, MalformedTimeout, TimeoutHeader},
    protocol::Protocol,
    value::Format,
};

/// Says that the timeout header covers only the wait for the response head, as a server's default
/// timeout does. The value is the budget for the whole call, in gRPC's format, or `none`.
static WHOLE_CALL: HeaderName = HeaderName::from_static("deadline-whole-call");

/// The budget of a call whose deadline is only observed. Nothing enforces it. The value is in gRPC's
/// format. If it covers only the wait for the response head, `/` and a [`WHOLE_CALL`] value follow.
static OBSERVED: HeaderName = HeaderName::from_static("deadline-observed");

static CONNECT_VERSION: HeaderName = HeaderName::from_static("connect-protocol-version");

/// Envoy copies a caller's budget into its own header, rounded down to milliseconds.
const ENVOY_ROUNDING: Duration = Duration::from_millis(2);

/// The time that a request's headers allow.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Budget {
    /// It covers the response body too.
    pub(crate) whole_call: Option<Duration>,
    /// It ends at the response head.
    pub(crate) until_head: Option<Duration>,
}

impl Budget {
    #[inline]
    pub(crate) fn shortest(&self) -> Option<Duration> {
        shorter(self.whole_call, self.until_head)
    }

    /// Takes the shorter of each kind.
    pub(crate) fn min(self, other: Self) -> Self {
        let whole_call = shorter(self.whole_call, other.whole_call);
        Self { whole_call, until_head: shorter(self.until_head, other.until_head) }
    }
}

#[inline]
pub(crate) fn shorter(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    one.zip(other).map(|(one, other)| one.min(other)).or(one).or(other)
}

pub(crate) struct RequestHead {
    /// The protocol in which the request expects its reply.
    pub(crate) protocol: Protocol,
    /// It is empty if a header is malformed.
    pub(crate) budget: Budget,
    pub(crate) malformed: Option<MalformedTimeout>,
    /// What the budget would have been, if the caller is only observing.
    pub(crate) observed: Option<Box<Budget>>,
    /// Whether the shortest budget is a timeout of Envoy's own, and not the caller's.
    pub(crate) is_envoys_budget: bool,
    /// Whether the content type may name a codec, which a refusal must repeat.
    pub(crate) names_codec: bool,
    /// Whether the caller may be sending this same call elsewhere too.
    pub(crate) is_hedged: bool,
    pub(crate) has_whole_call_header: bool,
}

impl RequestHead {
    /// Reads the two standard timeout headers, and `others`.
    #[inline]
    pub(crate) fn read(headers: &HeaderMap, uri: &Uri, others: &[TimeoutHeader]) -> Self {
        let mut head = Self {
            protocol: Protocol::Grpc,
            budget: Budget::default(),
            malformed: None,
            observed: None,
            is_envoys_budget: false,
            names_codec: false,
            is_hedged: false,
            has_whole_call_header: false,
        };
        let (mut content_type, mut has_rare_header) = (None, false);
        // Testing each name's length is quicker than hashing each name that we look for.
        for (name, line) in headers {
            let name = name.as_str();
            if name.len() < "content-type".len() {
                continue;
            }
            match name {
                "content-type" => content_type = content_type.or(Some(line)),
                "grpc-timeout" => head.read_line(&GRPC_TIMEOUT, line),
                _ => {
                    has_rare_header |= name.starts_with("connect-") || name.starts_with("deadline-")
                }
            }
        }
        if has_rare_header || !others.is_empty() {
            head.read_rare_headers(headers, others);
        }
        if content_type.is_none_or(|value| value != "application/grpc") {
            let is_connect = has_rare_header
                && (headers.contains_key(CONNECT_TIMEOUT.name())
                    || headers.contains_key(&CONNECT_VERSION));
            head.protocol = detect_protocol(content_type, is_connect, headers, uri);
            head.names_codec = head.protocol.is_framed();
        }
        if head.malformed.is_some() {
            head.budget = Budget::default();
        }
        head
    }

    #[inline]
    fn read_line(&mut self, header: &TimeoutHeader, line: &HeaderValue) {
        let Budget { whole_call, until_head } = &mut self.budget;
        let shortest = if header.ends_at_head() { until_head } else { whole_call };
        if let Err(error) = header.read(line.as_bytes(), shortest) {
            self.malformed.get_or_insert(error);
        }
    }

    /// Reads the timeout headers other than gRPC's, and the layers' own metadata.
    fn read_rare_headers(&mut self, headers: &HeaderMap, others: &[TimeoutHeader]) {
        let mut whole_call = None;
        for (name, line) in headers {
            match name.as_str() {
                "connect-timeout-ms" => self.read_line(&CONNECT_TIMEOUT, line),
                "deadline-whole-call" => whole_call = Some(line),
                "deadline-observed" => self.observed = read_observed(line).map(Box::new),
                "deadline-hedged" => self.is_hedged = true,
                _ => others
                    .iter()
                    .filter(|other| other.name() == name)
                    .for_each(|other| self.read_line(other, line)),
            }
        }
        let Budget { whole_call: callers, until_head: envoys } = self.budget;
        self.has_whole_call_header = whole_call.is_some();
        self.is_envoys_budget = envoys
            .is_some_and(|envoys| callers.is_none_or(|callers| envoys + ENVOY_ROUNDING < callers));
        if let Some(whole_call) = whole_call
            .filter(|_| callers.is_some())
            .and_then(|value| read_whole_call(value.as_bytes()))
        {
            self.budget = Budget { whole_call, until_head: shorter(callers, envoys) };
        }
    }

    /// Discards all that only a trusted caller may say.
    pub(crate) fn without_metadata(self) -> Self {
        let budget = Budget::default();
        Self {
            budget,
            malformed: None,
            observed: None,
            is_envoys_budget: false,
            is_hedged: false,
            ..self
        }
    }
}

/// Returns `None` for a value that cannot be read. The timeout header then covers the whole call.
fn read_whole_call(value: &[u8]) -> Option<Option<Duration>> {
    if value == b"none" { Some(None) } else { Format::Grpc.parse(value).ok().map(Some) }
}

fn write_whole_call(budget: Option<Duration>) -> HeaderValue {
    let written = budget.and_then(|budget| Format::Grpc.write(budget));
    written.map_or(HeaderValue::from_static("none"), |(value, _)| value)
}

#[cold]
fn read_observed(value: &HeaderValue) -> Option<Budget> {
    let mut parts = value.as_bytes().splitn(2, |&byte| byte == b'/');
    let first = Format::Grpc.parse(parts.next()?).ok();
    Some(match parts.next() {
        Some(rest) => Budget { whole_call: read_whole_call(rest)?, until_head: first },
        None => Budget { whole_call: first, until_head: None },
    })
}

/// Writes a budget that nothing enforces. A spent one is left out, as that call would not have been sent.
pub(crate) fn set_observed(
    headers: &mut HeaderMap,
    budget: Duration,
    whole_call: Option<Duration>,
) {
    let Some((mut value, _)) = Format::Grpc.write(budget) else {
        return drop(headers.remove(&OBSERVED));
    };
    if whole_call != Some(budget) {
        let both = [value.as_bytes(), b"/", write_whole_call(whole_call).as_bytes()].concat();
        value = HeaderValue::from_bytes(&both).expect("both parts are valid values");
    }
    headers.insert(&OBSERVED, value);
}

/// Marks the timeout header as ending at the response head. `budget` is what covers the whole call.
pub(crate) fn set_whole_call(headers: &mut HeaderMap, budget: Option<Duration>) {
    headers.insert(&WHOLE_CALL, write_whole_call(budget));
}

pub(crate) fn remove_whole_call(headers: &mut HeaderMap) {
    headers.remove(&WHOLE_CALL);
}

fn detect_protocol(
    content_type: Option<&HeaderValue>,
    has_connect_header: bool,
    headers: &HeaderMap,
    uri: &Uri,
) -> Protocol {
    // A unary Connect call has an ordinary content type, so only a header or a GET's query shows it.
    let has_connect_query =
        || uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "connect=v1"));
    match Protocol::named_by(content_type) {
        Protocol::Http if has_connect_header || has_connect_query() => Protocol::ConnectUnary,
        Protocol::GrpcWeb if Protocol::named_by(headers.get(ACCEPT)) == Protocol::GrpcWebText => {
            Protocol::GrpcWebText
        }
        protocol => protocol,
    }
}

impl Protocol {
    /// The protocol in which a request expects its reply.
    pub(crate) fn of_request(headers: &HeaderMap, uri: &Uri) -> Self {
        RequestHead::read(headers, uri, &[]).protocol
    }
}
