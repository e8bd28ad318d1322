//! One connection's queue pair: the calls into it, and its life cycle.
#![expect(
    unsafe_code,
    reason = "posting lends buffers and result cells to the device"
)]

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::{fmt, mem};

use tokio_rdma_device::QueuePair;

use super::Deferred;
use super::cq::inbox::Job;
use super::cq::shard::Shard;
use super::cq::wr_id::QueueId;
use super::lanes::Lanes;
use super::memory_line::MemoryLineSignal;
use super::recv::{ReceiveQueue, SharedPool, Supply};
use super::send::{Cells, ChainEnd, Lane, LaneId, SendLimits, SendQueue};
use super::siblings::{Role, Siblings};
use super::streak::Streak;
use super::stream::Stream;
use super::update::Updates;
use crate::base::error::{Error, ErrorKind, explain};
use crate::base::polled_mutex::{Mutex, MutexGuard, Padded};
use crate::base::stats::Stats;
use crate::base::verb::Verb;
use crate::memory::{Borrower, Buffer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    /// It admits nothing new, and still posts what it has.
    Draining,
    /// It posts nothing. What is pending waits for the queue pair's end, when its memory is safe.
    Stopped,
    Finished,
}

impl Phase {
    /// Whether an operation may join a line. A stopped queue still admits it, so that it fails with
    /// the connection's cause once that is known.
    pub(super) fn admits(self) -> bool {
        matches!(self, Self::Open | Self::Stopped)
    }
}

/// What a [`Queue`] is made from.
#[derive(Debug)]
pub(crate) struct QueueParts {
    pub(crate) pair: Box<dyn QueuePair>,
    pub(crate) limits: SendLimits,
    pub(crate) cells: Cells,
    pub(crate) receive_depth: usize,
    pub(crate) supply: Option<Supply>,
    pub(crate) shared: Option<Arc<SharedPool>>,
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

pub(crate) struct Queue {
    state: Padded<Mutex<State>>,
    pub(super) lanes: Lanes,
    pub(super) memory_line: MemoryLineSignal,
    pub(super) updates: Updates,
    pub(super) siblings: Siblings,
    /// See [`SendLimits::pipeline_bytes`].
    pub(super) pipeline_bytes: usize,
    pub(super) shard: Arc<Shard>,
    /// What the drivers' inboxes hold of it.
    pub(super) this: Weak<Self>,
    pub(super) id: QueueId,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) phase: Phase,
    pub(super) send: SendQueue,
    pub(super) receive: ReceiveQueue,
    /// The byte stream that the queue carries, if any, which then takes every message.
    pub(super) stream: Option<Box<Stream>>,
    pub(super) stats: Stats,
    /// It is present until the teardown begins.
    pub(super) pair: Option<Box<dyn QueuePair>>,
    pub(super) role: Role,
    /// The sequence number before which a dropped operation is in flight, if siblings need to know.
    pub(super) dropped_until: Option<u64>,
    pub(super) posting_lane: Streak<LaneId>,
    cause: Option<Error>,
    /// A request has failed, so no later completion vouches for those before it.
    pub(super) has_failed_send: bool,
    /// What the lanes and the main driver have been told.
    published_phase: Phase,
    is_receiving: bool,
    has_readers_job: bool,
    supervisor: Option<Waker>,
}

impl Borrower for Queue {
    fn evict(&self) {
        Deferred::around(|deferred| self.lanes.shared().lock().lane.evict_all(deferred));
    }
}

impl Queue {
    pub(super) fn new(shard: Arc<Shard>, id: QueueId, parts: QueueParts) -> Arc<Self> {
        let state = State {
            phase: Phase::Open,
            send: SendQueue::new(id, parts.limits, parts.cells, shard.callers_help()),
            receive: ReceiveQueue::new(id, parts.receive_depth, parts.supply, parts.shared),
            stream: None,
            stats: Stats::default(),
            pair: Some(parts.pair),
            role: Role::Only,
            dropped_until: None,
            posting_lane: Streak::new(LaneId::SHARED),
            cause: None,
            has_failed_send: false,
            published_phase: Phase::Open,
            is_receiving: false,
            has_readers_job: false,
            supervisor: None,
        };
        Arc::new_cyclic(|this| Self {
            state: Padded(Mutex::new(state)),
            lanes: Lanes::new(&shard, parts.limits.combine),
            memory_line: MemoryLineSignal::default(),
            updates: Updates::default(),
            siblings: Siblings::default(),
            pipeline_bytes: parts.limits.pipeline_bytes,
            shard,
            this: Weak::clone(this),
            id,
        })
    }

    pub(crate) fn shard(&self) -> &Shard {
        &self.shard
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.0.lock()
    }

    /// For a caller that holds a lane, and so must not wait for this lock.
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        // Under loom `try_lock` waits, which here would be against the order of the locks.
        cfg!(not(tokio_rdma_loom)).then(|| self.state.0.try_lock())?
    }

    /// Changes the state, and [publishes](Self::publish) the change.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        self.publish(&mut state);
        result
    }

    /// Tells the lanes, the main driver and the supervisor what a change of `state` means for them.
    /// The caller must hold no lane.
    pub(super) fn publish(&self, state: &mut State) {
        if state.phase != state.published_phase {
            state.published_phase = state.phase;
            for lane in self.lanes.iter() {
                let lane = &mut *lane.lock();
                lane.phase = state.phase;
                // A caller that polls for itself may be parked, and the queue has to drain without it.
                self.schedule(lane);
            }
        }
        if state.receive.depth > 0 {
            self.publish_receiving(state);
        }
        if state.phase != Phase::Open || state.receive.is_starved() {
            // This wakes a task of the library's, which is safe under the lock.
            state.supervisor.take().into_iter().for_each(Waker::wake);
        }
    }

    fn publish_receiving(&self, state: &mut State) {
        let is_receiving = state.phase < Phase::Stopped && state.receive.is_expecting();
        if is_receiving != state.is_receiving {
            state.is_receiving = is_receiving;
            self.shard.inbox(None).set_receiving(is_receiving);
        }
        if state.receive.needs_watching() && !state.has_readers_job {
            state.has_readers_job = true;
            self.shard
                .inbox(None)
                .add_job(self.this.clone(), Job::Readers);
        }
    }

    /// Does a [`Job::Readers`].
    pub(super) fn serve_readers(&self, deferred: &mut Deferred) {
        self.change(|state| {
            state.has_readers_job = false;
            state.receive.watch_readers(deferred);
        });
    }

    /// From now on, posts no more READs and atomics at once than `limit`.
    pub(crate) fn limit_fetches(&self, limit: u32) {
        self.lock().send.limit_fetches(limit);
    }

    /// From now on, keeps only about 1 MiB of transfers in flight, which bounds how long an urgent
    /// operation waits. A SEND or a WRITE with immediate data is not cut up for that.
    pub(crate) fn limit_bulk(&self) {
        self.lock().send.limit_bulk();
    }

    /// Whether the port is down, or was a moment ago.
    pub(crate) fn port_was_down(&self) -> bool {
        self.lock().port_was_down()
    }

    /// Frees the spare memory of each lane to which nothing has been submitted since the last call.
    pub(crate) fn trim_if_idle(&self) {
        self.lanes
            .iter()
            .for_each(|lane| lane.lock().trim_if_idle());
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
        let mut state = self.lock();
        match state.phase {
            Phase::Finished => state.receive.take_unused(),
            _ => Vec::new(),
        }
    }

    /// Stops admitting operations, and closes its stream.
    pub(crate) fn close(&self) {
        let has_stream = self.change(|state| {
            state.phase = state.phase.max(Phase::Draining);
            state.stream.is_some()
        });
        if has_stream {
            self.close_stream();
        }
    }

    /// Stops posting. Only the first cause is kept.
    pub(crate) fn stop(&self, cause: Error) {
        self.change(|state| state.stop(Some(cause)));
    }

    /// Its runtime has ended. It stops, unless its stream has [bytes to deliver](Self::has_undelivered),
    /// in which case it admits nothing more and gives true. Somebody else must then poll for it.
    pub(crate) fn abandon(&self) -> bool {
        self.change(|state| {
            if !state.has_undelivered() {
                state.stop(Some(explain::runtime_gone()));
                return false;
            }
            state.phase = Phase::Draining;
            state.cause.get_or_insert_with(explain::runtime_gone);
            self.cut_locked_stream(state);
            true
        })
    }

    /// Why operations fail.
    pub(crate) fn cause(&self) -> Error {
        self.lock().cause()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.lock().phase == Phase::Open
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.lock().stats.clone();
        stats.operations = self.lanes.iter().map(|lane| lane.lock().operations()).sum();
        stats
    }

    pub(crate) fn count_error(&self, kind: ErrorKind) {
        self.lock().stats.count_errors(kind, 1);
    }

    pub(crate) fn has_received(&self) -> bool {
        self.lock().receive.has_received()
    }

    pub(crate) fn progress(&self) -> Progress {
        let state = self.lock();
        let in_flight = state.send.in_flight();
        Progress {
            retired: in_flight.head(),
            backlog: if in_flight.is_empty() {
                state.stream.as_deref().and_then(Stream::unsent_probe)
            } else {
                Some(Backlog {
                    oldest: in_flight.get(in_flight.head()).verb,
                    requests: in_flight.len(),
                    bytes: in_flight.bytes(),
                })
            },
        }
    }

    /// Waits for something that the supervisor has to act on. It says whether it knows already that
    /// the queue is `closing`, and whether it is `feeding` the receive pool.
    pub(crate) fn poll_event(
        &self,
        closing: bool,
        feeding: bool,
        cx: &mut Context<'_>,
    ) -> Poll<QueueEvent> {
        let mut state = self.lock();
        Poll::Ready(match state.phase {
            Phase::Stopped | Phase::Finished => QueueEvent::Stopped {
                explained: state.cause.is_some(),
            },
            Phase::Draining if self.is_drained(&state) => QueueEvent::Drained,
            Phase::Draining if !closing => QueueEvent::Closing,
            _ if !feeding && state.receive.is_starved() => QueueEvent::Starved,
            _ => {
                state.supervisor = Some(cx.waker().clone());
                return Poll::Pending;
            }
        })
    }

    fn is_drained(&self, state: &State) -> bool {
        !self.has_memory_line()
            && state.stream.as_deref().is_none_or(Stream::is_drained)
            && state.send.in_flight().is_empty()
            && !self.lanes.iter().any(|lane| lane.lock().lane.has_waiting())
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
        // Some providers discard a queue pair's completions when it is destroyed.
        self.shard.reap_all();
        let role = mem::take(&mut self.lock().role);
        role.end(self.cause());
        let queue = Arc::clone(self);
        pair.destroy(Box::new(move |result| {
            if let Err(error) = &result {
                tracing::error!(%error, "cannot destroy a queue pair; leaking what it holds");
            }
            queue.shard.detach(queue.id);
            // SAFETY: the device has just said whether it destroyed the queue pair.
            unsafe { queue.finish(result.is_ok()) };
            done(result.is_ok());
        }));
    }

    /// Fails all that is pending, which hands its memory back or frees it.
    ///
    /// # Safety
    ///
    /// If `destroyed` is true, the device must have destroyed the queue pair.
    unsafe fn finish(&self, destroyed: bool) {
        let mut deferred = Deferred::default();
        let supply = self.change(|state| {
            state.phase = Phase::Finished;
            for lane in self.lanes.iter() {
                let mut lane = lane.lock();
                // Under the same lock, so that no operation can join the line after it has failed.
                lane.phase = Phase::Finished;
                lane.lane.fail_all(&state.send, destroyed, &mut deferred);
            }
            state.send.end(destroyed);
            if let Some(stream) = &mut state.stream {
                stream.end(destroyed, &mut deferred);
            }
            let is_orderly = state.cause.as_ref().is_some_and(Error::is_orderly_end);
            state.receive.end(destroyed, is_orderly, &mut deferred)
        });
        deferred.run();
        drop(supply);
    }
}

impl State {
    pub(super) fn cause(&self) -> Error {
        match (&self.cause, self.phase) {
            (Some(cause), _) => cause.clone(),
            (None, Phase::Draining) => explain::closed(),
            (None, _) => explain::unexplained_flush(),
        }
    }

    #[cold]
    pub(super) fn stop(&mut self, cause: Option<Error>) {
        self.phase = self.phase.max(Phase::Stopped);
        let cause = cause.map(|cause| match cause.kind() {
            ErrorKind::PeerLost if self.port_was_down() => explain::port_down(),
            _ => cause,
        });
        self.cause = self.cause.take().or(cause);
    }

    fn port_was_down(&self) -> bool {
        self.pair.as_ref().is_some_and(|pair| pair.port_was_down())
    }

    /// Posts as much of the lane's line as fits, as one chain.
    pub(super) fn post(&mut self, lane: &mut Lane) -> ChainEnd {
        let Some(pair) = self.pair.as_mut().filter(|_| self.phase < Phase::Stopped) else {
            lane.block();
            return ChainEnd::NoRoom;
        };
        let end = lane.build_chain(&mut self.send, &mut self.stats);
        let chain = lane.chain();
        if chain.requests.is_empty() {
            return end;
        }
        self.stats.posts += 1;
        self.stats.requests += chain.requests.len() as u64;
        // SAFETY: each segment is a result cell or lies in the payload of a `Posted` slot. Neither
        // is touched or freed before `retire` passes its request, on a completion of that request
        // or a later one, or before `finish`, which leaks them unless the pair has been destroyed.
        // The chain fits, as `build_chain` counts each request against the depth until it is retired.
        if let Err(failed) = unsafe { pair.post_send(&chain.requests, &chain.segments) } {
            lane.cut_chain(&mut self.send, failed.posted);
            self.stop(Some(explain::refused_call("ibv_post_send", failed.error)));
        }
        end
    }

    pub(super) fn refill(&mut self) {
        if self.phase < Phase::Stopped
            && let Some(pair) = &mut self.pair
            && let Err(error) = self.receive.refill(&mut **pair)
        {
            self.stop(Some(explain::refused_call("ibv_post_recv", error)));
        }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({})", self.id.index)
    }
}
