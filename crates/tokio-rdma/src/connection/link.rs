//! What a connection holds on the device: how that is made, and the one way in which it ends.

use std::mem;
use std::sync::Arc;

use futures::TryFutureExt;
use futures::future::try_join;
use tokio::sync::{OwnedSemaphorePermit, SetOnce};
use tokio_rdma_device::{self as dev, CmId, Memory, QueuePairSpec, QueueSizes, Registration};

use crate::error::explain;
use crate::memory::{Pool, Scope};
use crate::options::Receives;
use crate::queue::{Booking, Cells, PieceLimits, Queue, QueueParts, SendLimits, Supply};
use crate::stats::Account;
use crate::{Endpoint, Error, Options, Result, SharedRegion};

/// Segments in one request. Each one makes every slot of the send queue larger.
const SEGMENTS: u32 = 8;
/// Up to this many bytes travel inside their request, which saves the card a read of memory.
const INLINE: u32 = 128;

/// A queue pair with all that it needs. Dropping it tears all of that down, in order, without
/// blocking and without a runtime.
#[derive(Debug)]
pub(super) struct Link {
    pub(super) queue: Arc<Queue>,
    pub(super) scope: Arc<Scope>,
    pub(super) limits: SendLimits,
    pub(super) account: Arc<Account>,
    /// Set to the cause once the teardown is complete.
    pub(super) closed: Arc<SetOnce<Error>>,
    /// The cause to give if it is dropped before the queue has one.
    pub(super) cause: Error,
    /// The pool of receives, and how many buffers it grows by.
    pool: Option<(Arc<Pool>, usize)>,
    held: Option<Held>,
}

/// What has to outlive the queue pair, in the order in which it goes.
#[derive(Debug)]
struct Held {
    id: Arc<dyn CmId>,
    _cells: Box<dyn Registration>,
    _offered: Option<SharedRegion>,
    _booking: Booking,
    _scope: Arc<Scope>,
    _permit: OwnedSemaphorePermit,
}

impl Link {
    /// Makes the queue pair of `id`, and posts its receives.
    pub(super) async fn open(
        endpoint: &Endpoint,
        id: &Arc<dyn CmId>,
        scope: Arc<Scope>,
        options: &Options,
    ) -> Result<Self> {
        let permit = endpoint.0.connections.take()?;
        let device = scope.device();
        let depth = options.send_queue_depth.min(device.max_queue_depth);
        let receive_depth = options.receives.depth().min(device.max_queue_depth);
        let booking = endpoint
            .0
            .shards
            .book(&**scope.raw_device(), depth + receive_depth)
            .await?;

        let memory = Arc::new(Memory::zeroed(Cells::size(depth)).map_err(Error::from_device)?);
        let cells = scope
            .domain()
            .register(Arc::clone(&memory), dev::Access::LOCAL_WRITE);
        let segments = SEGMENTS.min(device.max_segments);
        let pair = id.create_queue_pair(QueuePairSpec {
            domain: Arc::clone(scope.domain()),
            completions: booking.completions(),
            sizes: QueueSizes {
                send: depth,
                receive: receive_depth,
                segments,
                inline: INLINE,
            },
        });
        let (cells, pair) = try_join(cells, pair).map_err(Error::from_device).await?;

        let limits = SendLimits {
            depth,
            fetches: 0,
            piece: PieceLimits {
                bytes: device.max_message,
                segments: segments.max(1),
                read_segments: segments.min(device.max_read_segments).max(1),
            },
            inline: pair.sizes().inline,
            combine: options.combine,
        };
        // One buffer more than can be posted, for the message that the reader is looking at.
        let batch = receive_depth as usize + 1;
        let supply = match options.receives {
            Receives::Pool { size, .. } => Some(Supply {
                pool: Pool::new(size, 4 * batch),
                scope: Arc::clone(&scope),
                size,
            }),
            Receives::Off | Receives::Slots(_) => None,
        };
        let pool = supply
            .as_ref()
            .map(|supply| (Arc::clone(&supply.pool), batch));
        let queue = booking.attach(QueueParts {
            pair,
            limits,
            cells: Cells {
                memory,
                lkey: cells.lkey(),
            },
            receive_depth: receive_depth as usize,
            supply,
        });
        let link = Self {
            account: Arc::new(endpoint.0.ledger.open_account(&queue, &device.name)),
            closed: Arc::default(),
            cause: explain::closed(),
            held: Some(Held {
                id: Arc::clone(id),
                _cells: cells,
                _offered: options.offer.clone(),
                _booking: booking,
                _scope: Arc::clone(&scope),
                _permit: permit,
            }),
            queue,
            scope,
            limits,
            pool,
        };
        link.feed_receives().await?;
        Ok(link)
    }

    /// Posts receives from the pool, and enlarges the pool if it has none to give.
    pub(super) async fn feed_receives(&self) -> Result<()> {
        if let Some((pool, batch)) = &self.pool
            && !self.queue.refill()
        {
            let grow = async {
                let arena = pool.allocate(*batch, dev::Access::LOCAL_WRITE)?;
                arena.register(&self.scope).await.map(|_| pool.add(arena))
            };
            grow.await
                .map_err(|error| error.context("cannot get buffers to receive into"))?;
            self.queue.refill();
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let Some(held) = self.held.take() else { return };
        // What has already completed is reported as such, and an earlier failure stays the cause.
        self.queue.shard().reap_all();
        self.queue.stop(self.cause.clone());
        // This fails, harmlessly, if the handshake never got that far.
        drop(held.id.disconnect());

        let (queue, closed) = (Arc::clone(&self.queue), Arc::clone(&self.closed));
        let span = tracing::Span::current();
        self.queue.tear_down(move |destroyed| {
            match destroyed {
                true => drop(held),
                false => mem::forget(held),
            }
            let cause = queue.cause();
            span.in_scope(|| tracing::debug!(%cause, "closed"));
            drop(closed.set(cause));
        });
    }
}
