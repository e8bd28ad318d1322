//! A completion queue, and the connections that share it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::{fmt, mem, slice};

use futures::future::BoxFuture;
use tokio::runtime::RuntimeMetrics;
use tokio_rdma_device::{Completion, CompletionQueue, Engine};

use super::driver::Driver;
use super::inbox::{Inbox, Job};
use super::polling::Polling;
use super::sweeper::Sweeper;
use super::wr_id::{QueueId, WrId};
use crate::base::error::{Error, explain};
use crate::base::polled_mutex::{Mutex, MutexGuard, Padded};
use crate::memory::Pools;
use crate::queue::send::WORK_LIMIT;
use crate::queue::usher::Usher;
use crate::queue::{Deferred, Queue, QueueParts, SharedPool};

/// How many completions one poll takes.
const POLL_BATCH: usize = 32;
/// How many jobs a driver does in one turn.
const JOBS_PER_TURN: usize = 32;

/// What runs the tasks of a shard.
pub(in crate::queue) struct Executor {
    pub(in crate::queue) spawn: Box<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>,
    /// Those of its runtime, if that is Tokio's.
    pub(in crate::queue) metrics: Option<RuntimeMetrics>,
    /// Whether it has several threads.
    pub(in crate::queue) is_parallel: bool,
    /// How many lanes and drivers its threads then share. It is a power of two.
    pub(in crate::queue) lanes: usize,
    /// Its threads outnumber the processors, and have been given fewer lanes for that.
    pub(in crate::queue) is_crowded: bool,
}

/// Who polls the completion queue, which decides whose tasks it wakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::queue) enum Poller {
    /// It wakes the tasks of this worker's lanes and of the shared ones. Results for other workers
    /// are left to their own drivers, so that their tasks stay where they are.
    For(Option<usize>),
    ForAll,
}

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::queue) struct Polled {
    pub(in crate::queue) count: usize,
    /// The poll was full, so more completions may be there.
    pub(in crate::queue) may_have_more: bool,
    /// Another thread was polling, and may have looked before the completion that matters came.
    pub(in crate::queue) was_contended: bool,
}

type InboxCell = Padded<Mutex<Inbox>>;

pub(crate) struct Shard {
    pub(super) polling: Polling,
    pub(super) engine: Engine,
    pub(super) capacity: u32,
    executor: Executor,
    /// Whoever polls holds this until the completions are handed on, which keeps them in order.
    cq: Padded<Mutex<Cq>>,
    main_inbox: InboxCell,
    /// An inbox is made, and its driver spawned, when its worker first submits.
    worker_inboxes: Box<[OnceLock<Box<InboxCell>>]>,
    /// How many operations callers have polled for themselves, since the main driver last looked.
    self_polls: Padded<AtomicU32>,
    reservations: Mutex<Reservations>,
    /// It is there if the runtime has several workers.
    sweeper: Option<Arc<Sweeper>>,
    /// One for each worker, which is made on first use. There are none unless callers poll for themselves.
    ushers: Box<[OnceLock<Usher>]>,
    /// Buffers for the shard's connections, so that those of two shards share no lock.
    pub(crate) pools: Pools,
}

#[derive(Debug)]
pub(in crate::queue) struct Cq {
    /// It goes with the last connection, so that a handle which outlives that holds no device.
    completions: Option<Arc<dyn CompletionQueue>>,
    /// By index: the current or the last generation, and the queue if there is one.
    queues: Vec<(u16, Option<Arc<Queue>>)>,
    vacant: Vec<u16>,
    /// The queues that take shared receives, by the numbers of their queue pairs.
    sharers: BTreeMap<u32, QueueId>,
    polled: [Completion; POLL_BATCH],
}

#[derive(Debug, Default)]
struct Reservations {
    /// The entries of the completion queue that connections have reserved.
    reserved: u32,
    /// It takes no new connection, because it has failed or fallen empty.
    is_closed: bool,
    /// The room for each shared pool that its connections use.
    seats: Vec<(Weak<SharedPool>, Weak<CqReservation>)>,
}

impl Shard {
    /// A queue's index is below that of [`QueueId::SHARED`], and each reserves at least one entry.
    pub(super) const MAX_CAPACITY: u32 = QueueId::SHARED.index as u32;

    /// The caller must [start](Self::start) it.
    pub(in crate::queue) fn new(
        completions: Arc<dyn CompletionQueue>,
        capacity: u32,
        polling: Polling,
        engine: Engine,
        executor: Executor,
    ) -> Arc<Self> {
        let has_workers = executor.is_parallel && polling != Polling::Events;
        let workers = if has_workers { executor.lanes } else { 0 };
        let ushers = if engine == Engine::Hardware {
            workers
        } else {
            0
        };
        let sweeper = executor.is_parallel.then(Arc::default);
        Arc::new(Self {
            polling,
            engine,
            capacity,
            executor,
            cq: Padded(Mutex::new(Cq {
                completions: Some(completions),
                queues: Vec::new(),
                vacant: Vec::new(),
                sharers: BTreeMap::new(),
                polled: [Completion::default(); POLL_BATCH],
            })),
            main_inbox: Padded(Mutex::new(Inbox::new(sweeper.clone()))),
            worker_inboxes: (0..workers).map(|_| OnceLock::new()).collect(),
            self_polls: Padded::default(),
            reservations: Mutex::default(),
            sweeper,
            ushers: (0..ushers).map(|_| OnceLock::new()).collect(),
            pools: Pools::private(),
        })
    }

    /// The caller must hold no lock, because a runtime that has gone drops `task` at once.
    pub(in crate::queue) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        (self.executor.spawn)(Box::pin(task));
    }

    /// Spawns its main driver and its sweeper.
    pub(in crate::queue) fn start(self: &Arc<Self>) {
        self.spawn_driver(None);
        // Loom has no timers, which shows that no wake-up relies on them.
        if let Some(sweeper) = self.sweeper.clone().filter(|_| cfg!(not(tokio_rdma_loom))) {
            self.spawn(sweeper.run(Arc::clone(self)));
        }
    }

    fn spawn_driver(self: &Arc<Self>, worker: Option<usize>) {
        self.spawn(Driver::new(Arc::clone(self), worker).run());
    }

    /// How many lanes for workers each of its queues can have.
    pub(in crate::queue) fn worker_count(&self) -> usize {
        self.worker_inboxes.len()
    }

    pub(in crate::queue) fn is_parallel(&self) -> bool {
        self.executor.is_parallel
    }

    pub(in crate::queue) fn is_crowded(&self) -> bool {
        self.executor.is_crowded
    }

    /// Whether callers post and poll on their way. That pays only where neither enters the kernel.
    pub(in crate::queue) fn callers_help(&self) -> bool {
        self.engine == Engine::Hardware && self.polling != Polling::Events
    }

    /// Makes sure that `worker` has an inbox and a driver. The caller must hold no lock.
    pub(in crate::queue) fn add_worker(self: &Arc<Self>, worker: usize) {
        let inbox = Padded(Mutex::new(Inbox::new(self.sweeper.clone())));
        if self.worker_inboxes[worker].set(Box::new(inbox)).is_ok() {
            // As on each later occasion, the sweeper is woken first.
            self.inbox(Some(worker)).alert();
            self.spawn_driver(Some(worker));
            // If the shard has ended meanwhile, this inbox may have been too late to hear of it.
            if self.reservations.lock().reserved == 0 {
                self.inbox(Some(worker)).end();
            }
        }
    }

    /// That of `worker`, which is spawned on first use. There is none unless callers poll for themselves.
    pub(in crate::queue) fn usher(&self, worker: usize) -> Option<&Usher> {
        let metrics = self.executor.metrics.as_ref()?;
        Some(self.ushers.get(worker)?.get_or_init(|| {
            let (usher, task) = Usher::new(metrics.clone());
            self.spawn(task);
            usher
        }))
    }

    /// The inbox of a worker that has been [added](Self::add_worker), or of the main driver.
    pub(in crate::queue) fn inbox(&self, worker: Option<usize>) -> MutexGuard<'_, Inbox> {
        match worker.and_then(|worker| self.worker_inboxes[worker].get()) {
            Some(inbox) => inbox.0.lock(),
            None => self.main_inbox.0.lock(),
        }
    }

    /// The main driver, as `None`, and each worker that has one.
    fn drivers(&self) -> impl Iterator<Item = Option<usize>> {
        let workers =
            (0..self.worker_count()).filter(|&at| self.worker_inboxes[at].get().is_some());
        [None].into_iter().chain(workers.map(Some))
    }

    pub(super) fn completions(&self) -> Option<Arc<dyn CompletionQueue>> {
        self.cq.0.lock().completions.clone()
    }

    /// Reserves room for `entries` completions, so that the queue cannot overrun.
    pub(in crate::queue) fn reserve(self: &Arc<Self>, entries: u32) -> Option<CqReservation> {
        let completions = self.completions()?;
        let mut reservations = self.reservations.lock();
        if reservations.is_closed || entries > self.capacity - reservations.reserved {
            return None;
        }
        reservations.reserved += entries;
        Some(CqReservation {
            shard: Arc::clone(self),
            completions,
            entries,
        })
    }

    /// How many entries are reserved, unless it takes no new connection.
    pub(super) fn load(&self) -> Option<u32> {
        let reservations = self.reservations.lock();
        (!reservations.is_closed).then_some(reservations.reserved)
    }

    /// Takes a queue off the shard once its pair is gone, with the completions that it left.
    pub(in crate::queue) fn detach(&self, id: QueueId) {
        self.reap_all();
        let mut cq = self.cq.0.lock();
        let queue = cq.queues[usize::from(id.index)].1.take();
        cq.vacant.push(id.index);
        cq.sharers.retain(|_, sharer| *sharer != id);
        // The queue can hold buffers of the user's, which must not be dropped under the lock.
        drop(cq);
        drop(queue);
    }

    /// Stops every connection on the shard, and keeps new ones off it.
    pub(crate) fn fail(&self, cause: &Error) {
        self.close(|queue| queue.stop(cause.clone()));
    }

    /// Like [`fail`](Self::fail), for the end of its runtime. See [`Queue::abandon`].
    pub(super) fn abandon(&self) {
        self.close(|queue| {
            queue.abandon();
        });
    }

    fn close(&self, end: impl Fn(&Queue)) {
        if mem::replace(&mut self.reservations.lock().is_closed, true) {
            return;
        }
        let cq = self.cq.0.lock();
        for queue in cq.queues.iter().filter_map(|(_, queue)| queue.as_ref()) {
            end(queue);
        }
        self.drivers().for_each(|driver| self.inbox(driver).fail());
    }

    /// Polls once, unless another thread is doing so.
    pub(in crate::queue) fn try_poll(&self, poller: Poller, deferred: &mut Deferred) -> Polled {
        self.try_poll_repeatedly(1, poller, deferred)
    }

    /// Polls until there are completions, at most `tries` times.
    pub(in crate::queue) fn try_poll_repeatedly(
        &self,
        tries: u32,
        poller: Poller,
        deferred: &mut Deferred,
    ) -> Polled {
        match self.cq.0.try_lock() {
            Some(cq) => self.poll(cq, tries, poller, deferred),
            None => Polled {
                was_contended: true,
                ..Polled::default()
            },
        }
    }

    fn poll(
        &self,
        mut cq: MutexGuard<'_, Cq>,
        mut tries: u32,
        poller: Poller,
        deferred: &mut Deferred,
    ) -> Polled {
        let Cq {
            completions: Some(completions),
            queues,
            sharers,
            polled,
            ..
        } = &mut *cq
        else {
            return Polled::default();
        };
        let count = loop {
            tries -= 1;
            match completions.poll(polled) {
                Ok(0) if tries > 0 => {}
                Ok(count) => break count.min(POLL_BATCH),
                Err(error) => {
                    drop(cq);
                    self.fail(&explain::refused_call("ibv_poll_cq", error));
                    return Polled::default();
                }
            }
        };
        let queue_of = |completion: &Completion| WrId(completion.id).queue();
        for run in polled[..count].chunk_by(|a, b| queue_of(a) == queue_of(b)) {
            // A destroyed queue pair can leave completions behind, which find no queue here.
            if let Some(queue) = find(queues, queue_of(&run[0])) {
                queue.complete(run, poller, deferred);
            } else if queue_of(&run[0]) == QueueId::SHARED {
                for completion in run {
                    let sharer = sharers.get(&completion.queue_pair);
                    if let Some(queue) = sharer.and_then(|&id| find(queues, id)) {
                        queue.complete(slice::from_ref(completion), poller, deferred);
                    }
                }
            }
        }
        Polled {
            count,
            may_have_more: count == POLL_BATCH,
            was_contended: false,
        }
    }

    /// Hands on every completion that the queue held when this was called.
    pub(crate) fn reap_all(&self) {
        Deferred::around(|deferred| {
            for _ in 0..=self.capacity as usize / POLL_BATCH {
                if !self
                    .poll(self.cq.0.lock(), 1, Poller::ForAll, deferred)
                    .may_have_more
                {
                    break;
                }
            }
        });
    }

    /// Does some of the jobs in the `inbox` of `worker`. One that has to wait goes to the back of it.
    pub(super) fn do_jobs<'a>(
        &'a self,
        worker: Option<usize>,
        mut inbox: MutexGuard<'a, Inbox>,
        deferred: &mut Deferred,
    ) -> MutexGuard<'a, Inbox> {
        for _ in 0..inbox.job_count().min(JOBS_PER_TURN) {
            let Some((queue, job)) = inbox.take_job() else {
                break;
            };
            drop(inbox);
            match (queue.upgrade(), job) {
                (Some(queue), Job::Lane(_, lane)) => queue.serve_lane(lane, deferred),
                (Some(queue), Job::Readers) => queue.serve_readers(deferred),
                (None, _) => {}
            }
            inbox = self.inbox(worker);
            if deferred.wake_count() >= WORK_LIMIT {
                break;
            }
        }
        inbox
    }

    /// Stands in for each driver that is active and has taken no turn since the last sweep.
    pub(in crate::queue) fn sweep(&self, deferred: &mut Deferred) {
        for driver in self.drivers() {
            if self.inbox(driver).is_stuck() {
                self.try_poll(Poller::For(driver), deferred);
                drop(self.do_jobs(driver, self.inbox(driver), deferred));
            }
        }
    }

    /// Notes that a caller polls for an operation itself. A count that is lost does no harm.
    pub(in crate::queue) fn count_self_poll(&self) {
        let count = &self.self_polls.0;
        count.store(
            count.load(Ordering::Relaxed).saturating_add(1),
            Ordering::Relaxed,
        );
    }

    pub(super) fn take_self_polls(&self) -> u32 {
        match self.self_polls.0.load(Ordering::Relaxed) {
            // Under `Busy` the main driver takes no nap.
            count if count == 0 || self.polling == Polling::Busy => 0,
            _ => self.self_polls.0.swap(0, Ordering::Relaxed),
        }
    }
}

fn find(queues: &[(u16, Option<Arc<Queue>>)], id: QueueId) -> Option<&Queue> {
    let (generation, queue) = queues.get(usize::from(id.index))?;
    queue.as_deref().filter(|_| *generation == id.generation)
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shard({} entries)", self.capacity)
    }
}

/// One connection's room in a completion queue. The shard ends with its last reservation.
#[derive(Debug)]
pub(crate) struct CqReservation {
    shard: Arc<Shard>,
    completions: Arc<dyn CompletionQueue>,
    entries: u32,
}

impl CqReservation {
    pub(crate) fn completions(&self) -> Arc<dyn CompletionQueue> {
        Arc::clone(&self.completions)
    }

    /// Keeps only `own` entries, and gives room for all the receives of `pool`, if the shard has
    /// that. Its connections on this shard have that room between them.
    pub(crate) fn seat(&mut self, own: u32, pool: &Arc<SharedPool>) -> Option<Arc<Self>> {
        let reservations = &mut *self.shard.reservations.lock();
        reservations.reserved -= mem::replace(&mut self.entries, own) - own;
        let (seats, key) = (&mut reservations.seats, Arc::downgrade(pool));
        seats.retain(|(_, seat)| seat.strong_count() > 0);
        let mut taken = seats.iter().filter(|(pool, _)| pool.ptr_eq(&key));
        let seat = taken.find_map(|(_, seat)| seat.upgrade());
        if seat.is_some() || pool.count > self.shard.capacity - reservations.reserved {
            return seat;
        }
        reservations.reserved += pool.count;
        let seat = Arc::new(Self {
            shard: Arc::clone(&self.shard),
            completions: self.completions(),
            entries: pool.count,
        });
        seats.push((key, Arc::downgrade(&seat)));
        Some(seat)
    }

    /// Puts the connection's queue on the shard, where it stays until it is torn down.
    pub(crate) fn attach(&self, parts: QueueParts) -> Arc<Queue> {
        let mut cq = self.shard.cq.0.lock();
        let index = cq.vacant.pop().unwrap_or_else(|| {
            cq.queues.push((0, None));
            u16::try_from(cq.queues.len() - 1).expect("a shard has at most 2^16 reservations")
        });
        let (generation, place) = &mut cq.queues[usize::from(index)];
        *generation = generation.wrapping_add(1);
        let id = QueueId {
            index,
            generation: *generation,
        };
        let sharer = parts.shared.as_ref().map(|_| (parts.pair.number(), id));
        let queue = Queue::new(Arc::clone(&self.shard), id, parts);
        *place = Some(Arc::clone(&queue));
        cq.sharers.extend(sharer);
        drop(cq);
        // Only a failure closes a shard that has a reservation. It may have come too early to stop
        // this queue.
        if self.shard.load().is_none() {
            queue.stop(explain::shard_failed());
        }
        queue
    }
}

impl Drop for CqReservation {
    fn drop(&mut self) {
        let shard = &self.shard;
        let mut reservations = shard.reservations.lock();
        reservations.reserved -= self.entries;
        if reservations.reserved == 0 {
            reservations.is_closed = true;
            drop(reservations);
            shard.cq.0.lock().completions = None;
            shard.drivers().for_each(|driver| shard.inbox(driver).end());
            shard.sweeper.iter().for_each(|sweeper| sweeper.end());
        }
    }
}
