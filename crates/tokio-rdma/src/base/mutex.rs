//! The crate's mutex, which loom replaces when it checks the queues.
//!
//! It has no poison: teardown must run while a panic unwinds, and the checks for it would cost
//! every operation.

#[cfg(not(all(test, tokio_rdma_loom)))]
pub(crate) use parking_lot::{Mutex, MutexGuard};

#[cfg(all(test, tokio_rdma_loom))]
pub(crate) use {loom::sync::MutexGuard, modelled::Mutex};

#[cfg(all(test, tokio_rdma_loom))]
mod modelled {
    #[derive(Debug, Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> super::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        /// It waits, since a caller that tries again and again would give loom no end of runs.
        pub(crate) fn try_lock(&self) -> Option<super::MutexGuard<'_, T>> {
            Some(self.lock())
        }
    }
}
