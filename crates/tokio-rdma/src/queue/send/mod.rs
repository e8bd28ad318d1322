//! The send side of a connection, as a state machine without I/O or locks.
//!
//! Operations wait in a [`Lane`], which builds them into a chain. The [`SendQueue`] is what all the
//! lanes share: it records the requests that the device holds, and which lanes wait for room.

mod chain;
mod combine;
mod in_flight;
mod lane;
mod pieces;
mod short_reads;
mod slots;
#[cfg(test)]
mod tests;
mod wave;

pub(super) use self::chain::{Chain, ChainEnd};
pub(crate) use self::in_flight::Cells;
pub(super) use self::in_flight::InFlight;
pub(super) use self::lane::{Lane, LaneId};
pub(crate) use self::pieces::{PieceLimits, count_pieces};
pub(crate) use self::slots::BatchRole;
pub(super) use self::slots::{NIL, SlotId};
use super::cq::wr_id::{QueueId, WrId};

/// The most operations that are posted or woken in one go, which bounds how long a poll takes.
pub(super) const WORK_LIMIT: usize = 512;

/// What the send side of one connection may do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendLimits {
    /// Slots in the device's send queue.
    pub(crate) depth: u32,
    pub(crate) piece: PieceLimits,
    pub(crate) inline: u32,
    pub(crate) combine: bool,
    /// A completion shows that all earlier requests have ended too. If not, each request asks for one.
    pub(crate) completes_in_order: bool,
    /// The device can complete a READ without all of its bytes, so each is checked.
    pub(crate) checks_reads: bool,
    /// A pipeline submits nothing more while it has this many bytes under way.
    pub(crate) pipeline_bytes: usize,
}

/// The device's send queue, as the lanes share it.
#[derive(Debug)]
pub(super) struct SendQueue {
    limits: SendLimits,
    /// How many READs and atomics may be in flight. It is 0 until the handshake has agreed on it.
    fetch_limit: u32,
    /// How many siblings it waits for before it posts another of them.
    holds: u32,
    /// Whether the bytes in flight are bounded, for the sake of urgent operations.
    limits_bulk: bool,
    /// A long chain asks for a completion at every request whose number in it is a multiple of this.
    signal_interval: usize,
    ids: WrId,
    in_flight: InFlight,
    /// The WRITEs and SENDs before this sequence number have completed, perhaps ahead of a READ.
    sent_until: u64,
    /// The lanes that have found no room, in the order in which they will get it.
    stalled: Vec<LaneId>,
}

impl SendQueue {
    /// With `overlap`, results come back in small groups, so that the CPU can work on one group
    /// while the device works on the next. That pays on a card, where a completion is cheap.
    pub(super) fn new(queue: QueueId, limits: SendLimits, cells: Cells, overlap: bool) -> Self {
        // Half of a full queue comes free while the device still works on the other half.
        let half = limits.depth as usize / 2 + 1;
        Self {
            limits,
            fetch_limit: 0,
            holds: 0,
            limits_bulk: false,
            signal_interval: match (limits.completes_in_order, overlap) {
                (false, _) => 1,
                (true, true) => half.min(16),
                (true, false) => half,
            },
            ids: WrId::send(queue),
            in_flight: InFlight::new(limits.depth, cells),
            sent_until: 0,
            stalled: Vec::new(),
        }
    }

    pub(super) fn limit_fetches(&mut self, limit: u32) {
        self.fetch_limit = limit;
    }

    pub(super) fn hold_fetches(&mut self) {
        self.holds += 1;
    }

    pub(super) fn release_fetches(&mut self) {
        self.holds -= 1;
    }

    pub(super) fn limit_bulk(&mut self) {
        self.limits_bulk = true;
    }

    pub(super) fn in_flight(&self) -> &InFlight {
        &self.in_flight
    }

    /// Whether a completion shows that all earlier requests have succeeded too.
    pub(super) fn completes_in_order(&self) -> bool {
        self.limits.completes_in_order
    }

    /// The request up to which all have succeeded, now that `sequence` has, on a device that completes
    /// out of order. READs are still in order among themselves, and so are the other requests.
    #[cold]
    pub(super) fn succeeded_up_to(&mut self, sequence: u64) -> Option<u64> {
        let in_flight = &self.in_flight;
        let mut end = in_flight.head();
        match in_flight.get(sequence).verb.fetches() {
            true => end = sequence + 1,
            false => self.sent_until = sequence + 1,
        }
        while end < self.sent_until && !in_flight.get(end).verb.fetches() {
            end += 1;
        }
        (end > in_flight.head()).then(|| end - 1)
    }

    /// Forgets what is in flight, once each lane has failed its operations. Unless the queue pair is
    /// `destroyed`, the result cells are leaked.
    pub(super) fn end(&mut self, destroyed: bool) {
        self.in_flight.abandon(destroyed);
        self.stalled.clear();
    }

    /// The lane that gets the next room, if any is waiting for it.
    pub(super) fn first_stalled(&self) -> Option<LaneId> {
        self.stalled.first().copied()
    }

    /// Whether `lane` may build a chain now. If not, it takes its place among the stalled lanes.
    fn may_go_next(&mut self, lane: LaneId) -> bool {
        if self.stalled.is_empty() {
            return true;
        }
        self.stall(lane);
        self.first_stalled() == Some(lane)
    }

    /// The urgent lane goes first. The shared lane goes last, because it takes every operation that
    /// arrives while any lane is stalled.
    #[cold]
    fn stall(&mut self, lane: LaneId) {
        if !self.stalled.contains(&lane) {
            self.stalled.push(lane);
            self.stalled
                .sort_by_key(|&lane| (lane != LaneId::URGENT, lane == LaneId::SHARED));
        }
    }

    /// Takes a lane whose line is empty off the stalled ones.
    pub(super) fn unstall(&mut self, lane: LaneId) {
        if !self.stalled.is_empty() {
            self.stalled.retain(|stalled| *stalled != lane);
        }
    }

    /// How many more requests fit.
    #[inline(always)]
    pub(super) fn room(&self) -> u32 {
        self.limits.depth - self.in_flight.len()
    }

    /// How many more READs and atomics fit.
    #[inline(always)]
    pub(super) fn room_to_fetch(&self) -> u32 {
        let fetches = self.fetch_limit.saturating_sub(self.in_flight.fetches());
        if self.holds == 0 {
            self.room().min(fetches)
        } else {
            0
        }
    }
}
