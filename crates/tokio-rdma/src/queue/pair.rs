//! One connection's queues and their life cycle, behind one lock.
#![expect(
    unsafe_code,
    reason = "posting lends buffers and result cells to the device"
)]

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio_rdma_device::{Completion, Opcode, QueuePair, Remote, Status};

use super::Deferred;
use super::cq::shard::{Expecting, Shard};
use super::cq::wr_id::{QueueId, WrId};
use super::recv::{ReceiveQueue, Supply};
use super::send::in_flight::Cells;
use super::send::{SendLimits, SendQueue};
use crate::base::error::{Error, ErrorKind, explain};
use crate::base::mutex::Mutex;
use crate::base::stats::Stats;
use crate::base::verb::Verb;
use crate::memory::Buffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    /// Admits nothing new, and still posts what it has.
    Draining,
    /// Posts nothing. What is pending waits for the queue pair's end, when its memory is safe.
    Stopped,
    Finished,
}

/// What a [`Queue`] is made from.
#[derive(Debug)]
pub(crate) struct QueueParts {
    pub(crate) pair: Box<dyn QueuePair>,
    pub(crate) limits: SendLimits,
    pub(crate) cells: Cells,
    pub(crate) receive_depth: usize,
    pub(crate) supply: Option<Supply>,
}

/// Why a queue needs its supervisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueEvent {
    /// It has begun to drain.
    Closing,
    Drained,
    /// It has failed. Without a cause, requests were flushed and an event may yet say why.
    Stopped {
        explained: bool,
    },
    /// Its receive pool has run dry.
    Starved,
}

/// What the supervisor sees of a queue's progress.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    /// How many requests have succeeded.
    pub(crate) retired: u64,
    pub(crate) backlog: Option<Backlog>,
}

/// The requests that the device holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backlog {
    pub(crate) oldest: Verb,
    pub(crate) requests: u32,
    pub(crate) bytes: u64,
}

/// Aligned so that two connections never share a cache line, or a prefetched pair of them.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Queue {
    pub(super) state: Mutex<State>,
    pub(super) lane: QueueId,
    shard: Arc<Shard>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) phase: Phase,
    pub(super) send: SendQueue,
    pub(super) receive: ReceiveQueue,
    pub(super) stats: Stats,
    /// Present until the queue has stopped.
    pair: Option<Box<dyn QueuePair>>,
    cause: Option<Error>,
    /// A request has failed, so no later completion vouches for those before it.
    send_failed: bool,
    /// What the shard has been told.
    expecting: Expecting,
    flush_requested: bool,
    supervisor: Option<Waker>,
    /// The count of operations at the last call of `trim_if_idle`.
    operations_seen: u64,
}

impl Queue {
    pub(super) fn new(shard: Arc<Shard>, lane: QueueId, parts: QueueParts) -> Self {
        let state = State {
            phase: Phase::Open,
            send: SendQueue::new(lane, parts.limits, parts.cells),
            receive: ReceiveQueue::new(lane, parts.receive_depth, parts.supply),
            stats: Stats::default(),
            pair: Some(parts.pair),
            cause: None,
            send_failed: false,
            expecting: Expecting::Nothing,
            flush_requested: false,
            supervisor: None,
            operations_seen: 0,
        };
        Self {
            state: Mutex::new(state),
            lane,
            shard,
        }
    }

    pub(crate) fn shard(&self) -> &Shard {
        &self.shard
    }

    /// Posts at once if nothing is in flight and no wave is due, and else leaves it to the driver.
    #[inline(always)]
    pub(super) fn dispatch(&self, state: &mut State) {
        if state.send.in_flight.is_empty() && state.send.wave.has_passed() {
            state.flush();
        } else if state.flush_requested {
            return;
        }
        self.settle(state);
    }

    /// Tells the driver and the supervisor whatever a change of `state` means for them.
    pub(super) fn settle(&self, state: &mut State) {
        let live = state.phase < Phase::Stopped;
        let expecting = match live {
            true if !state.send.in_flight.is_empty() => Expecting::Replies,
            true if state.receive.is_expecting() => Expecting::Messages,
            _ => Expecting::Nothing,
        };
        let flush = live && !state.flush_requested && state.send.may_post();
        if flush || expecting != state.expecting {
            self.shard
                .notify(state.expecting, expecting, flush.then_some(self.lane));
            state.expecting = expecting;
            state.flush_requested |= flush;
        }
        if state.phase != Phase::Open || state.receive.is_starved() {
            // This wakes a task of the library's, which is safe under the lock.
            state.supervisor.take().into_iter().for_each(Waker::wake);
        }
    }

    /// The driver's answer to a request for a flush. False if it is to come back next turn.
    pub(super) fn tend(&self) -> bool {
        let mut state = self.state.lock();
        if state.send.may_post() {
            if state.send.wave.is_worth_a_turn() {
                return false;
            }
            state.flush();
        }
        state.flush_requested = false;
        self.settle(&mut state);
        true
    }

    /// Takes completions that carry this queue's lane.
    pub(super) fn complete(&self, completions: &[Completion], deferred: &mut Deferred) {
        let mut state = self.state.lock();
        for completion in completions {
            state.complete(completion, deferred);
        }
        self.settle(&mut state);
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.settle(&mut state);
        result
    }

    /// From now on, posts no more READs and atomics at once than `limit`.
    pub(crate) fn limit_fetches(&self, limit: u32) {
        self.state.lock().send.limits.fetches = limit;
    }

    /// Sends an empty WRITE, which the peer's device answers by itself.
    pub(crate) fn probe(&self) {
        let mut state = self.state.lock();
        if state.phase == Phase::Open {
            let empty = Opcode::Write {
                remote: Remote::default(),
                immediate: None,
            };
            state.send.slots.push_bare(empty).1.abandoned = true;
            self.dispatch(&mut state);
        }
    }

    /// Frees spare memory, if nothing has been submitted since the last call.
    pub(crate) fn trim_if_idle(&self) {
        let state = &mut *self.state.lock();
        if mem::replace(&mut state.operations_seen, state.stats.operations)
            == state.stats.operations
        {
            state.send.trim();
        }
    }

    /// Posts what the receive pool has free. False if that is not enough for any message to come.
    pub(crate) fn refill(&self) -> bool {
        self.change(|state| {
            state.refill();
            state.phase >= Phase::Stopped || !state.receive.is_starved()
        })
    }

    /// Posts a registered buffer of the user's, or gives it back with the reason.
    pub(crate) fn post_receive(&self, buffer: Buffer) -> Result<(), (Error, Buffer)> {
        self.change(|state| match &mut state.pair {
            Some(_) if state.receive.is_full() => {
                let message = format!(
                    "all {} receives are posted or hold an unread message: call `recv` first, or \
                     raise `Options::receive_slots`",
                    state.receive.depth
                );
                Err((Error::new(ErrorKind::ResourceExhausted, message), buffer))
            }
            Some(pair) if state.phase == Phase::Open => {
                if let Err(error) = state.receive.post(&mut **pair, buffer) {
                    state.stop(Some(explain::refused_call("ibv_post_recv", error)));
                }
                Ok(())
            }
            _ => Err((state.cause(), buffer)),
        })
    }

    /// The user's posted buffers, once the device has let go of them.
    pub(crate) fn take_unused_receives(&self) -> Vec<Buffer> {
        let mut state = self.state.lock();
        match state.phase {
            Phase::Finished => state.receive.take_unused(),
            _ => Vec::new(),
        }
    }

    /// Stops admitting operations.
    pub(crate) fn close(&self) {
        self.change(|state| state.phase = state.phase.max(Phase::Draining));
    }

    /// Stops posting. Only the first cause is kept.
    pub(crate) fn stop(&self, cause: Error) {
        self.change(|state| state.stop(Some(cause)));
    }

    /// Fails all that is pending, which hands its memory back or frees it.
    ///
    /// # Safety
    ///
    /// If `destroyed` is true, the device must have destroyed the queue pair.
    unsafe fn finish(&self, destroyed: bool) {
        let mut deferred = Deferred::default();
        let _supply = self.change(|state| {
            state.phase = Phase::Finished;
            state.send.fail_all(destroyed, &mut deferred);
            state.receive.end(destroyed, &mut deferred)
        });
        deferred.run();
    }

    /// Why operations fail.
    pub(crate) fn cause(&self) -> Error {
        self.state.lock().cause()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.state.lock().phase == Phase::Open
    }

    pub(crate) fn stats(&self) -> Stats {
        self.state.lock().stats.clone()
    }

    pub(crate) fn count_error(&self, kind: ErrorKind) {
        self.state.lock().stats.count_errors(kind, 1);
    }

    pub(crate) fn progress(&self) -> Progress {
        let state = self.state.lock();
        let in_flight = &state.send.in_flight;
        let backlog = (!in_flight.is_empty()).then(|| Backlog {
            oldest: in_flight.get(in_flight.head).0,
            requests: in_flight.len(),
            bytes: (in_flight.head..in_flight.tail)
                .map(|sequence| u64::from(in_flight.get(sequence).1))
                .sum(),
        });
        Progress {
            retired: in_flight.head,
            backlog,
        }
    }

    /// Waits for work for the supervisor, which says what it is attending to already.
    pub(crate) fn poll_event(
        &self,
        closing: bool,
        feeding: bool,
        cx: &mut Context<'_>,
    ) -> Poll<QueueEvent> {
        let mut state = self.state.lock();
        Poll::Ready(match state.phase {
            Phase::Stopped | Phase::Finished => QueueEvent::Stopped {
                explained: state.cause.is_some(),
            },
            Phase::Draining if state.send.is_idle() => QueueEvent::Drained,
            Phase::Draining if !closing => QueueEvent::Closing,
            _ if !feeding && state.receive.is_starved() => QueueEvent::Starved,
            _ => {
                state.supervisor = Some(cx.waker().clone());
                return Poll::Pending;
            }
        })
    }

    /// Ends the queue, without blocking.
    ///
    /// Pending operations fail only once the queue pair is destroyed. Then `done` learns whether it
    /// was, on whichever thread that happens.
    pub(crate) fn tear_down(self: &Arc<Self>, done: impl FnOnce(bool) + Send + 'static) {
        let pair = self.change(|state| {
            state.stop(None);
            state.pair.take()
        });
        let Some(pair) = pair else { return };
        // Some providers take a queue pair's completions with it.
        self.shard.reap_all();
        let queue = Arc::clone(self);
        pair.destroy(Box::new(move |result| {
            if let Err(error) = &result {
                tracing::error!(%error, "cannot destroy a queue pair; leaking what it holds");
            }
            queue.shard.detach(queue.lane);
            // SAFETY: the device has just said whether it destroyed the queue pair.
            unsafe { queue.finish(result.is_ok()) };
            done(result.is_ok());
        }));
    }
}

impl State {
    /// Whether an operation may join the line. Once stopped, it waits there to learn the cause.
    #[inline]
    pub(super) fn admits(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Stopped)
    }

    pub(super) fn cause(&self) -> Error {
        match (&self.cause, self.phase) {
            (Some(cause), _) => cause.clone(),
            (None, Phase::Draining) => explain::closed(),
            (None, _) => explain::unexplained_flush(),
        }
    }

    #[cold]
    fn stop(&mut self, cause: Option<Error>) {
        self.phase = self.phase.max(Phase::Stopped);
        self.cause = self.cause.take().or(cause);
    }

    /// Posts as much of the line as fits, as one chain.
    fn flush(&mut self) {
        let Some(pair) = self.pair.as_mut().filter(|_| self.phase < Phase::Stopped) else {
            return;
        };
        self.send.build_chain(&mut self.stats);
        let chain = &self.send.chain;
        if chain.requests.is_empty() {
            return;
        }
        self.stats.posts += 1;
        self.stats.requests += chain.requests.len() as u64;
        // SAFETY: each segment is a result cell or lies in the payload of a `Posted` slot. Neither
        // is touched or freed before `retire` passes its request, on a completion of that request
        // or a later one, or before `finish`, which leaks them unless the pair has been destroyed.
        if let Err(failed) = unsafe { pair.post_send(&chain.requests, &chain.segments) } {
            self.send.cut_chain(failed.posted);
            self.stop(Some(explain::refused_call("ibv_post_send", failed.error)));
        }
    }

    pub(super) fn refill(&mut self) {
        if self.phase < Phase::Stopped
            && let Some(pair) = &mut self.pair
            && let Err(error) = self.receive.refill(&mut **pair)
        {
            self.stop(Some(explain::refused_call("ibv_post_recv", error)));
        }
    }

    #[inline]
    fn complete(&mut self, completion: &Completion, deferred: &mut Deferred) {
        let id = WrId(completion.id);
        let succeeded = completion.status == Status::SUCCESS;
        if id.is_receive() {
            if !succeeded {
                self.stop(explain::completion(completion, Verb::Receive));
            } else if self.receive.complete(completion, deferred) {
                self.stats.count_message(completion);
            } else {
                self.stop(Some(explain::stray_completion(completion)));
            }
            return;
        }
        let sequence = id.sequence_from(self.send.in_flight.head);
        if sequence >= self.send.in_flight.tail {
            self.stop(Some(explain::stray_completion(completion)));
        } else if !succeeded {
            self.send_failed = true;
            self.stop(explain::completion(
                completion,
                self.send.in_flight.get(sequence).0,
            ));
        } else if self.send.in_flight.lacks_a_result(sequence) {
            self.send_failed = true;
            self.stop(Some(explain::missing_result()));
        } else if !self.send_failed {
            self.send.retire(sequence, &mut self.stats, deferred);
        }
    }
}
