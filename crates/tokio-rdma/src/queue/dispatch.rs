//! When a lane is posted, and by whom.

use tokio::task;

use super::cq::inbox::Job;
use super::cq::shard::Poller;
use super::lanes::{CHAIN_LENGTH, LaneCell, LaneGuard, LaneState};
use super::pair::{Phase, State};
use super::send::{BatchRole, ChainEnd, LaneId, SendQueue, SlotId};
use super::{Deferred, Operation, Queue};
use crate::base::polled_mutex::MutexGuard;

/// After this many posts in a row, a lane counts on having the queue pair to itself.
const UNRIVALLED: u8 = 16;

/// Who will poll for the completions of a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PolledBy {
    Driver,
    /// The caller, who must [schedule](Queue::schedule) the lane before it waits to be woken.
    Caller,
}

impl Queue {
    /// Sees to it that what has just joined the line will be posted. It may poll and wake tasks, so the
    /// caller must hold no lock but the lane's.
    #[inline(always)]
    pub(super) fn dispatch<'a>(&'a self, cell: &'a LaneCell, lane: LaneGuard<'a>) {
        let is_long = lane.chain_length >= lane.chain_target && self.lanes.callers_help;
        if !lane.has_job || is_long || lane.lane.has_nothing_to_wait_for() {
            self.post_or_schedule(cell, lane, is_long);
        }
    }

    #[inline(never)]
    fn post_or_schedule<'a>(&'a self, cell: &'a LaneCell, mut lane: LaneGuard<'a>, is_long: bool) {
        let id = lane.lane.id();
        if !lane.lane.may_post() {
            self.schedule(&mut lane);
        } else if lane.lane.has_nothing_to_wait_for() || id == LaneId::URGENT {
            self.note_poster(&mut lane);
            self.post(cell, lane, PolledBy::Driver);
        } else if is_long && self.note_poster(&mut lane) {
            self.post_for_one_task(cell, lane);
        } else if is_long && let Some(state) = self.try_lock() {
            self.post_locked(state, lane, PolledBy::Driver);
        } else {
            self.schedule(&mut lane);
        }
    }

    /// Whether this task was also due to post the last two times. That matters only among several workers.
    #[inline(always)]
    fn note_poster(&self, lane: &mut LaneState) -> bool {
        self.shard.is_parallel() && lane.posting_task.note(task::try_id()) >= 2
    }

    /// Does the driver's work for a task that keeps many operations pending, so that it seldom has to wait.
    /// At each wake-up another worker may steal the task or the driver, and the two then contend for the lane.
    #[inline(never)]
    fn post_for_one_task<'a>(&'a self, cell: &'a LaneCell, mut lane: LaneGuard<'a>) {
        if lane.chain_target == 1 {
            // Little is pending, so a burst begins here, as from `join_all`. The rest leaves in one chain.
            lane.chain_target = CHAIN_LENGTH;
            return self.schedule(&mut lane);
        }
        let id = lane.lane.id();
        let (worker, job) = (id.worker(), Job::Lane(self.id, id));
        Deferred::around(|deferred| {
            lane.lane.deliver(deferred);
            self.wake_feeder();
            self.post(cell, lane, PolledBy::Driver);
            self.shard.inbox(worker).caller_does(job);
            // The chain before this one has probably ended.
            self.shard.try_poll(Poller::For(worker), deferred);
        });
    }

    /// Posts as much of the lane's line as fits.
    pub(super) fn post<'a>(&'a self, cell: &'a LaneCell, lane: LaneGuard<'a>, polled_by: PolledBy) {
        match self.try_lock() {
            Some(state) => self.post_locked(state, lane, polled_by),
            None => {
                drop(lane);
                let state = self.lock();
                self.post_locked(state, cell.lock(), polled_by);
            }
        }
    }

    fn post_locked(
        &self,
        mut state: MutexGuard<'_, State>,
        mut lane: LaneGuard<'_>,
        polled_by: PolledBy,
    ) {
        let combined_before = state.stats.combined;
        let end = state.post(&mut lane.lane);
        // Each add that was combined counts twice, so three tasks on one word get a target of 2. Their adds
        // count as one request, and so go on waiting for each other.
        let combined = (state.stats.combined - combined_before) as u32;
        let window = lane.lane.window() + 2 * combined;
        lane.chain_length = 0;
        let repeats = state.posting_lane.note(lane.lane.id());
        if repeats == 0 {
            Self::note_takeover(&mut state, &mut lane);
        }
        // With two chains in turn, the card works on one while the CPU builds the other. Workers that
        // take turns overlap anyway, and each such post fetches the queue pair from another CPU.
        lane.chain_target = match self.shard.is_parallel() && repeats < UNRIVALLED {
            true => CHAIN_LENGTH,
            false => (window / 2).clamp(1, CHAIN_LENGTH),
        };
        if polled_by == PolledBy::Driver || end != ChainEnd::LineIsEmpty {
            self.schedule(&mut lane);
        }
        drop(lane);
        match end {
            ChainEnd::LineIsEmpty => self.offer_room(&mut state.send),
            ChainEnd::NoRoom => self.lanes.set_congested(true),
            ChainEnd::WorkLimit => {}
        }
        if state.phase != Phase::Open {
            self.publish(&mut state);
        }
    }

    /// Lets the first of the stalled lanes try again. The caller must hold no lane.
    #[inline(always)]
    pub(super) fn offer_room(&self, send: &mut SendQueue) {
        match send.first_stalled() {
            Some(_) => self.offer_room_to_stalled(send),
            None => self.lanes.set_congested(false),
        }
    }

    #[inline(never)]
    fn offer_room_to_stalled(&self, send: &mut SendQueue) {
        while let Some(id) = send.first_stalled() {
            let lane = &mut *self.lanes.get(id).lock();
            lane.lane.unblock();
            if lane.lane.has_waiting() {
                return self.schedule(lane);
            }
            send.unstall(id);
        }
        self.lanes.set_congested(false);
    }

    /// Tells the lane's driver whether the lane is busy, and gives it a job if there is work to do.
    pub(super) fn schedule(&self, lane: &mut LaneState) {
        let is_busy = !lane.lane.is_idle();
        let needs_job = !lane.has_job && (lane.lane.may_post() || lane.lane.has_results());
        if needs_job || is_busy != lane.is_watched {
            self.tell_driver(lane, is_busy, needs_job);
        }
    }

    #[inline(never)]
    fn tell_driver(&self, lane: &mut LaneState, is_busy: bool, needs_job: bool) {
        let id = lane.lane.id();
        let mut inbox = self.shard.inbox(id.worker());
        match (lane.is_watched, is_busy) {
            (false, true) => inbox.lane_is_busy(),
            (true, false) => inbox.lane_is_idle(),
            _ => {}
        }
        if needs_job {
            inbox.add_job(self.this.clone(), Job::Lane(self.id, id));
        }
        lane.is_watched = is_busy;
        lane.has_job |= needs_job;
    }

    /// Does a [`Job::Lane`]. A post that should wait for a wave becomes the next job.
    pub(super) fn serve_lane(&self, id: LaneId, deferred: &mut Deferred) {
        let cell = self.lanes.get(id);
        let mut lane = cell.lock();
        lane.has_job = false;
        lane.lane.deliver(deferred);
        self.wake_feeder();
        if lane.lane.may_post() && !lane.lane.should_delay_post() {
            self.post(cell, lane, PolledBy::Driver);
        } else {
            self.schedule(&mut lane);
        }
    }

    /// Changes a lane in a way that can take operations out of its line.
    #[cold]
    pub(super) fn edit_line<T>(
        &self,
        cell: &LaneCell,
        edit: impl FnOnce(&mut LaneState) -> T,
    ) -> T {
        let mut lane = cell.lock();
        let had_waiting = lane.lane.has_waiting();
        let result = edit(&mut lane);
        self.schedule(&mut lane);
        drop(lane);
        self.wake_feeder();
        if had_waiting {
            // That can make way for another lane, or finish the draining.
            self.change(|state| self.offer_room(&mut state.send));
        }
        result
    }

    /// Lets go of an operation, or of a batch.
    #[cold]
    pub(super) fn cancel(&self, cell: &LaneCell, slots: &[SlotId]) {
        let mut deferred = Deferred::default();
        if self.edit_line(cell, |lane| lane.lane.cancel(slots, &mut deferred)) {
            self.note_dropped();
        }
        deferred.run();
    }

    /// Sends a probe that nobody waits for. A stream has a probe of its own.
    pub(crate) fn probe(&self) {
        if self.probe_stream() {
            return;
        }
        let cell = self.lanes.shared();
        let mut lane = cell.lock();
        if lane.phase == Phase::Open {
            let slot = lane.lane.push(Operation::probe(), BatchRole::Alone);
            lane.lane.abandon(slot);
            self.dispatch(cell, lane);
        }
    }
}
