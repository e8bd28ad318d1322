//! The allocator of one large buffer's blocks.

use std::sync::Arc;
use std::{fmt, mem};

use tokio::task::coop::consume_budget;

use super::{FreeList, PRIVATE, Pool};
use crate::base::error::{Error, Result};
use crate::base::polled_mutex::{Mutex, MutexGuard};
use crate::memory::{Buffer, BufferError};

/// Lends out the equal blocks of one large [`Buffer`], which share its registration.
///
/// Dropping a block returns it. So does dropping the future of its operation, as a timeout does,
/// once the device has finished with it. Taking and returning allocate nothing for a block, and a block holds
/// whatever it held last. Clones are the same pool.
///
/// ```
#[doc = doc_connected!()]
/// let pool = tokio_rdma::BlockPool::new(client.buffer(1 << 20)?, 4096)?;
/// let block = client.offered_region()?.read(0, pool.take().await).await?;
/// assert_eq!(pool.available(), 255);
/// drop(block);
/// assert_eq!(pool.available(), 256);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct BlockPool(Arc<OpenPool>);

/// Once it is dropped, the pool keeps no reference to itself, and so ends with its last block.
struct OpenPool {
    pool: Arc<Pool>,
    count: usize,
}

impl Drop for OpenPool {
    fn drop(&mut self) {
        let references = mem::take(&mut self.pool.free.lock().references);
        drop(references);
    }
}

/// A task that is counted among a pool's waiters.
struct Waiter<'a>(&'a Pool);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.free.lock().waiters -= 1;
    }
}

impl BlockPool {
    /// Cuts `buffer` into blocks of `block_size` bytes. Its length must be one or more whole blocks.
    ///
    /// To get [its owner](Buffer::into_owner) back once the pool and its blocks have gone, first keep an
    /// empty part: `buffer.split_to(0)`.
    pub fn new(buffer: Buffer, block_size: usize) -> Result<Self, BufferError> {
        let len = buffer.len();
        if len == 0 || !len.is_multiple_of(block_size) {
            let message = format!(
                "cannot cut {len} bytes into blocks of {block_size}: give a buffer of one or more \
                 whole blocks"
            );
            return Err(BufferError::new(Error::invalid_input(message), buffer));
        }
        let count = len / block_size;
        let pool = Arc::new(Pool {
            capacity: block_size,
            free: Mutex::new(FreeList {
                blocks: buffer.into_blocks(block_size).collect(),
                references: Vec::with_capacity(count),
                ..FreeList::default()
            }),
            ..Pool::new(block_size, usize::MAX, PRIVATE)
        });
        Ok(Self(Arc::new(OpenPool { pool, count })))
    }

    /// A block, as soon as one is free. Tasks that wait are served in order.
    ///
    /// It has no deadline, so tasks that hold blocks while they wait for more can wait for each other
    /// for ever. Give those all their blocks at once, with [`take_many`](Self::take_many).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no block.
    #[inline]
    pub async fn take(&self) -> Buffer {
        consume_budget().await;
        if let Some(block) = self.try_take() {
            return block;
        }
        let pool = &self.0.pool;
        let block = pool.pop(&mut *self.claim(1).await, pool.capacity);
        block.expect("it has been claimed")
    }

    /// `count` blocks, as soon as that many are free. It waits in the same line as [`take`](Self::take),
    /// and fails at once if the pool has fewer in all.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no block.
    pub async fn take_many(&self, count: usize) -> Result<Vec<Buffer>> {
        let most = self.0.count.min(u32::MAX as usize);
        if count > most {
            return Err(Error::invalid_input(format!(
                "cannot take {count} blocks from a pool that gives at most {most}: take fewer at a \
                 time, or make the pool larger"
            )));
        }
        consume_budget().await;
        let (blocks, mut references) = {
            let free = &mut *self.claim(count).await;
            let kept = free.references.len().saturating_sub(count);
            let references = Vec::from_iter(free.references.drain(kept..));
            (
                Vec::from_iter(free.blocks.drain(free.blocks.len() - count..)),
                references,
            )
        };
        let pool = &self.0.pool;
        let lend = |block| {
            let reference = references.pop().unwrap_or_else(|| Arc::clone(pool));
            Buffer::from_block(block, pool.capacity, Some(reference))
        };
        Ok(blocks.into_iter().rev().map(lend).collect())
    }

    /// A block, if one is free and no task waits for it.
    #[inline]
    pub fn try_take(&self) -> Option<Buffer> {
        self.0.pool.try_take(self.0.pool.capacity)
    }

    /// How many blocks are free, apart from those that are kept for a task which waits.
    pub fn available(&self) -> usize {
        let free = self.0.pool.free.lock();
        free.blocks.len() - free.promised + self.0.pool.permits.available_permits()
    }

    /// Locks the free list, once `count` of its blocks are the caller's to take.
    async fn claim(&self, count: usize) -> MutexGuard<'_, FreeList> {
        let pool = &*self.0.pool;
        let (waiter, unpromised) = {
            let mut free = pool.free.lock();
            let unpromised = free.blocks.len() - free.promised;
            if unpromised >= count {
                return free;
            }
            free.promised += unpromised;
            free.waiters += 1;
            (Waiter(pool), unpromised)
        };
        pool.permits.add_permits(unpromised);
        let permits = pool.permits.acquire_many(count as u32).await;
        permits.expect("the semaphore is never closed").forget();
        drop(waiter);
        let mut free = pool.free.lock();
        free.promised -= count;
        free
    }
}

impl fmt::Debug for BlockPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockPool")
            .field("block_size", &self.0.pool.capacity)
            .field("available", &self.available())
            .finish()
    }
}
