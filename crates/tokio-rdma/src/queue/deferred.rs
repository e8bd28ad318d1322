//! Work that runs code of the user's, and so has to wait until all locks are released.

use std::cell::Cell;
use std::task::{RawWakerVTable, Waker};

use smallvec::SmallVec;

use super::cq::inbox::Job;
use super::spare_wakers;
use crate::base::panic::catch_panic;
use crate::memory::Payload;

/// Tasks to wake and values to drop. The caller must [`run`](Self::run) it once it holds no lock.
#[derive(Debug, Default)]
pub(super) struct Deferred {
    wakers: Vec<Waker>,
    /// The job of a lane whose tasks are about to be woken. Doing it now would only put off its post.
    pub(super) premature_job: Option<Job>,
    /// These have room for one without allocating, which is what cancelling an operation needs.
    stale_wakers: SmallVec<[Waker; 1]>,
    payloads: SmallVec<[Payload; 1]>,
}

impl Deferred {
    /// Collects what `work` defers and then runs it, in a list that this thread keeps for reuse.
    pub(super) fn around<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        thread_local!(static SPARE: Cell<Vec<Waker>> = const { Cell::new(Vec::new()) });
        // A future can be dropped while its thread ends, when the list has gone already.
        let mut deferred = Self {
            wakers: SPARE.try_with(Cell::take).unwrap_or_default(),
            ..Self::default()
        };
        let result = work(&mut deferred);
        deferred.run();
        let _ = SPARE.try_with(|spare| spare.set(deferred.wakers));
        result
    }

    #[inline]
    pub(super) fn wake(&mut self, waker: Waker) {
        self.wakers.push(waker);
    }

    /// How many tasks it will wake.
    #[inline]
    pub(super) fn wake_count(&self) -> usize {
        self.wakers.len()
    }

    pub(super) fn discard_waker(&mut self, waker: Option<Waker>) {
        self.stale_wakers.extend(waker);
    }

    pub(super) fn discard(&mut self, payload: Payload) {
        if !matches!(payload, Payload::None) {
            self.payloads.push(payload);
        }
    }

    /// Wakes the first `count` tasks.
    pub(super) fn wake_some(&mut self, count: usize) {
        for waker in self.wakers.drain(..count.min(self.wakers.len())) {
            catch_panic(|| waker.wake());
        }
    }

    /// Wakes the tasks and keeps their wakers as [spares](spare_wakers), if it can.
    pub(super) fn wake_and_keep(&mut self, vtable: &RawWakerVTable) {
        spare_wakers::wake_and_keep(&mut self.wakers, vtable);
    }

    #[inline(never)]
    fn wake_all(&mut self) {
        let mut wakers = self.wakers.drain(..);
        // After a panic this goes on with the next one.
        while wakers.len() > 0 {
            catch_panic(|| wakers.by_ref().for_each(Waker::wake));
        }
    }

    /// Wakes and drops. A waker or a destructor that panics must not cost other operations their
    /// wake-up, or other connections their driver, so each panic is caught.
    #[inline(always)]
    pub(super) fn run(&mut self) {
        if !self.wakers.is_empty() {
            self.wake_all();
        }
        if !(self.stale_wakers.is_empty() && self.payloads.is_empty()) {
            self.drop_discarded();
        }
    }

    #[cold]
    fn drop_discarded(&mut self) {
        while let Some(waker) = self.stale_wakers.pop() {
            catch_panic(|| drop(waker));
        }
        while let Some(payload) = self.payloads.pop() {
            catch_panic(|| drop(payload));
        }
    }
}
