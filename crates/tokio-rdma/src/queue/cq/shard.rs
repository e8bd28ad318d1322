//! A completion queue, and the connections that share it.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio_rdma_device::{Completion, CompletionQueue};

use crate::base::error::{Error, explain};
use crate::base::mutex::Mutex;
use crate::memory::Pools;
use crate::queue::cq::wr_id::{QueueId, WrId};
use crate::queue::{Deferred, Queue, QueueParts};

/// How many completions one poll takes.
const POLL_BATCH: usize = 32;

/// What may yet arrive in the completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::queue) enum Expecting {
    Nothing,
    /// Receives are posted, and the peer may use one at any time or never.
    Messages,
    /// Requests are in flight.
    Replies,
}

/// Aligned so that two shards never share a cache line, or a prefetched pair of them.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Shard {
    pub(in crate::queue) completions: Arc<dyn CompletionQueue>,
    pub(in crate::queue) capacity: u32,
    /// Whoever polls holds this until the completions are delivered, which keeps them in order.
    lanes: Mutex<Lanes>,
    inbox: Mutex<Inbox>,
    /// Buffers for the shard's connections, so that those of two shards share no lock.
    pub(crate) pools: Pools,
}

#[derive(Debug)]
struct Lanes {
    /// By index: the current or the last generation, and the queue if there is one.
    table: Vec<(u16, Option<Arc<Queue>>)>,
    vacant: Vec<u16>,
    polled: [Completion; POLL_BATCH],
}

/// What the queues have told the driver.
#[derive(Debug, Default)]
struct Inbox {
    /// Lanes with operations to post.
    to_flush: Vec<QueueId>,
    /// How many lanes expect each thing, indexed by [`Expecting`]. The first count means nothing.
    expecting: [usize; 3],
    /// There is news since the driver last looked.
    unread: bool,
    driver: Option<Waker>,
    driver_is_parked: bool,
    /// Completion queue entries that connections have reserved.
    reserved: u32,
    /// It takes no new connection, because it has failed or fallen empty.
    closed: bool,
}

/// What the driver finds in the inbox.
#[derive(Clone, Copy, Debug)]
pub(in crate::queue) struct Outlook {
    pub(in crate::queue) expecting: Expecting,
    pub(in crate::queue) must_flush: bool,
    /// The last connection has left.
    pub(in crate::queue) ended: bool,
}

impl Shard {
    /// The most entries that a shard may have: each lane books one at least, and has 16 bits.
    pub(in crate::queue) const MAX_CAPACITY: u32 = 1 << 16;

    pub(in crate::queue) fn new(completions: Arc<dyn CompletionQueue>, capacity: u32) -> Arc<Self> {
        let polled = [Completion::default(); POLL_BATCH];
        Arc::new(Self {
            completions,
            capacity,
            lanes: Mutex::new(Lanes {
                table: Vec::new(),
                vacant: Vec::new(),
                polled,
            }),
            inbox: Mutex::default(),
            pools: Pools::private(),
        })
    }

    /// Reserves room for `entries` completions, so that the queue cannot overrun.
    pub(in crate::queue) fn reserve(self: &Arc<Self>, entries: u32) -> Option<CqReservation> {
        let mut inbox = self.inbox.lock();
        if inbox.closed || entries > self.capacity - inbox.reserved {
            return None;
        }
        inbox.reserved += entries;
        Some(CqReservation {
            shard: Arc::clone(self),
            entries,
        })
    }

    /// How much is reserved, unless it takes no new connection.
    pub(in crate::queue) fn load(&self) -> Option<u32> {
        let inbox = self.inbox.lock();
        (!inbox.closed).then_some(inbox.reserved)
    }

    /// Takes a queue off the shard once its pair is gone, with the completions that it left.
    pub(in crate::queue) fn detach(&self, lane: QueueId) {
        self.reap_all();
        let mut lanes = self.lanes.lock();
        let _queue = lanes.table[usize::from(lane.index)].1.take();
        lanes.vacant.push(lane.index);
        drop(lanes);
    }

    /// Stops every connection on the shard, and keeps new ones off it.
    pub(crate) fn fail(&self, cause: &Error) {
        if !mem::replace(&mut self.inbox.lock().closed, true) {
            let lanes = self.lanes.lock();
            let queues = lanes.table.iter().filter_map(|(_, queue)| queue.as_ref());
            queues.for_each(|queue| queue.stop(cause.clone()));
        }
    }

    /// Polls once and delivers. Says how many completions there were, and whether more may wait.
    pub(in crate::queue) fn reap(&self, deferred: &mut Deferred) -> (usize, bool) {
        let mut guard = self.lanes.lock();
        let Lanes { table, polled, .. } = &mut *guard;
        let count = match self.completions.poll(polled) {
            Ok(count) => count.min(POLL_BATCH),
            Err(error) => {
                drop(guard);
                self.fail(&explain::refused_call("ibv_poll_cq", error));
                return (0, false);
            }
        };
        let lane_of = |completion: &Completion| WrId(completion.id).lane();
        for run in polled[..count].chunk_by(|a, b| lane_of(a) == lane_of(b)) {
            // A destroyed queue pair can leave completions behind, which find no queue here.
            if let Some(queue) = find(table, lane_of(&run[0])) {
                queue.complete(run, deferred);
            }
        }
        (count, count == POLL_BATCH)
    }

    /// Delivers every completion that the queue held when this was called.
    pub(crate) fn reap_all(&self) {
        let mut deferred = Deferred::default();
        for _ in 0..=self.capacity as usize / POLL_BATCH {
            let (_, more) = self.reap(&mut deferred);
            if !more {
                break;
            }
        }
        deferred.run();
    }

    /// Posts for the lanes that have asked. Those that wait for a wave stay in `due`.
    pub(in crate::queue) fn tend(&self, due: &mut Vec<QueueId>) {
        due.append(&mut self.inbox.lock().to_flush);
        let lanes = self.lanes.lock();
        due.retain(|&lane| find(&lanes.table, lane).is_some_and(|queue| !queue.tend()));
    }

    /// A queue says that what it expects has changed, or asks for a flush.
    #[inline]
    pub(in crate::queue) fn notify(
        &self,
        before: Expecting,
        now: Expecting,
        flush: Option<QueueId>,
    ) {
        let mut inbox = self.inbox.lock();
        inbox.expecting[before as usize] = inbox.expecting[before as usize].wrapping_sub(1);
        inbox.expecting[now as usize] = inbox.expecting[now as usize].wrapping_add(1);
        if let Some(lane) = flush {
            inbox.to_flush.push(lane);
        }
        if flush.is_some() || now != Expecting::Nothing {
            inbox.alert_driver();
        }
    }

    /// Reads the inbox. Whatever arrives after this ends the next [`poll_news`](Self::poll_news).
    pub(in crate::queue) fn outlook(&self) -> Outlook {
        let mut inbox = self.inbox.lock();
        inbox.unread = false;
        let expecting = match inbox.expecting {
            [_, 0, 0] => Expecting::Nothing,
            [_, _, 0] => Expecting::Messages,
            _ => Expecting::Replies,
        };
        let ended = inbox.closed && inbox.reserved == 0;
        Outlook {
            expecting,
            must_flush: !inbox.to_flush.is_empty(),
            ended,
        }
    }

    pub(in crate::queue) fn poll_news(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut inbox = self.inbox.lock();
        if inbox.unread {
            return Poll::Ready(());
        }
        if !inbox
            .driver
            .as_ref()
            .is_some_and(|known| known.will_wake(cx.waker()))
        {
            inbox.driver = Some(cx.waker().clone());
        }
        inbox.driver_is_parked = true;
        Poll::Pending
    }
}

#[inline]
fn find(table: &[(u16, Option<Arc<Queue>>)], lane: QueueId) -> Option<&Queue> {
    let (generation, queue) = table.get(usize::from(lane.index))?;
    queue.as_deref().filter(|_| *generation == lane.generation)
}

impl Inbox {
    /// The driver is a task of the library's, so waking it is safe under any lock.
    #[inline]
    fn alert_driver(&mut self) {
        self.unread = true;
        if mem::take(&mut self.driver_is_parked)
            && let Some(driver) = &self.driver
        {
            driver.wake_by_ref();
        }
    }
}

/// One connection's room on a shard. The shard ends with its last reservation.
#[derive(Debug)]
pub(crate) struct CqReservation {
    shard: Arc<Shard>,
    entries: u32,
}

impl CqReservation {
    pub(crate) fn completions(&self) -> Arc<dyn CompletionQueue> {
        Arc::clone(&self.shard.completions)
    }

    /// Puts the connection's queue on the shard, where it stays until it is torn down.
    pub(crate) fn attach(&self, parts: QueueParts) -> Arc<Queue> {
        let mut lanes = self.shard.lanes.lock();
        let index = lanes.vacant.pop().unwrap_or_else(|| {
            lanes.table.push((0, None));
            u16::try_from(lanes.table.len() - 1)
                .expect("a shard has room for 2^16 reservations at most")
        });
        let (generation, place) = &mut lanes.table[usize::from(index)];
        *generation = generation.wrapping_add(1);
        let lane = QueueId {
            index,
            generation: *generation,
        };
        let queue = Arc::new(Queue::new(Arc::clone(&self.shard), lane, parts));
        *place = Some(Arc::clone(&queue));
        drop(lanes);
        // A reserved shard is closed only by a failure, which may have come too early to stop this.
        if self.shard.load().is_none() {
            queue.stop(explain::shard_failed());
        }
        queue
    }
}

impl Drop for CqReservation {
    fn drop(&mut self) {
        let mut inbox = self.shard.inbox.lock();
        inbox.reserved -= self.entries;
        if inbox.reserved == 0 {
            inbox.closed = true;
            inbox.alert_driver();
        }
    }
}
