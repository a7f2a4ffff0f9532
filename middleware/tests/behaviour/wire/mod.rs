//! Header formats.

mod timeout_header;
