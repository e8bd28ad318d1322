//! From a future to the device and back.
//!
//! - A [`Queue`] is one connection's queue pair. It holds a receive queue, the requests that are in
//!   flight, and a *lane* for each thread that submits atomics.
//! - A lane keeps each operation in a *slot*, from the first poll of its future until both the
//!   future and the device have let go. Slots wait in the lane's *line*, and leave it as a *chain* of
//!   work requests in one post.
//! - An operation whose memory is not ready waits in the [`memory_line`] before it joins its lane's.
//! - A [`Shard`] is a completion queue that many queues share. Its *drivers* are the tasks that
//!   guarantee progress, by posting and polling whatever the callers themselves have not.
//! - A busy worker can get a queue of its own for its atomics, a [*sibling*](siblings) of the first.
//! - A queue can also carry a byte [`stream`], which posts its own requests beside those of the lanes.
//!
//! # Locks
//!
//! They are taken in this order, and any of them may be skipped:
//!
//! 1. the statistics registry, the list of shards, or a connection's table of updates
//! 2. a shard's completion queue
//! 3. a queue's state, a sibling's before that of its first
//! 4. a lane, and never two at once; or a buffer pool, and then that memory's registrations; or the
//!    ledger of a shared pool of receives
//! 5. the inbox of a worker's driver
//! 6. the inbox of the main driver
//! 7. the shard's sweeper
//!
//! Against this order there is only `try_lock`. No code of the user's runs under these locks, except
//! the `clone` of a waker: waking and dropping go through [`Deferred`].

mod budget;
mod completions;
mod cq;
mod deferred;
mod dispatch;
mod lanes;
mod memory_line;
#[cfg(all(test, tokio_rdma_loom))]
mod model;
mod pair;
mod pipeline;
mod recv;
mod self_poll;
mod send;
mod siblings;
mod spare_wakers;
mod streak;
pub(crate) mod stream;
mod submit;
mod update;
mod usher;

use tokio_rdma_device::{Opcode, Remote, SendFlags};

pub use self::cq::polling::Polling;
pub(crate) use self::cq::shard::{CqReservation, Shard};
pub(crate) use self::cq::shards::Shards;
use self::deferred::Deferred;
pub(crate) use self::memory_line::Feeder;
pub(crate) use self::pair::{Backlog, Progress, Queue, QueueEvent, QueueParts};
pub(crate) use self::pipeline::Sink;
pub use self::recv::message::Message;
pub(crate) use self::recv::{Reader, SharedPool, SharedPools, Supply};
pub(crate) use self::send::{BatchRole, Cells, PieceLimits, SendLimits, count_pieces};
pub(crate) use self::siblings::MOST_SIBLINGS;
pub(crate) use self::submit::Atomic;
pub(crate) use self::update::Update;
use crate::base::error::Outcome;
use crate::memory::Payload;

/// A list for the operations of a batch, which needs no allocation for the usual few.
pub(crate) type Few<T> = smallvec::SmallVec<[T; 4]>;

/// What a caller wants done.
#[derive(Debug)]
pub(crate) struct Operation {
    pub(crate) opcode: Opcode,
    pub(crate) flags: SendFlags,
    pub(crate) payload: Payload,
    /// Posted before the operations of all other lanes. See [`Queue::limit_bulk`].
    pub(crate) urgent: bool,
}

impl Operation {
    /// An atomic, or a transfer of nothing.
    #[inline]
    pub(crate) fn bare(opcode: Opcode) -> Self {
        Self {
            opcode,
            flags: SendFlags::empty(),
            payload: Payload::None,
            urgent: false,
        }
    }

    /// A WRITE of nothing, which the peer's device answers by itself.
    pub(crate) fn probe() -> Self {
        // Some iWARP cards treat the key 0 specially, though no device checks it at length 0.
        let remote = Remote { addr: 0, rkey: 1 };
        Self::bare(Opcode::Write {
            remote,
            immediate: None,
        })
    }

    #[cold]
    pub(crate) fn refused(self) -> Finished {
        Finished {
            result: Err(Outcome::NotApplied),
            payload: self.payload,
        }
    }
}

/// How an operation ended. [`Queue::cause`] says why one failed.
#[derive(Debug)]
pub(crate) struct Finished {
    /// For an atomic, the prior value.
    pub(crate) result: Result<u64, Outcome>,
    pub(crate) payload: Payload,
}
