//! The lanes of one queue, and which of them an operation takes.
//!
//! Each worker thread has a lane of its own for atomics, so workers meet at the queue pair once for
//! each chain and not for each operation. Where workers outnumber the processors, there are at most
//! as many lanes as processors, and a thread takes its processor's. While any lane waits for room in the
//! send queue, all new operations take the shared lane, where they are served first come, first served.

use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use tokio::task;
use tokio_rdma_device::Opcode;

use super::cq::shard::Shard;
use super::memory_line::MemoryLine;
use super::pair::Phase;
use super::self_poll::thread_number;
use super::send::{BatchRole, Lane, LaneId, SlotId};
use super::siblings::Takeovers;
use super::streak::Streak;
use super::{Operation, Queue};
use crate::base::polled_mutex::{Mutex, MutexGuard, Padded};
use crate::base::processor::processor_number;

/// On a card, the caller that makes a chain this long posts it, however many operations are pending.
pub(super) const CHAIN_LENGTH: u32 = 16;

pub(super) type LaneGuard<'a> = MutexGuard<'a, LaneState>;

/// A lane behind its lock.
#[derive(Debug)]
pub(super) struct LaneCell(Padded<Mutex<LaneState>>);

#[derive(Debug)]
pub(super) struct LaneState {
    pub(super) lane: Lane,
    /// Only that of the shared lane is used.
    pub(super) memory_line: MemoryLine,
    /// A copy of the queue's, so that submitting takes no other lock.
    pub(super) phase: Phase,
    /// Its driver counts it as busy, and so polls for its completions.
    pub(super) is_watched: bool,
    /// Its driver has a job for it.
    pub(super) has_job: bool,
    /// About how many requests have been submitted since the last post. An add to the same word as
    /// those before it does not count, since it will be combined.
    pub(super) chain_length: u32,
    /// The caller that brings `chain_length` to this posts, without waiting for a reply or a wave.
    pub(super) chain_target: u32,
    /// The caller that was last due to post it. One in `block_on` has no id.
    pub(super) posting_task: Streak<Option<task::Id>>,
    pub(super) takeovers: Takeovers,
    /// How many single atomics it has taken. Only those can move to a sibling.
    pub(super) single_atomics: u64,
    other_operations: u64,
    operations_at_last_trim: u64,
}

impl LaneCell {
    fn new(id: LaneId, phase: Phase, combines: bool) -> Self {
        Self(Padded(Mutex::new(LaneState {
            lane: Lane::new(id, combines),
            memory_line: MemoryLine::default(),
            phase,
            is_watched: false,
            has_job: false,
            chain_length: 0,
            chain_target: CHAIN_LENGTH,
            posting_task: Streak::new(None),
            takeovers: Takeovers::default(),
            single_atomics: 0,
            other_operations: 0,
            operations_at_last_trim: 0,
        })))
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> LaneGuard<'_> {
        self.0.0.lock()
    }
}

impl LaneState {
    #[inline(always)]
    pub(super) fn push_atomic(&mut self, opcode: Opcode, waker: Option<Waker>) -> SlotId {
        let (slot, will_combine) = self.lane.push_atomic(opcode, waker);
        self.chain_length = self.chain_length.wrapping_add(u32::from(!will_combine));
        self.single_atomics += 1;
        slot
    }

    #[inline]
    pub(super) fn push(&mut self, operation: Operation, role: BatchRole) -> SlotId {
        self.count_submitted(1);
        self.lane.push(operation, role)
    }

    /// Counts operations that take a request each.
    #[inline]
    pub(super) fn count_submitted(&mut self, count: u32) {
        self.chain_length = self.chain_length.wrapping_add(count);
        self.other_operations += u64::from(count);
    }

    pub(super) fn operations(&self) -> u64 {
        self.single_atomics + self.other_operations
    }

    pub(super) fn trim_if_idle(&mut self) {
        let operations = self.operations();
        if mem::replace(&mut self.operations_at_last_trim, operations) == operations {
            self.lane.trim();
        }
    }
}

#[derive(Debug)]
pub(super) struct Lanes {
    shared: LaneCell,
    /// This and the workers' lanes are made on first use, under the lock of the queue's state.
    urgent: OnceLock<Box<LaneCell>>,
    /// There are none, or a power of two.
    workers: Box<[OnceLock<Box<LaneCell>>]>,
    /// Threads take the lane of their processor, so that two which run at once seldom have the same.
    go_by_processor: bool,
    /// A lane waits for room. It is written under the lock of the queue's state.
    is_congested: AtomicBool,
    /// Whether callers post and poll on their way.
    pub(super) callers_help: bool,
    /// Whether results spend Tokio's [budget](super::budget). It is a copy of the shard's `is_parallel`,
    /// which spares each atomic a load.
    pub(super) need_budget: bool,
    combines: bool,
}

impl Lanes {
    pub(super) fn new(shard: &Shard, combines: bool) -> Self {
        Self {
            shared: LaneCell::new(LaneId::SHARED, Phase::Open, combines),
            urgent: OnceLock::new(),
            workers: (0..shard.worker_count()).map(|_| OnceLock::new()).collect(),
            go_by_processor: shard.is_crowded(),
            is_congested: AtomicBool::new(false),
            callers_help: shard.callers_help(),
            need_budget: shard.is_parallel(),
            combines,
        }
    }

    #[inline]
    pub(super) fn shared(&self) -> &LaneCell {
        &self.shared
    }

    /// A lane that has been used.
    #[inline]
    pub(super) fn get(&self, id: LaneId) -> &LaneCell {
        match id {
            LaneId::SHARED => &self.shared,
            _ => self
                .place(id)
                .get()
                .expect("its id came from the lane itself"),
        }
    }

    #[inline]
    fn place(&self, id: LaneId) -> &OnceLock<Box<LaneCell>> {
        id.worker()
            .map_or(&self.urgent, |worker| &self.workers[worker])
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &LaneCell> {
        let others = self.workers.iter().chain([&self.urgent]);
        others
            .filter_map(|lane| lane.get().map(Box::as_ref))
            .chain([&self.shared])
    }

    #[inline]
    pub(super) fn set_congested(&self, is_congested: bool) {
        // Every submitter reads this flag, so its cache line is written only when it changes.
        if self.is_congested.load(Ordering::Relaxed) != is_congested {
            self.is_congested.store(is_congested, Ordering::Relaxed);
        }
    }
}

impl Queue {
    /// The lane for an atomic that this thread submits now.
    #[inline(always)]
    pub(super) fn lane_of_thread(&self) -> &LaneCell {
        match self.worker_of_thread() {
            Some(worker) if !self.lanes.is_congested.load(Ordering::Relaxed) => {
                self.lazy_lane(LaneId::of_worker(worker))
            }
            _ => &self.lanes.shared,
        }
    }

    /// Like [`lane_of_thread`](Self::lane_of_thread), for a single atomic, which a sibling may take.
    #[inline(always)]
    pub(super) fn place_for_atomic(&self, is_urgent: bool) -> (&Self, &LaneCell) {
        if is_urgent {
            return (self, self.urgent_lane());
        }
        let Some(worker) = self.worker_of_thread() else {
            return (self, &self.lanes.shared);
        };
        let queue = self.queue_of(worker);
        // A sibling may have fewer lanes, so it finds the worker for itself.
        (queue, queue.lane_of_thread())
    }

    #[inline(always)]
    pub(super) fn worker_of_thread(&self) -> Option<usize> {
        let last = self.lanes.workers.len().checked_sub(1)?;
        let number = match self.lanes.go_by_processor {
            true => processor_number(),
            false => thread_number(),
        };
        Some(number & last)
    }

    pub(super) fn urgent_lane(&self) -> &LaneCell {
        self.lazy_lane(LaneId::URGENT)
    }

    #[inline(always)]
    fn lazy_lane(&self, id: LaneId) -> &LaneCell {
        match self.lanes.place(id).get() {
            Some(lane) => lane,
            None => self.add_lane(id),
        }
    }

    #[cold]
    fn add_lane(&self, id: LaneId) -> &LaneCell {
        if let Some(worker) = id.worker() {
            self.shard.add_worker(worker);
        }
        // Under this lock the phase stands still, and whoever changes it later finds the lane.
        let state = self.lock();
        let make = || Box::new(LaneCell::new(id, state.phase, self.lanes.combines));
        self.lanes.place(id).get_or_init(make)
    }
}
