//! The crate's mutex, which loom replaces when it checks the queues.

use std::sync::PoisonError;
#[cfg(not(all(test, tokio_rdma_loom)))]
use std::sync::{Mutex as Inner, MutexGuard};

#[cfg(all(test, tokio_rdma_loom))]
use loom::sync::{Mutex as Inner, MutexGuard};

/// A mutex that ignores poison: teardown has to run even while a panic unwinds.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(Inner<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Inner::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
