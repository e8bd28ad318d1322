//! How much scratch memory one connection may borrow at a time.
//!
//! A caller's future borrows only while there is room. A background task may also borrow if no other
//! background task of its connection holds a loan. Such tasks are never parked, so a connection
//! always makes progress, whatever parked futures and other connections hold.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

use super::Budget;

/// The most bytes that one connection borrows.
pub(super) const CEILING: usize = 1 << 20;
/// Up to this many bytes, a connection borrows however much the others hold.
const FLOOR: usize = 16 << 10;

/// One connection's account of scratch memory.
#[derive(Debug)]
pub(crate) struct Window {
    budget: Arc<Budget>,
    /// The bytes of all its loans.
    lent: AtomicUsize,
    background_loans: AtomicUsize,
    background_repaid: Notify,
}

/// The right to hold the scratch buffers of one operation or batch. Dropping it repays it.
#[derive(Debug)]
pub(crate) struct Loan {
    window: Arc<Window>,
    bytes: usize,
    is_background: bool,
    is_withdrawn: bool,
}

impl Window {
    pub(crate) fn new(budget: &Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            budget: Arc::clone(budget),
            lent: AtomicUsize::new(0),
            background_loans: AtomicUsize::new(0),
            background_repaid: Notify::new(),
        })
    }

    /// A loan for a caller's future, if there is room.
    pub(crate) fn try_lend(self: &Arc<Self>, bytes: usize) -> Option<Loan> {
        self.has_room(bytes).then(|| self.open_loan(bytes, false))
    }

    /// A loan for a background task. Only one task of a connection may wait here at a time.
    pub(crate) async fn lend(self: &Arc<Self>, bytes: usize) -> Loan {
        while !self.has_room(bytes) && self.background_loans.load(SeqCst) > 0 {
            self.background_repaid.notified().await;
        }
        self.background_loans.fetch_add(1, SeqCst);
        self.open_loan(bytes, true)
    }

    /// Threads that ask at the same moment may all hear yes, which costs one loan more for each.
    fn has_room(&self, bytes: usize) -> bool {
        let total = self.lent.load(SeqCst) + bytes;
        total <= FLOOR || (total <= CEILING && self.budget.has_room(bytes))
    }

    fn open_loan(self: &Arc<Self>, bytes: usize, is_background: bool) -> Loan {
        self.lent.fetch_add(bytes, SeqCst);
        self.budget.lend(bytes);
        Loan {
            window: Arc::clone(self),
            bytes,
            is_background,
            is_withdrawn: false,
        }
    }
}

impl Loan {
    /// Ends a loan for which no memory could be had. That frees nothing, so it wakes nobody.
    pub(crate) fn withdraw(mut self) {
        self.is_withdrawn = true;
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let window = &self.window;
        window.lent.fetch_sub(self.bytes, SeqCst);
        match self.is_withdrawn {
            true => window.budget.withdraw(self.bytes),
            false => window.budget.repay(self.bytes),
        }
        if self.is_background {
            window.background_loans.fetch_sub(1, SeqCst);
            window.background_repaid.notify_one();
        }
    }
}
