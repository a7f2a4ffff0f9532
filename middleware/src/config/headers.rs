//! Merges a route's timeout headers with those of its layer.

use crate::wire::TimeoutHeader;

/// One entry of the `headers` setting.
#[derive(Clone, Debug)]
pub(crate) struct HeaderSetting {
    pub(crate) header: TimeoutHeader,
    pub(crate) is_enabled: bool,
}

/// Each of `settings` replaces or removes the header of `base` that has the same name.
pub(crate) fn merge_headers(
    base: &[TimeoutHeader],
    settings: &[HeaderSetting],
) -> Vec<TimeoutHeader> {
    let inherited = base
        .iter()
        .filter(|header| settings.iter().all(|setting| setting.header.name() != header.name()));
    let enabled = settings.iter().filter(|setting| setting.is_enabled);
    inherited.chain(enabled.map(|setting| &setting.header)).cloned().collect()
}
