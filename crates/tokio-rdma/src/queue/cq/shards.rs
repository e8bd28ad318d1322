//! Which shard a new connection goes on, and when another one opens.

use std::sync::{Arc, Weak};
use std::thread;

use futures::future::{BoxFuture, WeakShared};
use futures::{FutureExt, TryFutureExt};
use tokio::runtime::{self, Handle};
use tokio_rdma_device::{CompletionQueue, Device};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::base::once_map::Making;
use crate::queue::cq::shard::Executor;
use crate::queue::send::LaneId;
use crate::queue::{CqReservation, Polling, Shard};

/// Completion queues are locked memory, so the first ones of a device and runtime divide this many
/// entries among them. Each further round of queues is twice as large.
const FIRST_ROUND: u32 = 16 << 10;
/// The least and the most entries of a first queue, before [`capacity`] takes one off.
const FIRST_SIZES: (u32, u32) = (256, 2048);

/// A completion queue, with its capacity and its vector.
type Opened = (Arc<dyn CompletionQueue>, u32, u32);

/// The shards of one endpoint.
#[derive(Debug)]
pub(crate) struct Shards {
    /// How many to spread over on each device and runtime, if not one for each worker.
    spread: Option<usize>,
    polling: Polling,
    /// How many threads can run at once, as the thread that made the endpoint sees it.
    processors: usize,
    groups: Mutex<Vec<ShardGroup>>,
}

/// The shards of one device on one runtime.
#[derive(Debug)]
struct ShardGroup {
    device: u64,
    runtime: runtime::Id,
    /// The siblings of each place have shards of their own, which only that place's worker polls.
    place: Option<usize>,
    /// The vector of its first shard, so that runtimes of one worker each use different ones.
    first_vector: usize,
    shards: Vec<Weak<Shard>>,
    /// The queue that is being made, so that a storm of connections makes one and not one each.
    opening: Option<WeakShared<BoxFuture<'static, Result<Opened>>>>,
}

impl Shards {
    pub(crate) fn new(spread: Option<usize>, polling: Polling) -> Self {
        Self {
            spread,
            polling,
            processors: thread::available_parallelism().map_or(1, usize::from),
            groups: Mutex::default(),
        }
    }

    /// Reserves `entries` completions on a shard that the current runtime drives.
    ///
    /// If a new shard cannot be opened, it takes any that has room, or else the smallest new one.
    pub(crate) async fn reserve(
        &self,
        device: &dyn Device,
        place: Option<usize>,
        entries: u32,
    ) -> Result<CqReservation> {
        let info = device.info();
        let largest = info.max_completions.min(Shard::MAX_CAPACITY);
        if entries > largest {
            let message = format!(
                "the send and receive queues have {entries} slots together, and a completion \
                 queue of {} holds {largest}: make them shorter",
                info.name
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let runtime = Handle::current();
        let workers = runtime.metrics().num_workers();
        let spread = self
            .spread
            .unwrap_or(workers.min(info.completion_vectors as usize));
        let mut is_frugal = false;
        loop {
            let opening = {
                let mut groups = self.groups.lock();
                let group = ShardGroup::find(&mut groups, info.id, runtime.id(), place);
                let round = group.shards.len() / spread;
                if (round > 0 || is_frugal)
                    && let Some(reservation) = group.reserve(entries)
                {
                    return Ok(reservation);
                }
                let sharers = place.map_or(spread, |_| LaneId::WORKERS);
                let wanted = if is_frugal { 0 } else { size(round, sharers) };
                group.open(device, capacity(wanted, entries).min(largest), spread)
            };
            let opened = opening.clone().await;

            // The first to come back builds the shard, and the others look for room again.
            let mut groups = self.groups.lock();
            let group = ShardGroup::find(&mut groups, info.id, runtime.id(), place);
            let is_first = group
                .opening()
                .is_some_and(|current| current.ptr_eq(&opening));
            if is_first {
                group.opening = None;
            }
            let (completions, capacity, vector) = match opened {
                Ok(opened) => opened,
                Err(error) if is_frugal => return Err(error),
                Err(_) => {
                    is_frugal = true;
                    continue;
                }
            };
            if is_first {
                let spawner = runtime.clone();
                let lanes = lane_count(workers, self.processors);
                let executor = Executor {
                    spawn: Box::new(move |task| drop(spawner.spawn(task))),
                    metrics: Some(runtime.metrics()),
                    is_parallel: workers > 1,
                    lanes,
                    is_crowded: lanes < LaneId::WORKERS,
                };
                let shard = Shard::new(completions, capacity, self.polling, info.engine, executor);
                // A queue that was opened for smaller connections is dropped unused.
                if let Some(reservation) = shard.reserve(entries) {
                    group.shards.push(Arc::downgrade(&shard));
                    drop(groups);
                    tracing::debug!(
                        device = info.name,
                        capacity,
                        vector,
                        "opened a completion queue"
                    );
                    shard.start();
                    return Ok(reservation);
                }
            }
        }
    }
}

/// Each lane has a driver that polls, so with more lanes than processors the drivers keep each
/// other's tasks from running. A single processor is more likely a pinned thread's than the host's.
fn lane_count(workers: usize, processors: usize) -> usize {
    match (2..workers).contains(&processors) {
        true => LaneId::WORKERS.min(1 << processors.ilog2()),
        false => LaneId::WORKERS,
    }
}

/// The size of the queues that are opened once there are `round` times `spread` of them.
fn size(round: usize, spread: usize) -> u32 {
    let share = FIRST_ROUND / u32::try_from(spread).unwrap_or(u32::MAX);
    let first = 1 << share.clamp(FIRST_SIZES.0, FIRST_SIZES.1).ilog2();
    first << round.min(16)
}

/// The capacity to ask for, to get a queue of `size` that holds at least `entries`. Cards add one
/// entry and round up to a power of two, so asking for a power of two would waste half.
fn capacity(size: u32, entries: u32) -> u32 {
    size.max(entries + 1).next_power_of_two() - 1
}

impl ShardGroup {
    /// Finds or adds a group, and drops what has ended.
    fn find(
        groups: &mut Vec<Self>,
        device: u64,
        runtime: runtime::Id,
        place: Option<usize>,
    ) -> &mut Self {
        groups.retain_mut(|group| {
            group
                .shards
                .retain(|shard| shard.upgrade().is_some_and(|shard| shard.load().is_some()));
            !group.shards.is_empty() || group.opening().is_some()
        });
        let found = groups.iter().position(|group| {
            (group.device, group.runtime, group.place) == (device, runtime, place)
        });
        let at = found.unwrap_or_else(|| {
            let first_vector = groups.iter().map(|group| group.shards.len().max(1)).sum();
            groups.push(Self {
                device,
                runtime,
                place,
                first_vector,
                shards: Vec::new(),
                opening: None,
            });
            groups.len() - 1
        });
        &mut groups[at]
    }

    fn opening(&self) -> Option<Making<Opened>> {
        self.opening.as_ref()?.upgrade()
    }

    /// Books on the least loaded shard that has room.
    fn reserve(&self, entries: u32) -> Option<CqReservation> {
        let mut shards: Vec<_> = self.shards.iter().filter_map(Weak::upgrade).collect();
        shards.sort_by_cached_key(|shard| shard.load());
        shards.iter().find_map(|shard| shard.reserve(entries))
    }

    fn open(&mut self, device: &dyn Device, capacity: u32, spread: usize) -> Making<Opened> {
        self.opening().unwrap_or_else(|| {
            let turn = self.shards.len() % spread;
            let vector = (self.first_vector + turn) as u32 % device.info().completion_vectors;
            let queue = device
                .create_completion_queue(capacity, vector)
                .map_err(Error::from_device);
            let opening = queue
                .map_ok(move |queue| (queue, capacity, vector))
                .boxed()
                .shared();
            self.opening = opening.downgrade();
            opening
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_share_lanes_only_where_they_outnumber_the_processors() {
        let hosts = [(2, 2), (8, 2), (8, 6), (8, 1), (6, 96), (256, 192)];
        let lanes = hosts.map(|(workers, processors)| lane_count(workers, processors));
        assert_eq!(lanes, [64, 2, 4, 64, 64, 64]);
    }
}
