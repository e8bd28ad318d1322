//! The mutex of the data path, whose release is a plain store.
//!
//! A mutex that parks its waiters has to learn of them when it is released, which takes a second
//! atomic read-modify-write. On some CPUs those are half of what an operation costs. These locks are
//! held briefly, so waiters poll instead, as they do for the locks inside the providers.
#![cfg_attr(
    not(all(test, tokio_rdma_loom)),
    expect(unsafe_code, reason = "it implements a raw lock")
)]

#[cfg(not(all(test, tokio_rdma_loom)))]
pub(crate) use self::polled::{Mutex, MutexGuard};
#[cfg(all(test, tokio_rdma_loom))]
pub(crate) use crate::base::mutex::{Mutex, MutexGuard};

/// Keeps a value from sharing a cache line, or a prefetched pair of them, with any other.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

#[cfg(not(all(test, tokio_rdma_loom)))]
mod polled {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Duration;
    use std::{hint, thread};

    use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

    pub(crate) type Mutex<T> = lock_api::Mutex<RawLock, T>;
    pub(crate) type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

    #[derive(Debug)]
    pub(crate) struct RawLock(AtomicBool);

    // SAFETY: only the one caller whose swap finds false holds the lock, until it stores false. That
    // store releases, and the next successful swap acquires.
    unsafe impl RawMutex for RawLock {
        const INIT: Self = Self(AtomicBool::new(false));
        type GuardMarker = GuardNoSend;

        #[inline(always)]
        fn lock(&self) {
            if !self.try_lock() {
                self.lock_contended();
            }
        }

        #[inline(always)]
        fn try_lock(&self) -> bool {
            !self.0.swap(true, Ordering::Acquire)
        }

        /// It touches nothing after its store, so the next holder may free the lock.
        #[inline(always)]
        unsafe fn unlock(&self) {
            self.0.store(false, Ordering::Release);
        }
    }

    impl RawLock {
        #[cold]
        fn lock_contended(&self) {
            let mut tries = 0_u32;
            while self.0.load(Ordering::Relaxed) || !self.try_lock() {
                tries = tries.saturating_add(1);
                match tries {
                    // Looking less often lets the holder keep the cache lines for its next turns.
                    ..8 => (0..1 << tries.min(4)).for_each(|_| hint::spin_loop()),
                    8..200 => thread::yield_now(),
                    // The holder is off its CPU, and a yield does not help one of lower priority.
                    200.. => thread::sleep(Duration::from_micros(20)),
                }
            }
        }
    }
}
