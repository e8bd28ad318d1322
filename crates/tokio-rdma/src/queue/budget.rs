//! Tokio's cooperative budget, for results that come while their task runs.
//!
//! Where there are several workers, a task that keeps many operations pending may always find one that
//! has ended, and would keep its worker for ever. So each result spends a unit of the budget.

use std::mem;
use std::task::{Context, Poll, Waker};

use tokio::task::coop::{self, RestoreOnPending};

/// Takes a unit, if any is left. Dropping it gives it back, unless `made_progress` has been called.
#[inline(always)]
pub(super) fn take_unit() -> Option<RestoreOnPending> {
    match coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(unit) => Some(unit),
        Poll::Pending => None,
    }
}

/// One operation's use of the budget.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Budget {
    has_yielded: bool,
}

impl Budget {
    /// Spends a unit. If there is none, the operation has to yield, though only once: another executor
    /// inside `block_on` never renews the budget.
    ///
    /// To yield, the caller must wake its own task at once. Tokio would defer that wake-up, so a
    /// `FuturesUnordered` would not notice the yield, and would poll all its futures for each 128 results.
    pub(super) fn demands_yield(&mut self) -> bool {
        match take_unit() {
            Some(unit) => {
                unit.made_progress();
                false
            }
            None => !mem::replace(&mut self.has_yielded, true),
        }
    }
}
