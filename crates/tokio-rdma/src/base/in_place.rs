//! Builds a value where it is to stay.

use std::iter;

/// Unlike `push`, this makes room first, so the value is built in place. Copying one that has just
/// been built stalls the processor, for a tenth of what an add in a pipeline takes.
#[inline(always)]
pub(crate) fn push_with<T>(list: &mut Vec<T>, make: impl FnOnce() -> T) {
    list.extend(iter::once_with(make));
}
