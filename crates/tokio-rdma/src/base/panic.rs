//! Keeps a panic in the user's code from unwinding through the library's.

use std::panic::{self, AssertUnwindSafe};

/// Runs a waker or a destructor of the user's. The panic hook reports a panic before it is caught.
#[inline]
pub(crate) fn catch_panic(users_code: impl FnOnce()) {
    drop(panic::catch_unwind(AssertUnwindSafe(users_code)));
}
