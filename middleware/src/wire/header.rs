//! The headers that carry a budget.

use std::{error::Error, fmt, time::Duration};

use http::{HeaderMap, HeaderName};

use super::value::{Fault, Format};

pub(crate) static GRPC_TIMEOUT: TimeoutHeader = TimeoutHeader::grpc("grpc-timeout");
pub(crate) static CONNECT_TIMEOUT: TimeoutHeader =
    TimeoutHeader::milliseconds("connect-timeout-ms");

/// A header that carries a budget: a name and a format.
///
/// The layers know `grpc-timeout` and `connect-timeout-ms` without being told. Give them others
/// with [`DeadlineLayer::header`](crate::DeadlineLayer::header) and
/// [`PropagateDeadlineLayer::header`](crate::PropagateDeadlineLayer::header).
///
/// ```
/// use tower_deadline::{DeadlineLayer, TimeoutHeader};
///
/// let layer = DeadlineLayer
///     .header(TimeoutHeader::envoy())
///     .header(TimeoutHeader::seconds("expect-within"));
/// ```
///
/// # Panics
///
/// Each constructor panics unless `name` is a valid header name in lower case.
#[derive(Clone, Debug)]
pub struct TimeoutHeader {
    name: HeaderName,
    format: Format,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Plain,
    FromEnvoy,
    ToEnvoy,
}

impl TimeoutHeader {
    /// A header that holds milliseconds, such as `250`.
    #[must_use]
    pub const fn milliseconds(name: &'static str) -> Self {
        Self::new(name, Format::Milliseconds)
    }

    /// A header that holds decimal seconds, such as `1.250`.
    #[must_use]
    pub const fn seconds(name: &'static str) -> Self {
        Self::new(name, Format::Seconds)
    }

    /// A header in the format of `grpc-timeout`, such as `250m`.
    #[must_use]
    pub const fn grpc(name: &'static str) -> Self {
        Self::new(name, Format::Grpc)
    }

    /// Envoy's pair of headers. In both, zero means no limit.
    ///
    /// A server reads `x-envoy-expected-rq-timeout-ms`. That may be a per-try timeout, so it is cleared
    /// at the response head. It is also cleared if the upload takes more than 5 ms, because Envoy
    /// starts its timer at the end of the upload. When it expires, a gRPC call is answered
    /// UNAVAILABLE, as Envoy would answer it, so that Envoy's retries still happen.
    ///
    /// A client writes `x-envoy-upstream-rq-timeout-ms`, if it has a budget that covers the whole
    /// call. It writes `grpc-timeout` too, because Envoy ignores its own header unless the caller is
    /// internal. Where Envoy does read it, it replaces the route's timeout, even a shorter one. Use
    /// [`max_timeout`](crate::PropagateDeadlineLayer::max_timeout) to keep the route's bound.
    #[must_use]
    pub const fn envoy() -> Self {
        let mut header = Self::milliseconds("x-envoy-expected-rq-timeout-ms");
        header.kind = Kind::FromEnvoy;
        header
    }

    const fn new(name: &'static str, format: Format) -> Self {
        Self { name: HeaderName::from_static(name), format, kind: Kind::Plain }
    }

    /// The header that a client writes for a server that reads this one.
    pub(crate) fn outgoing(mut self) -> Self {
        if self.is_envoys() {
            self.name = HeaderName::from_static("x-envoy-upstream-rq-timeout-ms");
            self.kind = Kind::ToEnvoy;
        }
        self
    }

    #[inline]
    pub(crate) fn name(&self) -> &HeaderName {
        &self.name
    }

    #[inline]
    pub(crate) fn is_envoys(&self) -> bool {
        self.kind != Kind::Plain
    }

    #[inline]
    pub(super) fn ends_at_head(&self) -> bool {
        self.kind == Kind::FromEnvoy
    }

    /// Replaces the header's values, and returns `budget` as rounded for the format.
    ///
    /// Returns `None` if `budget` is too small for the format to hold.
    #[inline]
    pub(crate) fn stamp(&self, headers: &mut HeaderMap, budget: Duration) -> Option<Duration> {
        let (value, written) = self.format.write(budget)?;
        headers.insert(&self.name, value);
        Some(written)
    }

    /// Lowers `shortest` to the shortest of the comma-joined values on one line of this header.
    #[inline]
    pub(super) fn read(
        &self,
        line: &[u8],
        shortest: &mut Option<Duration>,
    ) -> Result<(), MalformedTimeout> {
        self.read_values(line, shortest)
            .map_err(|fault| MalformedTimeout(Box::new((self.clone(), fault))))
    }

    #[inline(always)]
    fn read_values(&self, line: &[u8], shortest: &mut Option<Duration>) -> Result<(), Fault> {
        let mut keep = |value: &[u8]| {
            let budget = self.format.parse(value)?;
            // Only a literal zero means no limit. A value that rounds to zero has expired.
            if !(self.is_envoys() && value.iter().all(|byte| b"0.".contains(byte))) {
                *shortest = Some(shortest.map_or(budget, |other| other.min(budget)));
            }
            Ok(())
        };
        // Nearly every line is one clean value.
        if keep(line).is_ok() {
            return Ok(());
        }
        let values = line.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
        let mut values = values.filter(|value| !value.is_empty()).peekable();
        values.peek().ok_or(Fault::Empty)?;
        values.try_for_each(keep)
    }
}

/// A timeout header that cannot be read. An outgoing call that carries one fails with this.
///
/// The message names the header and the fault and gives a valid example. It never quotes the value.
#[derive(Clone, Debug)]
pub struct MalformedTimeout(Box<(TimeoutHeader, Fault)>);

impl fmt::Display for MalformedTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (header, fault) = &*self.0;
        write!(f, "malformed {} header: ", header.name)?;
        header.format.explain(*fault, f)
    }
}

impl Error for MalformedTimeout {}
