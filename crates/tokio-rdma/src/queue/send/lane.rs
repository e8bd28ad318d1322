//! The operations of one lane, from their submission until their futures claim them.

use std::collections::VecDeque;
use std::mem;
use std::task::Waker;

use tokio_rdma_device::{Opcode, SendFlags};

use super::chain::Chain;
use super::combine::Combiner;
use super::pieces::Cursor;
use super::short_reads::Marks;
use super::slots::{BatchRole, NIL, SlotId, Slots, Stage};
use super::wave::Wave;
use super::{SendQueue, WORK_LIMIT};
use crate::base::error::Outcome;
use crate::base::stats::Stats;
use crate::memory::{Buffer, Payload};
use crate::queue::{Deferred, Finished, Operation};

/// Names one of a queue's lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::queue) struct LaneId(u8);

impl LaneId {
    /// For transfers and batches, and for atomics wherever workers have no lanes of their own.
    pub(in crate::queue) const SHARED: Self = Self(0);
    /// For small operations that must not wait behind bulk data.
    pub(in crate::queue) const URGENT: Self = Self(1);
    /// How many threads get a lane each. Further threads share them.
    pub(in crate::queue) const WORKERS: usize = 64;

    #[inline]
    pub(in crate::queue) fn of_worker(worker: usize) -> Self {
        Self(2 + (worker % Self::WORKERS) as u8)
    }

    /// Whose lane it is, unless it is the shared or the urgent one.
    #[inline]
    pub(in crate::queue) fn worker(self) -> Option<usize> {
        usize::from(self.0).checked_sub(2)
    }
}

#[derive(Debug)]
pub(in crate::queue) struct Lane {
    pub(super) id: LaneId,
    pub(super) slots: Slots,
    pub(super) chain: Chain,
    pub(super) combiner: Combiner,
    /// How much of the first transfer in line has been posted.
    pub(super) cursor: Cursor,
    pub(super) marks: Marks,
    /// How many of its requests the device holds.
    pub(super) posted: u32,
    /// The line cannot move until [`unblock`](Self::unblock) says that there may be room.
    pub(super) is_blocked: bool,
    /// The slots and prior values of requests that have succeeded, until they are delivered.
    results: VecDeque<(SlotId, u64)>,
    wave: Wave,
}

impl Lane {
    pub(in crate::queue) fn new(id: LaneId, combines: bool) -> Self {
        Self {
            id,
            slots: Slots::new(),
            chain: Chain::default(),
            combiner: Combiner::new(combines),
            cursor: Cursor::default(),
            marks: Marks::default(),
            posted: 0,
            is_blocked: false,
            results: VecDeque::new(),
            wave: Wave::default(),
        }
    }

    pub(in crate::queue) fn id(&self) -> LaneId {
        self.id
    }

    /// Puts a single atomic at the end of the line, and says whether it is likely to be combined.
    #[inline(always)]
    pub(in crate::queue) fn push_atomic(
        &mut self,
        opcode: Opcode,
        waker: Option<Waker>,
    ) -> (SlotId, bool) {
        let will_combine = self.combiner.note(opcode);
        let (id, slot) = self.slots.push_bare(opcode, BatchRole::Alone);
        // A free slot has no waker, so there is none to drop.
        mem::forget(mem::replace(&mut slot.waker, waker));
        (id, will_combine)
    }

    /// Puts a pipeline's atomic at the end of the line.
    #[inline(always)]
    pub(in crate::queue) fn push_bare(&mut self, opcode: Opcode) -> SlotId {
        self.slots.push_bare(opcode, BatchRole::Follows).0
    }

    /// Puts a pipeline's transfer at the end of the line, and takes its `payload`.
    #[inline(always)]
    pub(in crate::queue) fn push_transfer(
        &mut self,
        opcode: Opcode,
        flags: SendFlags,
        payload: &mut Payload,
    ) -> SlotId {
        let (id, slot) = self.slots.push_bare(opcode, BatchRole::Follows);
        slot.flags = flags;
        mem::swap(&mut slot.payload, payload);
        id
    }

    /// Puts any operation at the end of the line.
    pub(in crate::queue) fn push(&mut self, operation: Operation, role: BatchRole) -> SlotId {
        if role == BatchRole::Alone {
            self.combiner.note(operation.opcode);
        }
        self.slots.push(operation, role)
    }

    /// Gives an operation a slot, but no place in line until it is [let in](Self::let_in).
    pub(in crate::queue) fn hold_back(&mut self, operation: Operation, role: BatchRole) -> SlotId {
        let id = self.push(operation, role);
        self.slots.unlink(id);
        self.slots[id].stage = Stage::HeldBack;
        id
    }

    /// The flags and the payload of an operation that is held back.
    pub(in crate::queue) fn held_back(&mut self, id: SlotId) -> (SendFlags, &mut Payload) {
        let slot = &mut self.slots[id];
        assert_eq!(
            slot.stage,
            Stage::HeldBack,
            "the device may have its memory"
        );
        (slot.flags, &mut slot.payload)
    }

    pub(in crate::queue) fn let_in(&mut self, id: SlotId) {
        self.slots[id].stage = Stage::Waiting;
        self.slots.link(id);
    }

    /// Counts requests that have no slot as its own, until they are retired.
    pub(in crate::queue) fn adopt(&mut self, requests: u32) {
        self.posted += requests;
    }

    /// Lets an operation run to its end with no future to claim it.
    pub(in crate::queue) fn abandon(&mut self, id: SlotId) {
        self.slots[id].abandoned = true;
    }

    pub(in crate::queue) fn has_waiting(&self) -> bool {
        self.slots.first().is_some()
    }

    /// Whether the first in line has been dropped after its operation or its batch had begun.
    pub(in crate::queue) fn starts_with_abandoned(&self) -> bool {
        self.slots
            .first()
            .is_some_and(|id| self.slots[id].abandoned)
    }

    /// Whether building a chain now might give one.
    pub(in crate::queue) fn may_post(&self) -> bool {
        self.has_waiting() && !self.is_blocked
    }

    pub(in crate::queue) fn has_results(&self) -> bool {
        !self.results.is_empty()
    }

    /// How many requests its callers keep going: those in flight, and one for each woken task.
    pub(in crate::queue) fn window(&self) -> u32 {
        self.posted + self.wave.size()
    }

    /// Whether each of its operations has ended.
    pub(in crate::queue) fn is_idle(&self) -> bool {
        self.posted == 0 && !self.has_waiting() && !self.has_results()
    }

    /// Whether waiting would not make the next chain longer: no reply is due, and no woken task.
    #[inline]
    pub(in crate::queue) fn has_nothing_to_wait_for(&self) -> bool {
        self.posted == 0 && self.wave.has_passed()
    }

    /// Whether the driver should hold the post back for one more turn, for the sake of the wave.
    pub(in crate::queue) fn should_delay_post(&mut self) -> bool {
        self.wave.should_delay_post()
    }

    pub(in crate::queue) fn block(&mut self) {
        self.is_blocked = true;
    }

    pub(in crate::queue) fn unblock(&mut self) {
        self.is_blocked = false;
    }

    /// Takes the results of its oldest requests, up to `last` or the first of another lane. All
    /// requests up to `last` must have succeeded.
    ///
    /// With `deferred` it also [delivers](Self::deliver) them. It can stop early, and gives false if
    /// it took none, because the device has left out all or a part of what the oldest was to fetch.
    #[inline(never)]
    pub(in crate::queue) fn retire(
        &mut self,
        send: &mut SendQueue,
        mut last: u64,
        stats: &mut Stats,
        deferred: Option<&mut Deferred>,
    ) -> bool {
        let (in_flight, posted) = (&mut send.in_flight, self.posted);
        if !self.marks.is_empty()
            && let Some(short) = self.marks.first_short(last, &mut self.slots, in_flight)
        {
            if short == in_flight.head() {
                return false;
            }
            last = short - 1;
        }
        match deferred {
            Some(deferred) if self.results.is_empty() && deferred.wake_count() < WORK_LIMIT => {
                let (wave, woken) = (self.wave.number(), deferred.wake_count());
                let (slots, mut unwoken) = (&mut self.slots, 0);
                self.posted -= in_flight.retire(last, self.id, stats, |id, prior| {
                    finish(slots, id, prior, wave, &mut unwoken, deferred)
                });
                self.wave.grow(deferred.wake_count() - woken + unwoken);
            }
            deferred => {
                self.posted -= in_flight.retire(last, self.id, stats, |id, prior| {
                    self.results.push_back((id, prior))
                });
                deferred
                    .into_iter()
                    .for_each(|deferred| self.deliver(deferred));
            }
        }
        self.posted < posted
    }

    /// Finishes the operations whose results are here, oldest first, and wakes their tasks. It stops
    /// early once `deferred` holds [`WORK_LIMIT`] tasks.
    pub(in crate::queue) fn deliver(&mut self, deferred: &mut Deferred) {
        if self.has_results() {
            self.deliver_up_to(WORK_LIMIT, deferred);
        }
    }

    #[inline(never)]
    fn deliver_up_to(&mut self, limit: usize, deferred: &mut Deferred) {
        let (wave, woken, mut unwoken) = (self.wave.number(), deferred.wake_count(), 0);
        while deferred.wake_count() < limit
            && let Some((id, prior)) = self.results.pop_front()
        {
            finish(&mut self.slots, id, prior, wave, &mut unwoken, deferred);
        }
        self.wave.grow(deferred.wake_count() - woken + unwoken);
    }

    /// Frees the slot of an operation without flags or payload, if it has succeeded, and
    /// gives the prior value. `id` may be [`NIL`].
    #[inline(always)]
    pub(in crate::queue) fn claim_prior(&mut self, id: SlotId) -> Option<u64> {
        let slot = self.slots.get_mut(id)?;
        let (Stage::Done(wave), prior) = (slot.stage, slot.value) else {
            return None;
        };
        self.slots.release_bare(id);
        self.wave.leave(wave);
        Some(prior)
    }

    /// Frees the slot of a transfer of a single buffer, if it has succeeded, and gives the buffer.
    #[inline(always)]
    pub(in crate::queue) fn claim_buffer(&mut self, id: SlotId) -> Option<Buffer> {
        let slot = &mut self.slots[id];
        let (Stage::Done(wave), Payload::One(buffer)) = (slot.stage, &mut slot.payload) else {
            return None;
        };
        let buffer = mem::take(buffer);
        // What is left holds no memory, so there is nothing to drop.
        mem::forget(mem::take(&mut slot.payload));
        slot.flags = SendFlags::empty();
        self.slots.release_bare(id);
        self.wave.leave(wave);
        Some(buffer)
    }

    /// Whether the operation has ended, one way or the other.
    pub(in crate::queue) fn is_finished(&self, id: SlotId) -> bool {
        matches!(self.slots[id].stage, Stage::Done(_) | Stage::Failed(_))
    }

    /// Frees the slot of an operation that has ended.
    pub(in crate::queue) fn claim(&mut self, id: SlotId) -> Finished {
        debug_assert!(self.is_finished(id));
        if let Stage::Done(wave) = self.slots[id].stage {
            self.wave.leave(wave);
        }
        self.slots.release(id)
    }

    /// Whether the slot `id`, which may have been freed, has a scratch buffer and has not ended.
    pub(in crate::queue) fn uses_scratch(&self, id: SlotId) -> bool {
        self.slots.ids().contains(&id)
            && self.slots[id].payload.scratch_kind().is_some()
            && !self.is_finished(id)
    }

    /// Takes back the scratch buffers of those among `ids` that have ended. What a READ has brought
    /// waits for its future on the heap.
    pub(in crate::queue) fn evict(
        &mut self,
        ids: impl Iterator<Item = SlotId>,
        deferred: &mut Deferred,
    ) {
        for id in ids {
            if self.slots.ids().contains(&id) && self.is_finished(id) {
                let slot = &mut self.slots[id];
                let scratch = slot.payload.release_scratch(slot.opcode.fetches());
                deferred.discard(scratch.unwrap_or_default());
            }
        }
    }

    pub(in crate::queue) fn evict_all(&mut self, deferred: &mut Deferred) {
        self.evict(self.slots.ids(), deferred);
    }

    /// Makes `waker` the one to wake for `id`. The caller must drop the waker that this returns only
    /// after it has released the lock.
    #[must_use]
    pub(in crate::queue) fn set_waker(&mut self, id: SlotId, waker: &Waker) -> Option<Waker> {
        match &mut self.slots[id].waker {
            Some(known) if known.will_wake(waker) => None,
            place => place.replace(waker.clone()),
        }
    }

    /// Fails an operation as not applied, unless it has been posted. Says whether it did.
    pub(in crate::queue) fn withdraw(&mut self, id: SlotId, deferred: &mut Deferred) -> bool {
        match self.slots[id].stage {
            Stage::HeldBack => {}
            Stage::Waiting => {
                // The next in line may fit where this one did not.
                self.is_blocked &= self.slots.first() != Some(id);
                self.slots.unlink(id);
            }
            _ => return false,
        }
        self.fail(id, Outcome::NotApplied, deferred);
        true
    }

    /// Lets go of an operation or a batch. It is withdrawn if none of it has been posted, and
    /// otherwise all of it goes on: a batch is never cut short. Says whether any of it goes on.
    pub(in crate::queue) fn cancel(&mut self, ids: &[SlotId], deferred: &mut Deferred) -> bool {
        let is_waiting = |&id| matches!(self.slots[id].stage, Stage::HeldBack | Stage::Waiting);
        let withdraw = ids.first().is_some_and(is_waiting);
        let goes_on = !withdraw && ids.last().is_some_and(|&id| !self.is_finished(id));
        for &id in ids {
            deferred.discard_waker(self.slots[id].waker.take());
            if withdraw {
                self.withdraw(id, deferred);
            }
            match self.is_finished(id) {
                true => deferred.discard(self.claim(id).payload),
                false => self.abandon(id),
            }
        }
        goes_on
    }

    /// Fails all that has not succeeded. Unless the queue pair is `destroyed`, the memory of posted
    /// operations is leaked.
    pub(in crate::queue) fn fail_all(
        &mut self,
        send: &SendQueue,
        destroyed: bool,
        deferred: &mut Deferred,
    ) {
        self.deliver_up_to(usize::MAX, deferred);
        self.posted = 0;
        self.slots.clear_line();
        for id in self.slots.ids() {
            let slot = &mut self.slots[id];
            let outcome = match slot.stage {
                Stage::Posted(first) if first < send.in_flight.tail() => Outcome::Unknown,
                // A post that fails takes back the sequence numbers that the device never got.
                Stage::Posted(_) | Stage::Waiting | Stage::HeldBack => Outcome::NotApplied,
                Stage::Free | Stage::Done(_) | Stage::Failed(_) => continue,
            };
            if !destroyed && outcome == Outcome::Unknown {
                slot.payload.leak();
            }
            self.fail(id, outcome, deferred);
        }
    }

    fn fail(&mut self, id: SlotId, outcome: Outcome, deferred: &mut Deferred) {
        let slot = &mut self.slots[id];
        (slot.stage, slot.next) = (Stage::Failed(outcome), NIL);
        if slot.abandoned {
            discard(&mut self.slots, id, deferred);
        } else if let Some(waker) = slot.waker.take() {
            deferred.wake(waker);
        }
    }

    /// Gives back all its memory, if it holds no operation. The shared lane keeps the little that a
    /// keep-alive needs, so that an idle connection does not allocate for each.
    pub(in crate::queue) fn trim(&mut self) {
        let is_minimal = self.slots.ids().len() == 1 && self.chain.requests.capacity() <= 4;
        if self.is_idle() && self.slots.are_all_free() && !(self.id == LaneId::SHARED && is_minimal)
        {
            *self = Self::new(self.id, self.combiner.is_on);
        }
    }
}

/// Finishes the operations of a request that has succeeded, of which `id` is the first. `unwoken`
/// counts those whose futures will claim them without being woken.
#[inline(always)]
fn finish(
    slots: &mut Slots,
    mut id: SlotId,
    prior: u64,
    wave: u64,
    unwoken: &mut usize,
    deferred: &mut Deferred,
) {
    while let Some(slot) = slots.get_mut(id) {
        let next = slot.next;
        slot.value = slot.value.wrapping_add(prior);
        slot.stage = Stage::Done(wave);
        match slot.waker.take() {
            Some(waker) => deferred.wake(waker),
            None if slot.abandoned => discard(slots, id, deferred),
            None => *unwoken += 1,
        }
        id = next;
    }
}

/// Frees a slot that no future will claim.
#[cold]
#[inline(never)]
fn discard(slots: &mut Slots, id: SlotId, deferred: &mut Deferred) {
    deferred.discard(slots.release(id).payload);
}
