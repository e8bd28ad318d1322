//! The order in which a connection's background work is staged: first come, first served.
//!
//! A turn that passes from task to task takes a round of the scheduler each time, and a card answers
//! sooner. Under a steady load, a line that had once formed would therefore never end. So each
//! newcomer polls the first two in line before it joins.

use std::collections::BTreeMap;

use tokio::sync::{Semaphore, SemaphorePermit};

use super::background::WorkHandle;
use crate::base::mutex::Mutex;

#[derive(Debug)]
pub(super) struct Turns {
    /// One permit, which Tokio hands on first come, first served. It is free only if nobody waits.
    permit: Semaphore,
    /// The work that has the turn or waits for it, oldest first.
    line: Mutex<BTreeMap<u64, WorkHandle>>,
}

/// A place in the line. Dropping it leaves the line, and passes the turn on if it had come.
#[derive(Debug)]
pub(super) struct Turn<'a> {
    turns: &'a Turns,
    number: u64,
    permit: Option<SemaphorePermit<'a>>,
}

impl Turns {
    pub(super) fn new() -> Self {
        Self {
            permit: Semaphore::new(1),
            line: Mutex::default(),
        }
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.permit.available_permits() == 0
    }

    /// Waits for the turn of `work`, which must be what polls this.
    pub(super) async fn take(&self, work: WorkHandle) -> Turn<'_> {
        let mut turn = self.line_up(work);
        turn.permit = self.permit.acquire().await.ok();
        turn
    }

    fn line_up(&self, work: WorkHandle) -> Turn<'_> {
        let mut line = self.line.lock();
        let number = line.last_key_value().map_or(0, |(last, _)| last + 1);
        line.insert(number, work);
        Turn {
            turns: self,
            number,
            permit: None,
        }
    }

    /// Lets up to two leave the line, so that it shrinks even if the caller then joins it.
    pub(super) fn shorten(&self) {
        for _ in (0..2).take_while(|_| self.has_waiters()) {
            let first = self.line.lock().values().next().cloned();
            first.inspect(WorkHandle::advance);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.turns.line.lock().remove(&self.number);
    }
}
