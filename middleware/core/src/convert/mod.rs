//! Conversions into other crates' types, which the orphan rule allows only in this crate.

#[cfg(feature = "axum-0_8")]
mod axum;
mod code;
#[cfg(feature = "tonic-0_14")]
mod tonic;

pub use self::code::Code;
