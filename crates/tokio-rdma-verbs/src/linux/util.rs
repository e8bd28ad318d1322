//! Helpers for locks, maps and callbacks.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock of this crate is held while a caller's code runs, so a poisoned one guards sound data.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work`, which may reach a caller's sink, waker or destructor, and survives its panic.
pub fn catch_panic(work: impl FnOnce()) {
    if panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
        tracing::error!("a callback panicked on an RDMA thread, which carries on");
    }
}

/// Removes an entry, and shrinks a map that has become mostly empty, at an amortised constant cost.
pub fn remove_and_shrink<V>(map: &mut HashMap<usize, V>, key: usize) -> Option<V> {
    let value = map.remove(&key);
    if map.capacity() > 16 && map.len() < map.capacity() / 8 {
        map.shrink_to(map.len() * 2);
    }
    value
}
