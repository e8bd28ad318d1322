//! The send side of a connection, without I/O: what goes into a chain, which requests are
//! signalled, and what a completion or a failure means for each operation.

use std::mem;
use std::task::Waker;

use tokio_rdma_device::{Opcode, Segment, SendFlags, SendRequest};

use super::combine::{Combiner, Group};
use super::pieces::{Cursor, PieceLimits};
use super::slots::{Company, NIL, SlotId, Slots, Stage};
use super::wave::Wave;
use super::wire::{Cells, Posted, Wire};
use super::wr_id::{Lane, WrId};
use super::{Afterwards, Finished};
use crate::error::explain::Verb;
use crate::{Outcome, Stats};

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
#[derive(Debug, Default)]
pub(super) struct Chain {
    pub(super) requests: Vec<SendRequest>,
    pub(super) segments: Vec<Segment>,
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
pub(super) struct SendQueue {
    pub(super) limits: SendLimits,
    lane: Lane,
    pub(super) slots: Slots,
    pub(super) wire: Wire,
    pub(super) wave: Wave,
    pub(super) chain: Chain,
    combiner: Combiner,
    /// How much of the first transfer in line has been posted.
    cursor: Cursor,
    /// The first in line cannot go until a completion makes room.
    blocked: bool,
}

impl SendQueue {
    pub(super) fn new(lane: Lane, limits: SendLimits, cells: Cells) -> Self {
        Self {
            limits,
            lane,
            slots: Slots::new(),
            wire: Wire::new(limits.depth, cells),
            wave: Wave::default(),
            chain: Chain::default(),
            combiner: Combiner::new(limits.depth),
            cursor: Cursor::default(),
            blocked: false,
        }
    }

    /// Whether building a chain now might give one.
    #[inline]
    pub(super) fn may_post(&self) -> bool {
        !self.blocked && self.slots.first().is_some()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.wire.is_empty() && self.slots.first().is_none()
    }

    /// Moves operations from the line into [`chain`](Self::chain), and onto the wire, in order,
    /// until one does not fit. The caller must post the chain.
    pub(super) fn build_chain(&mut self, stats: &mut Stats) {
        self.chain.requests.clear();
        self.chain.segments.clear();
        self.combiner.clear();
        let several = self
            .slots
            .first()
            .is_some_and(|first| self.slots[first].next != NIL);
        let combine = self.limits.combine && several;
        while let Some(id) = self.slots.first() {
            let slot = &self.slots[id];
            let went = match (slot.opcode, slot.company) {
                (Opcode::FetchAdd { remote, addend }, Company::Alone) if combine => {
                    match self.combiner.find(remote) {
                        Ok(group) => {
                            let before = *group;
                            group.last = id;
                            self.join(id, addend, before);
                            stats.combined += 1;
                            true
                        }
                        Err(vacancy) => {
                            let group = Group {
                                request: self.chain.requests.len() as u32,
                                last: id,
                            };
                            self.combiner.insert(vacancy, remote, group);
                            self.add_request(id)
                        }
                    }
                }
                _ => self.add_request(id),
            };
            if !went {
                self.blocked = true;
                stats.queue_waits += 1;
                break;
            }
        }
        // A send slot comes free only with a completion at or after it.
        self.chain.signal_last();
    }

    /// Makes the add in slot `id` part of a request that is in the chain already.
    #[inline]
    fn join(&mut self, id: SlotId, addend: u64, group: Group) {
        let Opcode::FetchAdd { addend: sum, .. } =
            &mut self.chain.requests[group.request as usize].opcode
        else {
            unreachable!("only adds are given to the combiner");
        };
        self.slots.unlink(id);
        let last = &mut self.slots[group.last];
        last.next = id;
        let stage = last.stage;
        let slot = &mut self.slots[id];
        slot.stage = stage;
        slot.value = mem::replace(sum, sum.wrapping_add(addend));
    }

    /// Adds the next request of the first operation in line, if there is room.
    #[inline]
    fn add_request(&mut self, id: SlotId) -> bool {
        let slot = &mut self.slots[id];
        let is_first = slot.stage == Stage::Waiting;
        let needed = match slot.company {
            Company::Leads(requests) if is_first => requests,
            _ => 1,
        };
        let verb = Verb::of(&slot.opcode);
        if needed > self.limits.depth - self.wire.len()
            || (verb.fetches() && self.wire.fetches >= self.limits.fetches)
        {
            return false;
        }
        let mut flags = slot.flags;
        if is_first {
            slot.stage = Stage::Posted(self.wire.tail);
        } else {
            flags.remove(SendFlags::FENCE);
        }

        let first_segment = self.chain.segments.len() as u32;
        let (opcode, posted) = if verb == Verb::Atomic {
            self.chain.segments.push(self.wire.next_cell());
            (
                slot.opcode,
                Posted {
                    verb,
                    len: 0,
                    slot: id,
                },
            )
        } else {
            let emit = |segment| self.chain.segments.push(segment);
            let piece = self
                .cursor
                .next(slot.opcode, &slot.payload, self.limits.piece, emit);
            let verb = Verb::of(&piece.opcode);
            // What is finished should not wait for news behind a request that can take long.
            if verb.needs_receive() || piece.len >= LONG_TRANSFER {
                self.chain.signal_last();
            }
            let slot = if piece.is_last { id } else { NIL };
            (
                piece.opcode,
                Posted {
                    verb,
                    len: piece.len,
                    slot,
                },
            )
        };
        // Half of a full queue comes free while the device still works on the other half.
        if self.chain.requests.len() as u32 == self.limits.depth / 2 {
            self.chain.signal_last();
        }
        self.chain.requests.push(SendRequest {
            id: WrId::send(self.lane, self.wire.tail).0,
            opcode,
            flags,
            segments: first_segment..self.chain.segments.len() as u32,
        });
        self.wire.push(posted);
        if posted.slot != NIL {
            self.slots.unlink(id);
        }
        true
    }

    /// Notes that only the first `posted` requests of the chain can have reached the device.
    pub(super) fn cut_chain(&mut self, posted: usize) {
        self.wire.tail -= self.chain.requests.len().saturating_sub(posted) as u64;
    }

    /// Finishes every operation up to the request `sequence`, which has succeeded.
    #[inline]
    pub(super) fn retire(&mut self, sequence: u64, stats: &mut Stats, afterwards: &mut Afterwards) {
        self.blocked = false;
        while self.wire.head <= sequence {
            let (
                Posted {
                    verb,
                    len,
                    slot: mut id,
                },
                prior,
            ) = self.wire.pop();
            stats.count_bytes(verb, len);
            while id != NIL {
                let slot = &mut self.slots[id];
                let next = slot.next;
                slot.value = slot.value.wrapping_add(prior);
                slot.stage = Stage::Done(self.wave.admit());
                if slot.abandoned {
                    afterwards.discard(self.claim(id).payload);
                } else if let Some(waker) = slot.waker.take() {
                    afterwards.wake(waker);
                }
                id = next;
            }
        }
    }

    /// Whether the operation has ended, one way or the other.
    #[inline]
    pub(super) fn is_finished(&self, id: SlotId) -> bool {
        matches!(self.slots[id].stage, Stage::Done(_) | Stage::Failed(_))
    }

    /// Frees the slot of an operation that has ended.
    #[inline]
    pub(super) fn claim(&mut self, id: SlotId) -> Finished {
        if let Stage::Done(wave) = self.slots[id].stage {
            self.wave.leave(wave);
        }
        self.slots.release(id)
    }

    /// Lets go of the operations of one future. They are withdrawn if none has been posted, and
    /// otherwise all go on: a batch is never cut short.
    pub(super) fn cancel(&mut self, ids: &[SlotId], afterwards: &mut Afterwards) {
        let withdraw = ids
            .first()
            .is_some_and(|&id| self.slots[id].stage == Stage::Waiting);
        for &id in ids {
            afterwards.stale_waker = self.slots[id]
                .waker
                .take()
                .or(afterwards.stale_waker.take());
            if withdraw {
                self.blocked &= self.slots.first() != Some(id);
                self.slots.unlink(id);
            }
            if withdraw || self.is_finished(id) {
                afterwards.discard(self.claim(id).payload);
            } else {
                self.slots[id].abandoned = true;
            }
        }
    }

    /// Fails all that is unfinished. Unless the queue pair is `destroyed`, posted memory is leaked.
    pub(super) fn fail_all(&mut self, destroyed: bool, afterwards: &mut Afterwards) {
        if !destroyed {
            self.wire.leak_cells();
        }
        for id in self.slots.disband() {
            let slot = &mut self.slots[id];
            let outcome = match slot.stage {
                Stage::Posted(first) if first < self.wire.tail => Outcome::Unknown,
                Stage::Posted(_) | Stage::Waiting => Outcome::NotApplied,
                Stage::Free | Stage::Done(_) | Stage::Failed(_) => continue,
            };
            slot.stage = Stage::Failed(outcome);
            if !destroyed && outcome == Outcome::Unknown {
                slot.payload.leak();
            }
            if slot.abandoned {
                afterwards.discard(self.claim(id).payload);
            } else if let Some(waker) = slot.waker.take() {
                afterwards.wake(waker);
            }
        }
        self.wire.head = self.wire.tail;
    }

    /// Makes `waker` the one to wake for `id`, and gives back the one that it replaces.
    #[inline]
    pub(super) fn set_waker(&mut self, id: SlotId, waker: &Waker) -> Option<Waker> {
        match &mut self.slots[id].waker {
            Some(known) if known.will_wake(waker) => None,
            place => place.replace(waker.clone()),
        }
    }
}
