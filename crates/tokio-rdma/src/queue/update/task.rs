//! The task that sends a word's groups. It lives for as long as members keep coming.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};

use tokio::task::yield_now;
use tokio::time::timeout;
use tokio_rdma_device::{Opcode, Remote};

use super::backoff::Backoff;
use super::word::TaskStep;
use super::{Entry, Table};
use crate::base::error::Outcome;
use crate::base::runtime::or_abandoned;
use crate::queue::cq::driver::TICK;
use crate::queue::cq::spin::step_aside;
use crate::queue::dispatch::PolledBy;
use crate::queue::self_poll::Caller;
use crate::queue::send::{LaneId, SlotId, WORK_LIMIT};
use crate::queue::{Deferred, Queue};

/// On one thread, the task leaves polling to the driver after a group of this size. Tokio then polls for
/// I/O while the swap is on its way, and not between two members.
const LARGE_GROUP: usize = 16;

/// The slot of the task's atomic. It is claimed only under the table's lock, so under that lock a
/// member can withdraw it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    lane: LaneId,
    slot: SlotId,
    is_withdrawn: bool,
}

impl Request {
    pub(super) fn withdraw(&mut self, queue: &Queue, deferred: &mut Deferred) {
        let cell = queue.lanes.get(self.lane);
        self.is_withdrawn |= queue.edit_line(cell, |lane| lane.lane.withdraw(self.slot, deferred));
        if !self.is_withdrawn {
            queue.note_dropped();
        }
    }
}

#[derive(Debug)]
pub(super) struct SwapTask {
    queue: Arc<Queue>,
    key: usize,
    remote: Remote,
    backoff: Backoff,
    deferred: Deferred,
    /// The last swap lost its place in line because a member was dropped. The next one passes the
    /// line, or callers that keep giving up would starve those that wait.
    was_withdrawn: bool,
    /// How many members the last result has woken.
    last_woken: usize,
}

impl SwapTask {
    /// A task for the caller to spawn, if the word has none for the group that is forming.
    #[inline]
    pub(super) fn start_if_needed(
        queue: &Arc<Queue>,
        table: &mut Table,
        key: usize,
        seed: u64,
    ) -> Option<Self> {
        let entry = &mut table.entries[key];
        if entry.has_task {
            // Members on all threads come here, so the entry is written only if it changes.
            if entry.awaiting.is_some() {
                // It is a task of the library's, so waking it is safe under the lock.
                entry.awaiting.take().into_iter().for_each(Waker::wake);
            }
            return None;
        }
        entry.has_task = true;
        entry.users += 1;
        table.tasks += 1;
        Some(Self {
            queue: Arc::clone(queue),
            key,
            remote: entry.remote,
            backoff: Backoff::new(seed.wrapping_add(table.tasks)),
            deferred: Deferred::default(),
            was_withdrawn: false,
            last_woken: 0,
        })
    }

    pub(super) fn run(self) -> impl Future<Output = ()> {
        let (queue, key) = (Arc::clone(&self.queue), self.key);
        or_abandoned(self.send_groups(), move || abandon(&queue, key))
    }

    async fn send_groups(mut self) {
        // A task that has called `yield_now` cannot move to another worker, so a member that
        // blocked this one would hold up the word.
        let is_parallel = self.queue.shard.is_parallel();
        loop {
            let (step, submitted) = self.next_step();
            if let Some((request, mut caller)) = submitted {
                let (queue, cell) = (&self.queue, self.queue.lanes.get(request.lane));
                drop(poll_fn(|cx| queue.poll_finished(cell, request.slot, &mut caller, cx)).await);
                caller.end();
                self.conclude(step);
                self.last_woken = self.deferred.wake_count();
            }
            if step == TaskStep::End {
                // The word may have a new task by now, so this one must not await any more.
                return;
            }
            let woken = self.wake_members().await;
            match step {
                TaskStep::Await => self.await_member().await,
                _ if self.backoff.pause_is_due() => self.backoff.pause(is_parallel).await,
                _ => step_aside(is_parallel || (self.queue.lanes.callers_help && woken > 0)).await,
            }
        }
    }

    /// Decides the next step, and submits its atomic if it has one.
    fn next_step(&mut self) -> (TaskStep, Option<(Request, Caller)>) {
        let (queue, remote) = (&*self.queue, self.remote);
        // Making a lane can spawn a driver, which must not happen under a lock.
        let cell = match self.was_withdrawn {
            true => queue.urgent_lane(),
            false => queue.lane_of_thread(),
        };
        let mut table = queue.updates.lock();
        let entry = &mut table.entries[self.key];
        let step = entry.word.step();
        let opcode = match step {
            TaskStep::Yield | TaskStep::Await => return (step, None),
            TaskStep::Load => Opcode::FetchAdd { remote, addend: 0 },
            TaskStep::Swap { expected, new } => Opcode::CompareSwap {
                remote,
                expected,
                new,
            },
            TaskStep::End => {
                retire(queue, &mut table, self.key, &mut self.deferred);
                return (step, None);
            }
        };
        let mut lane = cell.lock();
        if !lane.phase.admits() {
            drop(lane);
            entry.word.fail(Outcome::NotApplied, &mut self.deferred);
            set_gate(queue, entry, false, &mut self.deferred);
            return (step, None);
        }
        let request = Request {
            lane: lane.lane.id(),
            slot: lane.push_atomic(opcode, None),
            is_withdrawn: false,
        };
        entry.request = Some(request);
        queue.post(cell, lane, PolledBy::Caller);
        let may_poll = queue.lanes.callers_help;
        let caller = match queue.shard.is_parallel() {
            true => Caller::begin(may_poll).without_yields(),
            false => Caller::begin(may_poll && self.last_woken < LARGE_GROUP),
        };
        (step, Some((request, caller)))
    }

    /// Claims the result of the step's atomic, and tells the members.
    fn conclude(&mut self, step: TaskStep) {
        let (queue, deferred) = (&*self.queue, &mut self.deferred);
        let entry = &mut queue.updates.lock().entries[self.key];
        let request = entry.request.take().expect("the step has submitted one");
        let cell = queue.lanes.get(request.lane);
        let result = cell.lock().lane.claim(request.slot).result;
        self.was_withdrawn = request.is_withdrawn;
        let mut closes_gate = false;
        match (step, result) {
            (TaskStep::Swap { expected, .. }, _) if request.is_withdrawn => {
                entry.word.restart(expected, false, deferred)
            }
            (TaskStep::Swap { expected, .. }, Ok(prior)) if prior == expected => {
                self.backoff.won();
                entry.word.commit(deferred);
            }
            (TaskStep::Swap { .. }, Ok(prior)) => {
                self.backoff.lost();
                closes_gate = !self.backoff.pause_is_due();
                entry.word.restart(prior, true, deferred);
            }
            (_, Ok(value)) => entry.word.restart(value, false, deferred),
            (_, Err(outcome)) => entry.word.fail(outcome, deferred),
        }
        set_gate(queue, entry, closes_gate, deferred);
    }

    /// A member on another thread can take long to wake, and one that is parked never comes.
    async fn await_member(&self) {
        let has_come = poll_fn(|cx| {
            let entry = &mut self.queue.updates.lock().entries[self.key];
            if entry.word.has_work() {
                return Poll::Ready(());
            }
            entry.awaiting = Some(cx.waker().clone());
            Poll::Pending
        });
        match cfg!(tokio_rdma_loom) {
            true => yield_now().await,
            false => drop(timeout(TICK, has_come).await),
        }
    }

    /// Says how many it woke.
    async fn wake_members(&mut self) -> usize {
        let woken = self.deferred.wake_count();
        while self.deferred.wake_count() > WORK_LIMIT {
            self.deferred.wake_some(WORK_LIMIT);
            step_aside(true).await;
        }
        self.deferred.run();
        woken
    }
}

fn set_gate(queue: &Queue, entry: &mut Entry, is_closed: bool, deferred: &mut Deferred) {
    let closed_gates = &queue.updates.closed_gates;
    if is_closed && entry.gate.is_none() {
        entry.gate = Some(Vec::new());
        closed_gates.fetch_add(1, Ordering::Relaxed);
    } else if !is_closed && let Some(adds) = entry.gate.take() {
        adds.into_iter().for_each(|add| deferred.wake(add));
        closed_gates.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Leaves the word without a task.
fn retire(queue: &Queue, table: &mut Table, key: usize, deferred: &mut Deferred) {
    let entry = &mut table.entries[key];
    set_gate(queue, entry, false, deferred);
    entry.has_task = false;
    table.leave(key);
}

/// The task may be dropped with its runtime half-way through waking a group.
impl Drop for SwapTask {
    fn drop(&mut self) {
        self.deferred.run();
    }
}

/// A task is dropped before its end only with its runtime, and the connection goes with that.
fn abandon(queue: &Queue, key: usize) {
    queue.abandon();
    Deferred::around(|deferred| {
        let mut table = queue.updates.lock();
        let entry = &mut table.entries[key];
        if let Some(Request { lane, slot, .. }) = entry.request.take() {
            let cell = queue.lanes.get(lane);
            queue.edit_line(cell, |lane| lane.lane.cancel(&[slot], deferred));
        }
        entry.word.fail(Outcome::Unknown, deferred);
        retire(queue, &mut table, key, deferred);
    });
}
