//! Validates the patterns of routes.

use matchit::Router;

use super::error::Error;

/// matchit panics above this count.
const MAX_PARAMETER_COUNT: usize = 25;

/// Inserts `value` at `pattern`, unless `pattern` is malformed or conflicts with another.
pub(super) fn insert_route<T>(
    router: &mut Router<T>,
    pattern: &str,
    value: T,
) -> Result<(), Error> {
    let to_error = |cause: &str| Error::for_route(pattern, cause);
    if !pattern.starts_with('/') {
        return Err(to_error("a pattern starts with `/`, as in `/shop.Orders/Place`"));
    }
    if pattern.split('/').any(|segment| segment.starts_with([':', '*'])) {
        return Err(to_error("write a parameter as `{name}`, and a wildcard as `{*name}`"));
    }
    let parameter_count = pattern.replace("{{", "").replace("{*", "").matches('{').count();
    if parameter_count > MAX_PARAMETER_COUNT {
        return Err(to_error(&format!(
            "parameter count ({parameter_count}) is above the limit ({MAX_PARAMETER_COUNT})"
        )));
    }
    router.insert(pattern, value).map_err(|cause| Error::for_route(pattern, cause))
}

/// Validates each pattern once as a builder appends routes, which keeps set-up time linear.
#[derive(Clone, Debug, Default)]
pub(super) struct PatternValidator {
    router: Router<()>,
    validated_count: usize,
}

impl PatternValidator {
    pub(super) fn validate_appended<S>(&mut self, routes: &[(String, S)]) -> Result<(), Error> {
        for (pattern, _) in &routes[self.validated_count..] {
            insert_route(&mut self.router, pattern, ())?;
            self.validated_count += 1;
        }
        Ok(())
    }
}
