//! Turns the front of a lane's line into work requests: which go, which are combined, and which ask
//! for a completion.

use tokio_rdma_device::{Opcode, Segment, SendFlags, SendRequest};

use super::combine::CombinedAdd;
use super::in_flight::Posted;
use super::lane::{Lane, LaneId};
use super::slots::{BatchRole, NIL, Slot, SlotId, Stage};
use super::{SendQueue, WORK_LIMIT};
use crate::base::in_place::push_with;
use crate::base::stats::Stats;
use crate::base::verb::Verb;

/// A transfer this long takes far more time than a completion does.
const LONG_TRANSFER: u32 = 32 << 10;
/// Where bulk data is limited, a transfer waits while this many bytes are in flight. That keeps a
/// link of 100 Gb/s busy for 80 us, and is about the most that an urgent operation waits behind.
pub(super) const BULK_WINDOW: u64 = 1 << 20;
/// Where bulk data is limited, READs and WRITEs are cut into pieces of this size.
pub(super) const BULK_PIECE: u32 = 256 << 10;

/// The requests of one post.
#[derive(Debug, Default)]
pub(in crate::queue) struct Chain {
    pub(in crate::queue) requests: Vec<SendRequest>,
    pub(in crate::queue) segments: Vec<Segment>,
}

/// Why a chain is not longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::queue) enum ChainEnd {
    LineIsEmpty,
    /// It has taken [`WORK_LIMIT`] operations, and the rest can follow at once.
    WorkLimit,
    /// The first in line does not fit, or other lanes have waited longer for room.
    NoRoom,
}

impl Chain {
    pub(in crate::queue) fn signal_last(&mut self) {
        if let Some(last) = self.requests.last_mut() {
            last.flags |= SendFlags::SIGNALED;
        }
    }

    /// Adds a request of a stream, which has no slot, and which the shared lane has to
    /// [adopt](Lane::adopt). Credits vouch for the peer's receives, so a message that goes
    /// unanswered has the deadline of a WRITE.
    pub(in crate::queue) fn push_unowned(
        &mut self,
        send: &mut SendQueue,
        opcode: Opcode,
        flags: SendFlags,
        segment: Option<Segment>,
    ) {
        let first_segment = self.segments.len() as u32;
        self.segments.extend(segment);
        self.requests.push(SendRequest {
            id: send.ids.with_sequence(send.in_flight.tail()),
            opcode,
            flags,
            segments: first_segment..self.segments.len() as u32,
        });
        send.in_flight.push_transfer(
            Posted {
                verb: if opcode.fetches() {
                    Verb::Read
                } else {
                    Verb::Write
                },
                lane: LaneId::SHARED,
                slot: NIL,
            },
            segment.map_or(0, |segment| segment.len),
        );
    }
}

impl Lane {
    pub(in crate::queue) fn chain(&self) -> &Chain {
        &self.chain
    }

    /// Moves operations from the line into the [`chain`](Self::chain), in order, and counts them as
    /// in flight. The caller must post the chain before any lane builds another.
    #[inline(never)]
    pub(in crate::queue) fn build_chain(
        &mut self,
        send: &mut SendQueue,
        stats: &mut Stats,
    ) -> ChainEnd {
        self.chain.requests.clear();
        self.chain.segments.clear();
        let end = match send.may_go_next(self.id) {
            true => self.fill_chain(send, stats),
            false => ChainEnd::NoRoom,
        };
        self.is_blocked = end == ChainEnd::NoRoom;
        match end {
            ChainEnd::LineIsEmpty => {
                self.combiner.forget_line();
                send.unstall(self.id);
            }
            ChainEnd::WorkLimit => {}
            ChainEnd::NoRoom => {
                send.stall(self.id);
                stats.queue_waits += 1;
            }
        }
        let (requests, interval) = (&mut self.chain.requests, send.signal_interval);
        self.posted += requests.len() as u32;
        let mut count = interval;
        while let Some(request) = requests.get_mut(count - 1) {
            request.flags |= SendFlags::SIGNALED;
            count += interval;
        }
        // A slot of the send queue comes free only with a completion at or after it.
        self.chain.signal_last();
        end
    }

    /// Notes that only the first `posted` requests of the chain can have reached the device. No lane
    /// may build a chain after this, because the other operations keep their sequence numbers.
    #[cold]
    pub(in crate::queue) fn cut_chain(&mut self, send: &mut SendQueue, posted: usize) {
        for _ in posted..self.chain.requests.len() {
            send.in_flight.pop();
            self.posted -= 1;
        }
    }

    #[inline(always)]
    fn fill_chain(&mut self, send: &mut SendQueue, stats: &mut Stats) -> ChainEnd {
        let combine = self.combiner.may_combine();
        if combine {
            self.combiner
                .start_chain(send.room().min(WORK_LIMIT as u32));
        }
        let mut budget = WORK_LIMIT as u32;
        while let Some(id) = self.slots.first() {
            let slot = &self.slots[id];
            let taken = match (&slot.opcode, slot.role) {
                (_, BatchRole::Leads(requests))
                    if slot.stage == Stage::Waiting && requests > send.room() =>
                {
                    0
                }
                // The requests of a batch go in one post, however many they are.
                (_, BatchRole::Alone | BatchRole::Leads(_)) if budget == 0 => {
                    return ChainEnd::WorkLimit;
                }
                (Opcode::FetchAdd { .. }, BatchRole::Alone) if combine => {
                    self.add_combined(send, budget, stats)
                }
                (Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. }, _) => {
                    self.add_atomics(send, budget.max(1), combine)
                }
                _ => self.add_piece(send, id).into(),
            };
            if taken == 0 {
                return ChainEnd::NoRoom;
            }
            budget = budget.saturating_sub(taken);
        }
        ChainEnd::LineIsEmpty
    }

    /// Takes up to `most` adds from the front of the line, with one request for each word. Says how
    /// many it took.
    #[inline(never)]
    fn add_combined(&mut self, send: &mut SendQueue, most: u32, stats: &mut Stats) -> u32 {
        let (mut room, first) = (send.room_to_fetch(), send.in_flight.tail());
        let mut segment = self.chain.segments.len() as u32;
        let mut taken = 0;
        while taken < most
            && let Some(id) = self.slots.first()
            && let slot @ Slot {
                role: BatchRole::Alone,
                ..
            } = &self.slots[id]
            && let Opcode::FetchAdd { remote, .. } = slot.opcode
        {
            match self.combiner.find(remote) {
                Ok(add) => {
                    let request = &mut self.chain.requests[add.request as usize];
                    let Opcode::FetchAdd { addend: sum, .. } = &mut request.opcode else {
                        unreachable!("only adds are given to the combiner");
                    };
                    let joined = self.slots.combine(remote, &mut add.last, sum, most - taken);
                    stats.combined += u64::from(joined);
                    taken += joined;
                }
                Err(_) if room == 0 => break,
                Err(vacancy) => {
                    let request = self.chain.requests.len() as u32;
                    self.combiner
                        .insert(vacancy, remote, CombinedAdd { request, last: id });
                    self.chain
                        .push_atomic(send, segment, self.id, id, self.slots.pop());
                    (room, segment, taken) = (room - 1, segment + 1, taken + 1);
                }
            }
        }
        self.chain.segments.extend(send.in_flight.cells_from(first));
        taken
    }

    /// Takes the atomic that is first in line, and up to `most` in all, with a request for each. It
    /// stops before the start of a batch, and before an add that is to be combined.
    #[inline(always)]
    fn add_atomics(&mut self, send: &mut SendQueue, most: u32, combine: bool) -> u32 {
        let (room, first) = (send.room_to_fetch().min(most), send.in_flight.tail());
        let start = self.chain.segments.len() as u32;
        let (mut segment, lane) = (start, self.id);
        while segment < start + room
            && let Some((id, slot)) = self.slots.pop_if(|slot| match (&slot.opcode, slot.role) {
                (_, BatchRole::Leads(_)) => segment == start,
                (Opcode::FetchAdd { .. }, BatchRole::Alone) => !combine,
                (opcode, _) => Verb::of(opcode) == Verb::Atomic,
            })
        {
            self.chain.push_atomic(send, segment, lane, id, slot);
            segment += 1;
        }
        self.chain.segments.extend(send.in_flight.cells_from(first));
        segment - start
    }

    /// Adds the next piece of the transfer that is first in line. False if there is no room for it.
    #[inline(never)]
    fn add_piece(&mut self, send: &mut SendQueue, id: SlotId) -> bool {
        let slot = &mut self.slots[id];
        let is_bulk = send.limits_bulk && self.id != LaneId::URGENT;
        let room = match slot.opcode.fetches() {
            true => send.room_to_fetch(),
            false => send.room(),
        };
        if room == 0 || (is_bulk && send.in_flight.bytes() >= BULK_WINDOW) {
            return false;
        }
        let mut limits = send.limits.piece;
        // The peer sees where a request that takes one of its receives begins, so that stays whole.
        if is_bulk && !slot.opcode.needs_receive() {
            limits.bytes = limits.bytes.min(BULK_PIECE);
        }
        let (sequence, mut flags) = (send.in_flight.tail(), slot.flags);
        match slot.stage {
            Stage::Waiting => slot.stage = Stage::Posted(sequence),
            // The first piece has waited for the fence on behalf of all.
            _ => flags.remove(SendFlags::FENCE),
        }
        let first_segment = self.chain.segments.len() as u32;
        let (cursor, segments) = (&mut self.cursor, &mut self.chain.segments);
        let piece = if send.limits.checks_reads && slot.opcode.fetches() && slot.payload.size() > 0
        {
            self.marks
                .next_piece(cursor, (id, slot), limits, &send.in_flight, segments)
        } else {
            cursor.next(&slot.opcode, &slot.payload, limits, |it| segments.push(it))
        };
        let requests = &mut self.chain.requests;
        push_with(requests, || SendRequest {
            id: send.ids.with_sequence(sequence),
            opcode: slot.opcode,
            flags,
            segments: first_segment..self.chain.segments.len() as u32,
        });
        let (request, earlier) = requests.split_last_mut().expect("it has just been added");
        piece.aim(&mut request.opcode);
        let verb = Verb::of(&request.opcode);
        // The requests before one that can take long get a completion of their own.
        if (verb.needs_receive() || piece.len >= LONG_TRANSFER)
            && let Some(before) = earlier.last_mut()
        {
            before.flags |= SendFlags::SIGNALED;
        }
        send.in_flight.push_transfer(
            Posted {
                verb,
                lane: self.id,
                slot: if piece.is_last { id } else { NIL },
            },
            piece.len,
        );
        if piece.is_last {
            self.slots.pop();
        }
        true
    }
}

impl Chain {
    /// Adds the request of an atomic that has just left the line. The caller must add its result
    /// cell to the segments, at `segment`.
    #[inline(always)]
    fn push_atomic(
        &mut self,
        send: &mut SendQueue,
        segment: u32,
        lane: LaneId,
        id: SlotId,
        slot: &mut Slot,
    ) {
        let sequence = send.in_flight.tail();
        slot.stage = Stage::Posted(sequence);
        send.in_flight.push_atomic(lane, id);
        // Unlike `push`, this makes room first, so the request is built in place.
        self.requests.extend((0..1).map(|_| SendRequest {
            id: send.ids.with_sequence(sequence),
            opcode: slot.opcode,
            flags: slot.flags,
            segments: segment..segment + 1,
        }));
    }
}
