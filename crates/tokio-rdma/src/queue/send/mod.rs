//! The send side of a connection, without I/O: what goes into a chain, which requests are
//! signalled, and what a completion or a failure means for each operation.

pub(super) mod combine;
pub(super) mod in_flight;
pub(super) mod pieces;
pub(super) mod slots;
pub(super) mod wave;

use std::mem;
use std::task::Waker;

use tokio_rdma_device::{Opcode, Remote, Segment, SendFlags, SendRequest};

use crate::base::error::Outcome;
use crate::base::stats::Stats;
use crate::base::verb::Verb;
use crate::queue::cq::wr_id::{QueueId, WrId};
use crate::queue::send::combine::{Combiner, Group};
use crate::queue::send::in_flight::{Cells, InFlight};
use crate::queue::send::pieces::{Cursor, Piece, PieceLimits};
use crate::queue::send::slots::{BatchRole, NIL, Slot, SlotId, Slots, Stage};
use crate::queue::send::wave::Wave;
use crate::queue::{Deferred, Finished};

/// A transfer this long takes far more time than a completion does.
const LONG_TRANSFER: u32 = 32 << 10;

/// What the send side of one connection may do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendLimits {
    /// Slots in the device's send queue.
    pub(crate) depth: u32,
    /// READs and atomics that may be posted at once.
    pub(crate) fetches: u32,
    pub(crate) piece: PieceLimits,
    pub(crate) inline: u32,
    pub(crate) combine: bool,
}

/// The requests of one post.
#[derive(Debug)]
pub(in crate::queue) struct Chain {
    pub(in crate::queue) requests: Vec<SendRequest>,
    /// The result cells, which are always there, and then the segments of transfers.
    pub(in crate::queue) segments: Vec<Segment>,
}

impl Chain {
    #[inline]
    fn signal_last(&mut self) {
        if let Some(last) = self.requests.last_mut() {
            last.flags |= SendFlags::SIGNALED;
        }
    }
}

#[derive(Debug)]
pub(in crate::queue) struct SendQueue {
    pub(in crate::queue) limits: SendLimits,
    ids: WrId,
    pub(in crate::queue) slots: Slots,
    pub(in crate::queue) in_flight: InFlight,
    pub(in crate::queue) wave: Wave,
    pub(in crate::queue) chain: Chain,
    combiner: Combiner,
    /// How much of the first transfer in line has been posted.
    cursor: Cursor,
    /// The first in line cannot go until a completion makes room.
    blocked: bool,
}

impl SendQueue {
    pub(in crate::queue) fn new(lane: QueueId, limits: SendLimits, cells: Cells) -> Self {
        let in_flight = InFlight::new(limits.depth, cells);
        Self {
            limits,
            ids: WrId::send(lane),
            slots: Slots::new(),
            wave: Wave::default(),
            chain: Chain {
                requests: Vec::new(),
                segments: in_flight.cell_segments().collect(),
            },
            in_flight,
            combiner: Combiner::new(limits.depth),
            cursor: Cursor::default(),
            blocked: false,
        }
    }

    /// Whether building a chain now might give one.
    #[inline]
    pub(in crate::queue) fn may_post(&self) -> bool {
        !self.blocked && self.slots.first().is_some()
    }

    pub(in crate::queue) fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.slots.first().is_none()
    }

    /// Gives back the memory that a burst has left behind.
    pub(in crate::queue) fn trim(&mut self) {
        if self.slots.is_oversized() {
            self.slots = Slots::new();
            self.combiner = Combiner::new(self.limits.depth);
            self.chain.requests = Vec::new();
            self.chain.segments.truncate(self.in_flight.size());
            self.chain.segments.shrink_to_fit();
        }
    }

    /// Moves operations from the line into [`chain`](Self::chain), and onto the in_flight, in order,
    /// until one does not fit. The caller must post the chain.
    pub(in crate::queue) fn build_chain(&mut self, stats: &mut Stats) {
        self.chain.requests.clear();
        self.chain.segments.truncate(self.in_flight.size());
        self.combiner.clear();
        let several = self
            .slots
            .first()
            .is_some_and(|first| self.slots[first].next != NIL);
        let combine = self.limits.combine && several;
        while let Some(id) = self.slots.first() {
            let slot = &self.slots[id];
            let went = match (&slot.opcode, slot.role) {
                (&Opcode::FetchAdd { remote, addend }, BatchRole::Alone) if combine => {
                    self.add_or_join(id, remote, addend, stats)
                }
                (_, BatchRole::Leads(requests))
                    if slot.stage == Stage::Waiting && !self.has_room(requests) =>
                {
                    false
                }
                (Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. }, BatchRole::Alone)
                    if !combine =>
                {
                    self.add_atomics(u32::MAX)
                }
                (Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. }, _) => self.add_atomics(1),
                _ => self.add_piece(id),
            };
            if !went {
                self.blocked = true;
                stats.queue_waits += 1;
                break;
            }
        }
        // Half of a full queue comes free while the device still works on the other half.
        if let Some(middle) = self.chain.requests.get_mut(self.limits.depth as usize / 2) {
            middle.flags |= SendFlags::SIGNALED;
        }
        // A send slot comes free only with a completion at or after it.
        self.chain.signal_last();
    }

    #[inline(always)]
    fn has_room(&self, requests: u32) -> bool {
        requests <= self.limits.depth - self.in_flight.len()
    }

    /// How many more READs and atomics can be posted.
    #[inline(always)]
    fn room_to_fetch(&self) -> u32 {
        (self.limits.depth - self.in_flight.len())
            .min(self.limits.fetches.saturating_sub(self.in_flight.fetches()))
    }

    /// Makes the first in line part of the chain's add to `word`, or makes it that add.
    #[inline(always)]
    fn add_or_join(&mut self, id: SlotId, word: Remote, addend: u64, stats: &mut Stats) -> bool {
        let group = match self.combiner.find(word) {
            Ok(group) => group,
            Err(vacancy) => {
                let request = self.chain.requests.len() as u32;
                self.combiner
                    .insert(vacancy, word, Group { request, last: id });
                return self.add_atomics(1);
            }
        };
        let Opcode::FetchAdd { addend: sum, .. } =
            &mut self.chain.requests[group.request as usize].opcode
        else {
            unreachable!("only adds are given to the combiner");
        };
        let last = &mut self.slots[mem::replace(&mut group.last, id)];
        last.next = id;
        let stage = last.stage;
        let slot = self.slots.pop();
        slot.stage = stage;
        slot.value = mem::replace(sum, sum.wrapping_add(addend));
        stats.combined += 1;
        true
    }

    /// Adds the atomic that is first in line, if there is room, and the lone ones that follow it, up
    /// to `most` in all.
    #[inline(never)]
    fn add_atomics(&mut self, most: u32) -> bool {
        let room = self.room_to_fetch().min(most);
        for _ in 0..room {
            let is_wanted = |slot: &Slot| most == 1 || slot.is_lone_atomic();
            let Some((id, slot)) = self.slots.pop_if(is_wanted) else {
                break;
            };
            let sequence = self.in_flight.tail;
            slot.stage = Stage::Posted(sequence);
            let cell = self.in_flight.push(id) as u32;
            self.chain.requests.extend([SendRequest {
                id: self.ids.with_sequence(sequence),
                opcode: slot.opcode,
                flags: slot.flags,
                segments: cell..cell + 1,
            }]);
        }
        room > 0
    }

    /// Adds the next piece of the transfer that is first in line, if there is room.
    #[inline(never)]
    fn add_piece(&mut self, id: SlotId) -> bool {
        let fetches = self.slots[id].opcode.fetches();
        if !(if fetches {
            self.room_to_fetch() > 0
        } else {
            self.has_room(1)
        }) {
            return false;
        }
        let slot = &mut self.slots[id];
        let mut flags = slot.flags;
        match slot.stage {
            Stage::Waiting => slot.stage = Stage::Posted(self.in_flight.tail),
            _ => flags.remove(SendFlags::FENCE),
        }
        let first_segment = self.chain.segments.len() as u32;
        let emit = |segment| self.chain.segments.push(segment);
        let Piece {
            opcode,
            len,
            is_last,
        } = self
            .cursor
            .next(slot.opcode, &slot.payload, self.limits.piece, emit);
        let verb = Verb::of(&opcode);
        // What is finished should not wait for news behind a request that can take long.
        if verb.needs_receive() || len >= LONG_TRANSFER {
            self.chain.signal_last();
        }
        self.chain.requests.push(SendRequest {
            id: self.ids.with_sequence(self.in_flight.tail),
            opcode,
            flags,
            segments: first_segment..self.chain.segments.len() as u32,
        });
        self.in_flight
            .push_transfer(if is_last { id } else { NIL }, verb, len);
        if is_last {
            self.slots.pop();
        }
        true
    }

    /// Notes that only the first `posted` requests of the chain can have reached the device.
    pub(in crate::queue) fn cut_chain(&mut self, posted: usize) {
        self.in_flight.tail -= self.chain.requests.len().saturating_sub(posted) as u64;
    }

    /// Finishes every operation up to the request `sequence`, which has succeeded.
    #[inline(never)]
    pub(in crate::queue) fn retire(
        &mut self,
        sequence: u64,
        stats: &mut Stats,
        deferred: &mut Deferred,
    ) {
        let (slots, done) = (&mut self.slots, Stage::Done(self.wave.number()));
        let mut claimable = 0;
        let transferred = |verb, len| stats.count_bytes(verb, len);
        self.in_flight
            .retire(sequence, transferred, |mut id, prior| {
                while let Some(slot) = slots.get_mut(id) {
                    let next = slot.next;
                    slot.value = slot.value.wrapping_add(prior);
                    slot.stage = done;
                    claimable += 1;
                    if let Some(waker) = slot.waker.take() {
                        deferred.wake(waker);
                    } else if slot.abandoned {
                        claimable -= 1;
                        discard(slots, id, deferred);
                    }
                    id = next;
                }
            });
        self.wave.grow(claimable);
        self.blocked = false;
    }

    /// Frees the slot of a lone atomic, if it has succeeded, and gives the prior value.
    #[inline(always)]
    pub(in crate::queue) fn claim_prior(&mut self, id: SlotId) -> Option<u64> {
        let slot = &self.slots[id];
        let (Stage::Done(wave), prior) = (slot.stage, slot.value) else {
            return None;
        };
        self.slots.release_bare(id);
        self.wave.leave(wave);
        Some(prior)
    }

    /// Whether the operation has ended, one way or the other.
    #[inline]
    pub(in crate::queue) fn is_finished(&self, id: SlotId) -> bool {
        matches!(self.slots[id].stage, Stage::Done(_) | Stage::Failed(_))
    }

    /// Frees the slot of an operation that has ended.
    pub(in crate::queue) fn claim(&mut self, id: SlotId) -> Finished {
        if let Stage::Done(wave) = self.slots[id].stage {
            self.wave.leave(wave);
        }
        self.slots.release(id)
    }

    /// Lets go of the operations of one future. They are withdrawn if none has been posted, and
    /// otherwise all go on: a batch is never cut short.
    pub(in crate::queue) fn cancel(&mut self, ids: &[SlotId], deferred: &mut Deferred) {
        let withdraw = ids
            .first()
            .is_some_and(|&id| self.slots[id].stage == Stage::Waiting);
        for &id in ids {
            deferred.stale_waker = self.slots[id].waker.take().or(deferred.stale_waker.take());
            if withdraw {
                self.blocked &= self.slots.first() != Some(id);
                self.slots.unlink(id);
            }
            if withdraw || self.is_finished(id) {
                deferred.discard(self.claim(id).payload);
            } else {
                self.slots[id].abandoned = true;
            }
        }
    }

    /// Fails all that is unfinished. Unless the queue pair is `destroyed`, posted memory is leaked.
    pub(in crate::queue) fn fail_all(&mut self, destroyed: bool, deferred: &mut Deferred) {
        if !destroyed {
            self.in_flight.leak_cells();
        }
        for id in self.slots.disband() {
            let slot = &mut self.slots[id];
            let outcome = match slot.stage {
                Stage::Posted(first) if first < self.in_flight.tail => Outcome::Unknown,
                Stage::Posted(_) | Stage::Waiting => Outcome::NotApplied,
                Stage::Free | Stage::Done(_) | Stage::Failed(_) => continue,
            };
            slot.stage = Stage::Failed(outcome);
            if !destroyed && outcome == Outcome::Unknown {
                slot.payload.leak();
            }
            if slot.abandoned {
                deferred.discard(self.claim(id).payload);
            } else if let Some(waker) = slot.waker.take() {
                deferred.wake(waker);
            }
        }
        self.in_flight.head = self.in_flight.tail;
    }

    /// Makes `waker` the one to wake for `id`, and gives back the one that it replaces.
    pub(in crate::queue) fn set_waker(&mut self, id: SlotId, waker: &Waker) -> Option<Waker> {
        match &mut self.slots[id].waker {
            Some(known) if known.will_wake(waker) => None,
            place => place.replace(waker.clone()),
        }
    }
}

/// Frees a slot that no future will claim.
#[cold]
#[inline(never)]
fn discard(slots: &mut Slots, id: SlotId, deferred: &mut Deferred) {
    deferred.discard(slots.release(id).payload);
}
