//! One life of an owner, and how long it can be trusted. `docs/durability.md` has the argument.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::wire::Incarnation;
use crate::base::runtime::Runtime;

/// A directory as it knows itself, or as a client knows it that has met no other in between.
pub(crate) struct KnownOwner {
    pub(super) incarnation: Incarnation,
    /// There is one if the directory has a store.
    pub(crate) validity: Option<Validity>,
    has_restarted: AtomicBool,
}

impl KnownOwner {
    pub(super) fn new(incarnation: Incarnation, validity: Option<Validity>) -> Arc<Self> {
        Arc::new(Self {
            incarnation,
            validity,
            has_restarted: AtomicBool::new(false),
        })
    }

    /// Whether the client has met another directory since.
    #[inline]
    pub(super) fn has_restarted(&self) -> bool {
        self.has_restarted.load(Relaxed)
    }

    pub(super) fn mark_restarted(&self) {
        self.has_restarted.store(true, Relaxed);
    }
}

/// The time before which no later life of the owner serves, on this host's clock.
pub(crate) struct Validity {
    runtime: Runtime,
    origin: Instant,
    /// In nanoseconds from `origin`.
    until: AtomicU64,
    extended: Notify,
    checks: Checks,
}

/// Numbers the readings of the clock, so that calls which run together can share one.
#[derive(Default)]
#[repr(align(128))]
struct Checks {
    begun: AtomicU64,
    /// The highest number of a reading that has found the life valid.
    passed: AtomicU64,
}

/// The start of a call, for [`Validity::has_held_since`].
#[derive(Clone, Copy)]
pub(crate) struct CallStart(u64);

impl Validity {
    /// One that has run out.
    pub(super) fn new(runtime: &Runtime) -> Self {
        Self {
            runtime: runtime.clone(),
            origin: runtime.now(),
            until: AtomicU64::new(0),
            extended: Notify::new(),
            checks: Checks::default(),
        }
    }

    pub(crate) fn until(&self) -> Instant {
        self.origin + Duration::from_nanos(self.until.load(Relaxed))
    }

    pub(super) fn time_left(&self) -> Duration {
        self.until().saturating_duration_since(self.runtime.now())
    }

    pub(super) fn holds(&self) -> bool {
        self.runtime.now() < self.until()
    }

    /// Takes in an answer that gives `left`, to a question from `asked_at`.
    pub(super) fn extend(&self, asked_at: Instant, left: Duration) {
        let until = (asked_at + left).saturating_duration_since(self.origin);
        self.until.fetch_max(until.as_nanos() as u64, Relaxed);
        self.extended.notify_waiters();
    }

    /// Waits until it holds.
    pub(super) async fn wait(&self) {
        loop {
            let extended = self.extended.notified();
            if self.holds() {
                return;
            }
            extended.await;
        }
    }

    #[inline]
    pub(crate) fn call_start(&self) -> CallStart {
        CallStart(self.checks.begun.load(SeqCst))
    }

    /// Whether it has held at some moment since `start`. It reads the clock only if no other call
    /// has done so in that time.
    #[inline]
    pub(crate) fn has_held_since(&self, start: CallStart) -> bool {
        self.checks.passed.load(Relaxed) > start.0 || self.check()
    }

    fn check(&self) -> bool {
        let number = self.checks.begun.fetch_add(1, SeqCst) + 1;
        // This is the fast path, so it does not enter the runtime. Only paused clocks can differ.
        let holds = Instant::now() < self.until();
        if holds {
            // If this overwrites a higher number, that costs only another reading.
            self.checks.passed.store(number, Relaxed);
        }
        holds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_reading_serves_only_the_calls_that_began_before_it() {
        let validity = Validity::new(&Runtime::try_current().unwrap());
        assert!(!validity.has_held_since(validity.call_start()));
        validity.extend(Instant::now(), Duration::from_secs(1));
        let (first, second) = (validity.call_start(), validity.call_start());
        assert!(validity.has_held_since(first));
        let later = validity.call_start();

        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(validity.has_held_since(second));
        assert!(!validity.has_held_since(later));
    }
}
