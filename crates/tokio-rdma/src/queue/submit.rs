//! The futures that wait on a lane. Each holds only indices: the lane owns the memory, so dropping
//! one is safe at any point, and forgetting one at worst leaks its slots.

use std::future::poll_fn;
use std::mem;
use std::task::{Context, Poll, Waker, ready};

use tokio::task::coop;
use tokio_rdma_device::Opcode;

use super::dispatch::PolledBy;
use super::lanes::{LaneCell, LaneGuard};
use super::self_poll::Caller;
use super::send::{BatchRole, NIL, SlotId};
use super::{Few, Finished, Operation, Queue, budget, spare_wakers};
use crate::base::error::Outcome;

/// The slots of an operation or a batch, which are cancelled if this is dropped with any in it.
pub(super) struct HeldSlots<'a> {
    queue: &'a Queue,
    cell: &'a LaneCell,
    pub(super) slots: Few<SlotId>,
    caller: Caller,
}

impl Queue {
    /// Runs any one operation.
    pub(crate) async fn execute(&self, operation: Operation) -> Finished {
        let mut held = HeldSlots::new(self, operation.urgent, !operation.opcode.needs_receive());
        {
            let mut lane = held.cell.lock();
            if !lane.phase.admits() {
                return operation.refused();
            }
            held.caller.polls_for_itself &= lane.lane.is_idle();
            held.slots.push(lane.push(operation, BatchRole::Alone));
            held.dispatch(lane);
        }
        poll_fn(|cx| {
            let mut lane = ready!(held.poll_last(cx));
            Poll::Ready(lane.lane.claim(held.slots.remove(0)))
        })
        .await
    }

    /// Submits `operations` side by side. All but the first follow it.
    pub(crate) async fn execute_all(
        &self,
        operations: Few<Operation>,
        first_role: BatchRole,
    ) -> Few<Finished> {
        let has_message = operations
            .iter()
            .any(|operation| operation.opcode.needs_receive());
        let mut held = HeldSlots::new(self, false, !has_message);
        {
            let mut lane = held.cell.lock();
            if operations.is_empty() || !lane.phase.admits() {
                return operations.into_iter().map(Operation::refused).collect();
            }
            held.caller.polls_for_itself &= lane.lane.is_idle();
            for (operation, role) in operations.into_iter().zip(first_role.and_followers()) {
                held.slots.push(lane.push(operation, role));
            }
            held.dispatch(lane);
        }
        held.claim_all().await
    }
}

impl<'a> HeldSlots<'a> {
    /// `may_poll` is false for a message: a reply usually follows, and the driver has to receive it.
    pub(super) fn new(queue: &'a Queue, is_urgent: bool, may_poll: bool) -> Self {
        Self {
            queue,
            cell: if is_urgent {
                queue.urgent_lane()
            } else {
                queue.lanes.shared()
            },
            slots: Few::new(),
            caller: Caller::begin(may_poll && queue.lanes.callers_help),
        }
    }

    fn dispatch(&self, lane: LaneGuard<'a>) {
        match self.caller.polls_for_itself {
            true => self.queue.post(self.cell, lane, PolledBy::Caller),
            false => self.queue.dispatch(self.cell, lane),
        }
    }

    pub(super) async fn claim_all(&mut self) -> Few<Finished> {
        poll_fn(|cx| {
            let mut lane = ready!(self.poll_last(cx));
            let slots = self.slots.drain(..);
            Poll::Ready(slots.map(|slot| lane.lane.claim(slot)).collect())
        })
        .await
    }

    /// Requests succeed in order and fail all together, so all have ended once the last has.
    fn poll_last(&mut self, cx: &mut Context<'_>) -> Poll<LaneGuard<'a>> {
        let last = self.slots[self.slots.len() - 1];
        let lane = ready!(
            self.queue
                .poll_finished(self.cell, last, &mut self.caller, cx)
        );
        self.caller.end();
        Poll::Ready(lane)
    }
}

impl Drop for HeldSlots<'_> {
    fn drop(&mut self) {
        if !self.slots.is_empty() {
            self.queue.cancel(self.cell, &self.slots);
        }
    }
}

/// One atomic. Atomics have a fast path, which moves no payload and takes one lock for each poll.
/// Dropping it cancels the operation.
#[derive(Debug)]
pub(crate) struct Atomic<'a> {
    /// Once it is submitted, this can be a sibling of the queue that it was made for.
    queue: &'a Queue,
    /// The lane that it was submitted to.
    cell: Option<&'a LaneCell>,
    /// It is [`NIL`] until it is submitted, and again once it has ended.
    slot: SlotId,
    caller: Caller,
}

impl<'a> Atomic<'a> {
    #[inline(always)]
    pub(crate) fn new(queue: &'a Queue) -> Self {
        Self {
            queue,
            cell: None,
            slot: NIL,
            caller: Caller::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn queue(&self) -> &'a Queue {
        self.queue
    }

    /// Chooses another queue, before it is submitted.
    #[inline(always)]
    pub(crate) fn redirect(&mut self, queue: &'a Queue) {
        self.queue = queue;
    }

    #[inline(always)]
    pub(crate) fn is_submitted(&self) -> bool {
        self.cell.is_some()
    }

    /// Submits it with the `waker` of its task, unless the caller may poll for itself or the queue
    /// refuses it. `opcode` is a closure so that it is built in its slot, and not copied there.
    #[inline(always)]
    pub(crate) fn try_submit(
        queue: &'a Queue,
        opcode: impl FnOnce() -> Opcode,
        is_urgent: bool,
        waker: &Waker,
    ) -> Option<Self> {
        if Caller::is_alone() && queue.lanes.callers_help {
            return None;
        }
        let waker = spare_wakers::clone_or_reuse(waker);
        let (queue, cell) = queue.place_for_atomic(is_urgent);
        let mut lane = cell.lock();
        if !lane.phase.admits() {
            return None;
        }
        let slot = lane.push_atomic(opcode(), Some(waker));
        queue.dispatch(cell, lane);
        Some(Self {
            queue,
            cell: Some(cell),
            slot,
            caller: Caller::begin(false),
        })
    }

    /// The first poll. If it stays pending and is not [submitted](Self::is_submitted), the next poll
    /// is a first one again.
    #[inline(always)]
    pub(crate) fn poll_submit(
        &mut self,
        opcode: impl Fn() -> Opcode,
        is_urgent: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<u64, Outcome>> {
        let Some(submitted) = Self::try_submit(self.queue, &opcode, is_urgent, cx.waker()) else {
            return self.poll_submit_slowly(opcode(), is_urgent, cx);
        };
        // There is no slot to give up, which the compiler cannot see.
        mem::forget(mem::replace(self, submitted));
        Poll::Pending
    }

    /// For a caller that may poll for itself, or that the queue refuses.
    #[inline(never)]
    fn poll_submit_slowly(
        &mut self,
        opcode: Opcode,
        is_urgent: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<u64, Outcome>> {
        let (queue, cell) = self.queue.place_for_atomic(is_urgent);
        let mut lane = cell.lock();
        if !lane.phase.admits() {
            drop(lane);
            return self.poll_refusal(cell, cx);
        }
        self.caller = Caller::begin(queue.lanes.callers_help && lane.lane.is_idle());
        (self.queue, self.cell) = (queue, Some(cell));
        self.slot = lane.push_atomic(opcode, None);
        match self.caller.polls_for_itself {
            true => self.queue.post(cell, lane, PolledBy::Caller),
            false => self.queue.dispatch(cell, lane),
        }
        self.poll_slowly(cell, cx)
    }

    /// It may yield, so that a loop which ignores errors cannot hold up its worker.
    #[cold]
    fn poll_refusal(
        &mut self,
        cell: &'a LaneCell,
        cx: &mut Context<'_>,
    ) -> Poll<Result<u64, Outcome>> {
        ready!(coop::poll_proceed(cx)).made_progress();
        self.cell = Some(cell);
        Poll::Ready(Err(Outcome::NotApplied))
    }

    /// Any later poll. Like an `async` block, it panics if it is polled after it has ended.
    #[inline(always)]
    pub(crate) fn poll_result(&mut self, cx: &mut Context<'_>) -> Poll<Result<u64, Outcome>> {
        match self.try_claim() {
            Some(prior) => Poll::Ready(Ok(prior)),
            None => self.poll_slowly(self.cell.expect("it has been submitted"), cx),
        }
    }

    /// Ends it with its prior value, if it has succeeded, and its caller neither polls for itself nor
    /// has run out of budget.
    #[inline(always)]
    pub(crate) fn try_claim(&mut self) -> Option<u64> {
        let cell = self.cell.filter(|_| !self.caller.polls_for_itself)?;
        match self.queue.lanes.need_budget {
            true => self.claim_within_budget(cell),
            false => self.claim(cell),
        }
    }

    #[inline(never)]
    fn claim_within_budget(&mut self, cell: &LaneCell) -> Option<u64> {
        let unit = budget::take_unit()?;
        self.claim(cell).inspect(|_| unit.made_progress())
    }

    #[inline(always)]
    fn claim(&mut self, cell: &LaneCell) -> Option<u64> {
        let prior = cell.lock().lane.claim_prior(self.slot)?;
        self.caller.end();
        self.slot = NIL;
        Some(prior)
    }

    #[inline(never)]
    fn poll_slowly(&mut self, cell: &LaneCell, cx: &mut Context<'_>) -> Poll<Result<u64, Outcome>> {
        assert!(
            self.slot != NIL,
            "the future of an atomic was polled after it had completed"
        );
        let mut lane = ready!(
            self.queue
                .poll_finished(cell, self.slot, &mut self.caller, cx)
        );
        self.caller.end();
        let slot = mem::replace(&mut self.slot, NIL);
        Poll::Ready(match lane.lane.claim_prior(slot) {
            Some(prior) => Ok(prior),
            None => lane.lane.claim(slot).result,
        })
    }

    #[cold]
    fn cancel(&self) {
        let cell = self.cell.expect("it has a slot, so it has been submitted");
        self.queue.cancel(cell, &[self.slot]);
    }

    /// Any poll of an ordinary atomic.
    pub(crate) fn poll(
        &mut self,
        opcode: Opcode,
        cx: &mut Context<'_>,
    ) -> Poll<Result<u64, Outcome>> {
        match self.is_submitted() {
            true => self.poll_result(cx),
            false => self.poll_submit(|| opcode, false, cx),
        }
    }
}

impl Drop for Atomic<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.slot != NIL {
            self.cancel();
        }
    }
}
