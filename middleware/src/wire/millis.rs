//! The `grpc-timeout` values below 100 s as static text, so that stamping a call allocates nothing.

use std::sync::OnceLock;

use http::HeaderValue;

/// The length of `99999m`. Shorter values are padded on the left.
const WIDTH: usize = 6;

/// A page of 100 values is written when one of them is first needed: 600 kB at most in all.
static PAGES: [OnceLock<String>; 1000] = [const { OnceLock::new() }; 1000];

/// Returns `None` from 100 s up.
#[inline]
pub(super) fn get_static_millis(millis: u64) -> Option<HeaderValue> {
    let (page_index, index) = ((millis / 100) as usize, (millis % 100) as usize);
    let page = PAGES.get(page_index)?.get_or_init(|| write_page(page_index));
    Some(HeaderValue::from_static(page[index * WIDTH..][..WIDTH].trim_ascii_start()))
}

#[cold]
fn write_page(page_index: usize) -> String {
    let mut page = String::with_capacity(100 * WIDTH);
    for millis in page_index * 100..(page_index + 1) * 100 {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(millis);
        page.extend([&"    "[digits.len() - 1..], digits, "m"]);
    }
    page
}
