//! What a connection holds on the device: how that is made, and the one way in which it ends.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use futures::future::try_join;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, SetOnce};
use tokio_rdma_device::{
    self as dev, CmId, Memory, Pending, QueuePairSpec, QueueSizes, Registration,
};

use super::registry::StatsHandle;
use super::relay::{self, RelayDevice};
use super::{Companions, LinkConfig, LinkContext, Purpose, Receives};
use crate::base::error::{Error, ErrorKind, Result, explain};
use crate::base::metrics::Gauged;
use crate::base::once_map::Making;
use crate::base::runtime::Runtime;
use crate::memory::{DevicePd, Exposure, Membership, Pool, Shortage, Window};
use crate::queue::{
    Cells, CqReservation, PieceLimits, Queue, QueueParts, SendLimits, SharedPool, Supply, stream,
};

/// Segments in one request. Each one makes every slot of the send queue larger.
const SEGMENTS: u32 = 8;
/// Up to this many bytes travel inside their request, which saves the card a read of memory.
const INLINE: u32 = 128;

/// A queue pair with all that it needs. Dropping it tears all of that down, in order, without
/// blocking and without a runtime.
#[derive(Debug)]
pub(super) struct Link {
    pub(super) queue: Arc<Queue>,
    pub(super) pd: Arc<DevicePd>,
    pub(super) window: Arc<Window>,
    pub(super) limits: SendLimits,
    pub(super) stats: Arc<StatsHandle>,
    /// Set to the cause once the teardown is complete.
    pub(super) closed: Arc<SetOnce<Error>>,
    /// The cause to give if it is dropped before the queue has one.
    pub(super) cause: Error,
    pub(super) companions: Arc<Companions>,
    /// The pool of receives, and how many buffers it grows by.
    pool: Option<(Arc<Pool>, usize)>,
    /// How long that pool may wait for locked memory.
    send_timeout: Duration,
    is_disconnected: bool,
    retained: Option<Retained>,
}

/// What has to outlive the queue pair, in the order in which it goes.
#[derive(Debug)]
struct Retained {
    id: Arc<dyn CmId>,
    _cells: Box<dyn Registration>,
    _offered: Option<Arc<Exposure>>,
    _reservation: CqReservation,
    _sharing: Option<Sharing>,
    _scope: Arc<DevicePd>,
    _member: Membership,
    _permit: OwnedSemaphorePermit,
    _gauged: Gauged,
}

/// A connection's hold on a shared pool of receives.
#[derive(Debug)]
struct Sharing {
    pool: Arc<SharedPool>,
    /// Lets later connections find the pool.
    _listed: Making<Arc<SharedPool>>,
    _seat: Arc<CqReservation>,
}

/// Reserves room for `entries` completions, on a shard that has room for any shared pool's too.
async fn reserve(
    context: &LinkContext,
    pd: &Arc<DevicePd>,
    entries: u32,
    config: &LinkConfig,
) -> Result<(CqReservation, Option<Sharing>)> {
    let (shards, device) = (&context.shards, &**pd.raw_device());
    let place = match config.purpose {
        Purpose::Sibling(place) => Some(place),
        Purpose::Ordinary | Purpose::Relay => None,
    };
    let reserve = |entries| {
        pd.budget()
            .reclaiming(move || shards.reserve(device, place, entries))
    };
    let Receives::Shared { count, size } = config.receives else {
        return Ok((reserve(entries).await?, None));
    };
    let found = context.shared_pools.get(pd, count, size).await;
    let (pool, _listed) =
        found.map_err(|error| error.context("cannot make the shared pool of receives"))?;
    // Most shards have the pool's room already. The second attempt brings it along.
    let mut wanted = entries;
    loop {
        let mut reservation = reserve(wanted).await?;
        if let Some(_seat) = reservation.seat(entries, &pool) {
            return Ok((
                reservation,
                Some(Sharing {
                    pool,
                    _listed,
                    _seat,
                }),
            ));
        }
        wanted = entries + count;
    }
}

impl Retained {
    /// Keeps all this for ever, because the queue pair could not be destroyed and may still use it.
    fn leak(self) {
        let Self {
            id,
            _cells,
            _offered,
            _reservation,
            _sharing,
            _scope,
            _member,
            _permit,
            _gauged,
        } = self;
        mem::forget((id, _cells, _offered, _reservation, _sharing, _scope));
    }
}

impl Link {
    /// Makes the queue pair of `id`, and posts its receives.
    pub(super) async fn open(
        context: &LinkContext,
        id: &Arc<dyn CmId>,
        pd: Arc<DevicePd>,
        config: &LinkConfig,
        companions: Arc<Companions>,
    ) -> Result<Self> {
        let permit = context.connections.take()?;
        let device = pd.device();
        let depth = config.send_queue_depth.min(device.max_queue_depth);
        let receive_depth = config.receives.depth().min(device.max_queue_depth);
        let budget = Arc::clone(pd.budget());
        let is_relay = config.purpose == Purpose::Relay;
        let (reservation, sharing) = if is_relay {
            let device = RelayDevice(&**pd.raw_device());
            let reserve = || context.shards.reserve(&device, None, relay::COMPLETIONS);
            (budget.reclaiming(reserve).await?, None)
        } else {
            reserve(context, &pd, depth + receive_depth, config).await?
        };
        let shared = sharing.as_ref().map(|sharing| &sharing.pool);

        let memory = Arc::new(Memory::zeroed(Cells::size(depth)).map_err(Error::from_device)?);
        let cells = budget.reclaiming(|| {
            let cells = pd
                .domain()
                .register(Arc::clone(&memory), dev::Access::LOCAL_WRITE);
            cells.map_err(Error::from_device)
        });
        let segments = SEGMENTS.min(device.max_segments);
        let sizes = QueueSizes {
            send: depth,
            receive: receive_depth,
            segments,
            inline: INLINE,
        };
        let pair = budget.reclaiming(|| {
            let mut spec = QueuePairSpec {
                domain: Arc::clone(pd.domain()),
                completions: reservation.completions(),
                shared: shared.map(|pool| Arc::clone(&pool.queue)),
                sizes,
            };
            if is_relay {
                spec = relay::carrier_spec(spec);
            }
            id.create_queue_pair(spec).map_err(Error::from_device)
        });
        let (cells, mut pair) = try_join(cells, pair).await?;
        if is_relay {
            let (completions, cells) = (reservation.completions(), Arc::clone(&memory));
            pair = relay::wrap(pair, sizes, completions, &pd, cells).await?;
        }

        let limits = SendLimits {
            depth: depth.min(pair.sizes().send),
            piece: PieceLimits {
                bytes: device.max_message,
                segments: segments.max(1),
                read_segments: segments.min(device.max_read_segments).max(1),
            },
            inline: pair.sizes().inline,
            combine: config.combine,
            // Soft-iWARP completes a WRITE ahead of an earlier READ, and lends the pages of an unsignalled
            // request to TCP beyond its completion. A relay makes its own completions, in order.
            completes_in_order: device.transport != dev::Transport::Iwarp
                || device.card_vendor.is_some()
                || matches!(config.purpose, Purpose::Relay),
            checks_reads: device.cuts_reads_short,
            pipeline_bytes: device
                .restrictions
                .useful_bytes_in_flight
                .unwrap_or(u32::MAX) as usize,
        };
        // One buffer more than can be posted, for the message that the reader is looking at.
        let batch = receive_depth as usize + 1;
        let size = match config.receives {
            Receives::Pool { size, .. } => Some(size),
            Receives::Stream => Some(stream::RECEIVE_SIZE),
            Receives::Off | Receives::Slots(_) | Receives::Shared { .. } => None,
        };
        let supply = size.map(|size| Supply {
            pool: Pool::private(size, 4 * batch),
            pd: Arc::clone(&pd),
            size,
        });
        let pool = supply
            .as_ref()
            .map(|supply| (Arc::clone(&supply.pool), batch));
        let queue = reservation.attach(QueueParts {
            pair,
            limits,
            cells: Cells {
                memory,
                lkey: cells.lkey(),
            },
            receive_depth: receive_depth as usize,
            supply,
            shared: shared.cloned(),
        });
        companions.attach(&queue, &pd);
        let link = Self {
            companions,
            stats: Arc::new(context.stats.register(&queue, &device.name)),
            window: Window::new(&budget),
            closed: Arc::default(),
            cause: explain::closed(),
            send_timeout: config.send_timeout,
            is_disconnected: false,
            retained: Some(Retained {
                id: Arc::clone(id),
                _cells: cells,
                _offered: config.offer.clone(),
                _reservation: reservation,
                _sharing: sharing,
                _scope: Arc::clone(&pd),
                _member: budget.join(Arc::clone(&queue) as _),
                _permit: permit,
                _gauged: Gauged::new("tokio_rdma_connections"),
            }),
            queue,
            pd,
            limits,
            pool,
        };
        link.feed_receives().await?;
        Ok(link)
    }

    /// Posts receives from the pool, and enlarges the pool if it has none to give.
    pub(super) fn feed_receives(&self) -> impl Future<Output = Result<()>> + use<> {
        let pool = self.pool.clone();
        let queue = Arc::clone(&self.queue);
        let pd = Arc::clone(&self.pd);
        let (runtime, timeout) = (Runtime::new(Handle::current()), self.send_timeout);
        let feed = async move {
            let Some((pool, batch)) = pool else {
                // A shared pool has its receives posted, but the driver has yet to hear of them.
                queue.refill();
                return Ok(());
            };
            let mut shortage = Shortage::new(pd.budget(), &runtime, pool.size_of(batch), timeout);
            while !queue.refill() {
                if let Err(error) = pool.grow(batch, &pd).await {
                    shortage.wait(error).await?;
                }
            }
            Ok(())
        };
        feed.map_err(|error: Error| error.context("cannot get buffers to receive into"))
    }

    /// Like dropping it, but waits for the queue pair to stop before the last poll. Some cards
    /// discard a destroyed pair's completions, which would lose a message that has been acknowledged.
    pub(super) async fn end(mut self, cause: Error) {
        let is_closing = cause.kind() == ErrorKind::Closed && cause.is_orderly_end();
        self.cause = cause;
        // The peer would end its companions with the connection, so their operations have to end first.
        if is_closing && let Some(failure) = self.companions.drain().await {
            self.cause = failure;
        }
        if let Some(disconnecting) = self.disconnect() {
            drop(disconnecting.await);
        }
        self.companions.gone().await;
    }

    /// The first time, stops posting and disconnects. That fails, harmlessly, if the handshake
    /// never got far enough.
    fn disconnect(&mut self) -> Option<Pending<()>> {
        let retained = self
            .retained
            .as_ref()
            .filter(|_| !mem::replace(&mut self.is_disconnected, true))?;
        // What has already completed is reported as such, and an earlier failure stays the cause.
        self.queue.shard().reap_all();
        self.queue.stop(self.cause.clone());
        let disconnecting = retained.id.disconnect();
        self.companions.dismiss(self.queue.cause());
        Some(disconnecting)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        drop(self.disconnect());
        let Some(retained) = self.retained.take() else {
            return;
        };
        let (queue, closed) = (Arc::clone(&self.queue), Arc::clone(&self.closed));
        let span = tracing::Span::current();
        self.queue.tear_down(move |destroyed| {
            match destroyed {
                true => drop(retained),
                false => retained.leak(),
            }
            let cause = queue.cause();
            span.in_scope(|| tracing::debug!(%cause, "closed"));
            drop(closed.set(cause));
        });
    }
}
