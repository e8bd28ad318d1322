//! From a future to the device and back.
//!
//! Each connection has a [`Queue`], behind one mutex. Many queues share a [`Shard`]: a completion
//! queue, and the task that drives it. Locks are taken in the order shard lanes, queue, shard
//! inbox, and no code of the user's runs under any of them but a waker's `clone`.

mod cq;
#[cfg(all(test, tokio_rdma_loom))]
mod model;
mod pair;
mod recv;
mod send;
mod ticket;

use std::mem;
use std::task::Waker;

use tokio_rdma_device::{Opcode, SendFlags};

pub use self::cq::driver::Polling;
pub(crate) use self::cq::shard::{CqReservation, Shard};
pub(crate) use self::cq::shards::Shards;
pub(crate) use self::pair::{Backlog, Progress, Queue, QueueEvent, QueueParts};
pub(crate) use self::recv::Supply;
pub use self::recv::message::Message;
pub(crate) use self::send::SendLimits;
pub(crate) use self::send::in_flight::Cells;
pub(crate) use self::send::pieces::PieceLimits;
pub(crate) use self::ticket::{Reader, Ticket};
use crate::base::error::Outcome;
use crate::base::panic::catch_panic;
use crate::memory::Payload;

/// A list for the operations of a batch, which needs no allocation for the usual few.
pub(crate) type Few<T> = smallvec::SmallVec<[T; 4]>;

/// What a caller wants done. Its payload is registered, unless it goes inline.
#[derive(Debug)]
pub(crate) struct Operation {
    pub(crate) opcode: Opcode,
    pub(crate) flags: SendFlags,
    pub(crate) payload: Payload,
}

impl Operation {
    /// An atomic, or a transfer of nothing.
    #[inline]
    pub(crate) fn bare(opcode: Opcode) -> Self {
        Self {
            opcode,
            flags: SendFlags::empty(),
            payload: Payload::None,
        }
    }

    /// How many send slots it takes.
    pub(crate) fn request_count(&self, limits: &SendLimits) -> usize {
        send::pieces::count(self.opcode, &self.payload, limits.piece)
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

/// What has to wait until the locks are released, because it runs code of the user's.
#[derive(Debug, Default)]
struct Deferred {
    wakers: Vec<Waker>,
    payloads: Vec<Payload>,
    /// Kept apart from the lists, so that cancelling one operation allocates nothing.
    stale_waker: Option<Waker>,
    stale_payload: Payload,
}

impl Deferred {
    #[inline]
    fn wake(&mut self, waker: Waker) {
        self.wakers.push(waker);
    }

    fn discard(&mut self, payload: Payload) {
        match (payload, &self.stale_payload) {
            (Payload::None, _) => {}
            (payload, Payload::None) => self.stale_payload = payload,
            (payload, _) => self.payloads.push(payload),
        }
    }

    /// A waker or a buffer's owner that panics must not cost other operations their wake-up, or
    /// other connections their driver. The panic hook has reported it by the time it is caught.
    #[inline]
    fn run(&mut self) {
        for waker in self.wakers.drain(..) {
            catch_panic(|| waker.wake());
        }
        if !matches!(self.stale_payload, Payload::None) {
            catch_panic(|| drop(mem::take(&mut self.stale_payload)));
            self.payloads
                .drain(..)
                .for_each(|payload| catch_panic(|| drop(payload)));
        }
    }
}
