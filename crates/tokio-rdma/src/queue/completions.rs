//! What a queue makes of its completions, and who hands out the results.

use tokio_rdma_device::{Completion, Status};

use super::cq::inbox::Job;
use super::cq::shard::Poller;
use super::cq::wr_id::WrId;
use super::pair::State;
use super::send::SendQueue;
use super::{Deferred, Queue};
use crate::base::error::{Error, explain};
use crate::base::stats::Stats;
use crate::base::verb::Verb;
use crate::memory::Pools;

impl Queue {
    /// Takes completions that carry this queue's id.
    pub(super) fn complete(
        &self,
        completions: &[Completion],
        poller: Poller,
        deferred: &mut Deferred,
    ) {
        let state = &mut *self.lock();
        for (at, completion) in completions.iter().enumerate() {
            // Two chains are retired in one pass. More could wake too many tasks in one poll.
            let partner = completions.get(at + 1).filter(|_| at % 2 == 0);
            if WrId(completion.id).is_receive() {
                state.complete_receive(completion, &self.shard.pools, deferred);
            } else if let Some(last) = state.complete_send(completion)
                && !partner.is_some_and(|next| state.will_retire(next, last))
                && !self.retire(&mut state.send, last, &mut state.stats, poller, deferred)
            {
                let in_flight = state.send.in_flight();
                state.fail_send(Some(match in_flight.get(in_flight.head()).verb {
                    Verb::Read => explain::short_read(),
                    _ => explain::missing_result(),
                }));
            }
        }
        if state.stream.is_some() {
            self.drive_stream(state, deferred);
        }
        if state.dropped_until.is_some() {
            self.pass_dropped(state);
        }
        self.offer_room(&mut state.send);
        self.wake_feeder();
        self.publish(state);
    }

    /// Gives the lanes the results of all requests up to `last`, which have succeeded. False if it
    /// came to an atomic or a READ whose result the device has left out.
    fn retire(
        &self,
        send: &mut SendQueue,
        last: u64,
        stats: &mut Stats,
        poller: Poller,
        deferred: &mut Deferred,
    ) -> bool {
        while let oldest = send.in_flight().head()
            && oldest <= last
        {
            let id = send.in_flight().get(oldest).lane;
            let lane = &mut *self.lanes.get(id).lock();
            let is_anothers = match poller {
                Poller::For(worker) => id.worker().is_some() && id.worker() != worker,
                Poller::ForAll => false,
            };
            // A lane that no driver watches has a caller that polls for itself, and no task to wake.
            let delivers = !(is_anothers && lane.is_watched);
            let woken = deferred.wake_count();
            if !lane
                .lane
                .retire(send, last, stats, delivers.then_some(deferred))
            {
                return false;
            }
            if deferred.wake_count() > woken {
                deferred.premature_job = Some(Job::Lane(self.id, id));
            }
            if lane.is_watched || lane.lane.has_results() {
                self.schedule(lane);
            }
        }
        true
    }
}

impl State {
    fn complete_receive(
        &mut self,
        completion: &Completion,
        pools: &Pools,
        deferred: &mut Deferred,
    ) {
        let has_failed = completion.status != Status::SUCCESS;
        if has_failed {
            self.stop(explain::completion(completion, Verb::Receive));
        }
        let is_message = if self.receive.shared.is_some() {
            self.receive.complete_shared(completion, pools, deferred)
        } else if has_failed || self.receive.complete(completion, deferred) {
            Ok(!has_failed)
        } else {
            Err(explain::stray_completion(completion))
        };
        match is_message {
            Ok(true) => self.stats.count_message(completion),
            Ok(false) => {}
            Err(cause) => self.stop(Some(cause)),
        }
    }

    /// Gives the sequence number up to which `completion` shows that all requests have succeeded,
    /// or else stops the queue.
    fn complete_send(&mut self, completion: &Completion) -> Option<u64> {
        let in_flight = self.send.in_flight();
        let sequence = WrId(completion.id).sequence_from(in_flight.head());
        if sequence >= in_flight.tail() {
            self.stop(Some(explain::stray_completion(completion)));
            return None;
        }
        if completion.status != Status::SUCCESS {
            self.fail_send(explain::completion(
                completion,
                in_flight.get(sequence).verb,
            ));
        }
        match (self.has_failed_send, self.send.completes_in_order()) {
            (true, _) => None,
            (false, true) => Some(sequence),
            (false, false) => self.send.succeeded_up_to(sequence),
        }
    }

    /// Whether `completion` is the success of a request after `sequence`, and so retires that too.
    fn will_retire(&self, completion: &Completion, sequence: u64) -> bool {
        let (id, in_flight) = (WrId(completion.id), self.send.in_flight());
        !id.is_receive()
            && self.send.completes_in_order()
            && completion.status == Status::SUCCESS
            && (sequence + 1..in_flight.tail()).contains(&id.sequence_from(in_flight.head()))
    }

    #[cold]
    fn fail_send(&mut self, cause: Option<Error>) {
        self.has_failed_send = true;
        self.stop(cause);
    }
}
