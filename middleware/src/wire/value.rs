//! The three ways to write a budget.

use std::{fmt, time::Duration};

use http::HeaderValue;

use super::millis::get_static_millis;

const MICRO: u64 = 1_000;
const MILLI: u64 = 1_000_000;
const SECOND: u64 = 1_000_000_000;
const GRPC_UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', MICRO),
    (b'm', MILLI),
    (b'S', SECOND),
    (b'M', 60 * SECOND),
    (b'H', 3600 * SECOND),
];

/// gRPC allows eight digits, and tonic ignores a value that has more.
const MAX_COUNT: u64 = 99_999_999;
/// grpc-js expires a budget of 2^31 ms or more at once.
const MAX_STAMP: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Grpc,
    Milliseconds,
    Seconds,
}

/// What is wrong with a value. It keeps none of the value's bytes, so none can be echoed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Empty,
    Negative,
    NotANumber,
    Fraction,
    NoUnit,
    UnknownUnit { meant: Option<(u64, char)> },
}

impl Format {
    /// Reads one value. Any count of digits saturates.
    #[inline]
    pub(super) fn parse(self, value: &[u8]) -> Result<Duration, Fault> {
        let (count, rest) = split_number(value);
        let has_count = rest.len() < value.len();
        let nanos = match (self, rest) {
            (_, []) if !has_count => Err(Fault::Empty),
            (_, [b'-', ..]) if !has_count => Err(Fault::Negative),
            (Self::Grpc, [b'.', ..]) => Err(Fault::Fraction),
            (Self::Grpc, _) if !has_count => Err(Fault::NotANumber),
            (Self::Grpc, unit) => grpc_unit(count, unit).map(|unit| count.saturating_mul(unit)),
            (_, b".") if !has_count => Err(Fault::NotANumber),
            (Self::Milliseconds, fraction) => decimal(count, fraction, MILLI),
            (Self::Seconds, fraction) => decimal(count, fraction, SECOND),
        };
        nanos.map(Duration::from_nanos)
    }

    /// Writes `budget`, rounded down, and returns the value with the duration that it stands for.
    ///
    /// Returns `None` if rounding leaves zero, because some peers read zero as no limit.
    #[inline]
    pub(super) fn write(self, budget: Duration) -> Option<(HeaderValue, Duration)> {
        let nanos = budget.min(MAX_STAMP).as_nanos() as u64;
        let millis = nanos / MILLI;
        let whole = |count: u64, unit| (count.into(), count * unit);
        let (value, written) = match self {
            Self::Grpc => (nanos > 0).then(|| write_grpc(nanos))?,
            _ if millis == 0 => return None,
            Self::Milliseconds => whole(millis.min(MAX_COUNT), MILLI),
            Self::Seconds if millis > MAX_COUNT => whole(nanos / SECOND, SECOND),
            Self::Seconds => {
                let text = format!("{}.{:03}", millis / 1000, millis % 1000);
                (text.try_into().ok()?, millis * MILLI)
            }
        };
        Some((value, Duration::from_nanos(written)))
    }

    /// Describes `fault`, with a value that would have been right.
    pub(super) fn explain(self, fault: Fault, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match fault {
            Fault::Empty => "the value is empty",
            Fault::Negative => "the value is negative",
            Fault::NotANumber => "the value is not a number",
            Fault::Fraction => "the number has a fraction",
            Fault::NoUnit => "the unit is missing",
            Fault::UnknownUnit { .. } => "the unit is unknown",
        })?;
        match self {
            Self::Milliseconds => f.write_str("; expected milliseconds, such as 1500"),
            Self::Seconds => f.write_str("; expected seconds, such as 1.5"),
            Self::Grpc => {
                let (count, unit) = match fault {
                    Fault::UnknownUnit { meant: Some(meant) } => meant,
                    _ => (500, 'm'),
                };
                write!(
                    f,
                    "; expected a whole number and one of the case-sensitive units \
                     H, M, S, m (milliseconds), u, n, such as {count}{unit}"
                )
            }
        }
    }
}

fn split_number(mut text: &[u8]) -> (u64, &[u8]) {
    let mut number = 0_u64;
    while let [digit @ b'0'..=b'9', rest @ ..] = text {
        number = number.saturating_mul(10).saturating_add(u64::from(digit - b'0'));
        text = rest;
    }
    (number, text)
}

fn grpc_unit(count: u64, unit: &[u8]) -> Result<u64, Fault> {
    if let Some(&(_, nanos)) = GRPC_UNITS.iter().find(|(letter, _)| [*letter] == unit) {
        return Ok(nanos);
    }
    let meant = match unit.trim_ascii() {
        b"" => return Err(Fault::NoUnit),
        b"h" => Some('H'),
        b"s" => Some('S'),
        b"ms" => Some('m'),
        b"us" => Some('u'),
        b"ns" => Some('n'),
        _ => None,
    };
    Err(Fault::UnknownUnit { meant: meant.map(|unit| (count.min(MAX_COUNT), unit)) })
}

/// JavaScript clients send fractions of a millisecond as they are, so both formats take them.
fn decimal(whole: u64, fraction: &[u8], unit: u64) -> Result<u64, Fault> {
    let digits = match fraction {
        [] => fraction,
        [b'.', digits @ ..] if digits.iter().all(u8::is_ascii_digit) => digits,
        _ => return Err(Fault::NotANumber),
    };
    let mut nanos = whole.saturating_mul(unit);
    let mut place = unit;
    for digit in digits.iter().take(9) {
        place /= 10;
        nanos = nanos.saturating_add(u64::from(digit - b'0') * place);
    }
    Ok(nanos)
}

#[inline]
fn write_grpc(nanos: u64) -> (HeaderValue, u64) {
    let (count, letter, unit) = match nanos {
        _ if nanos <= MAX_COUNT => (nanos, b'n', 1),
        // A value that repeats costs one byte in HPACK, where a new one evicts other headers.
        _ if nanos / MILLI <= MAX_COUNT => (nanos / MILLI, b'm', MILLI),
        _ => (nanos / SECOND, b'S', SECOND),
    };
    if let Some(value) = (unit == MILLI).then(|| get_static_millis(count)).flatten() {
        return (value, count * unit);
    }
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(count).as_bytes();
    let mut text = [letter; 9];
    text[..digits.len()].copy_from_slice(digits);
    let value = HeaderValue::from_bytes(&text[..=digits.len()]);
    (value.expect("digits and a letter are a valid value"), count * unit)
}
