//! Free lists of buffers, so that an operation neither allocates nor registers.
#![expect(unsafe_code, reason = "a pool keeps references to itself")]

mod blocks;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::Semaphore;
use tokio_rdma_device as dev;

pub use self::blocks::BlockPool;
use super::buffer::{Arena, Block, PRIVATE};
use super::{Buffer, DevicePd};
use crate::base::error::Result;
use crate::base::polled_mutex::Mutex;

/// A cache line, so that two buffers never share one.
const SMALLEST: usize = 64;
/// Anything larger gets memory of its own, of just its size.
const LARGEST: usize = 4 << 20;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
/// Small buffers are registered together, in arenas of this size.
const ARENA_SIZE: usize = 64 << 10;
/// How many free bytes one size class keeps.
const KEPT_BYTES: usize = 64 << 20;

/// Free buffers of one capacity.
pub(crate) struct Pool {
    /// Rises with each new pool, so that a seeded run visits pools in the same order every time.
    pub(super) id: u64,
    capacity: usize,
    most_kept: usize,
    access: dev::Access,
    free: Mutex<FreeList>,
    /// One for each block that is [promised](FreeList::promised). Tasks wait for them in order.
    permits: Semaphore,
}

#[derive(Default)]
struct FreeList {
    /// A stack, so the blocks at the bottom have been free for longest.
    #[expect(
        clippy::vec_box,
        reason = "the box is what moves in and out, with no allocation"
    )]
    blocks: Vec<Box<Block>>,
    /// How many blocks at the bottom nobody has taken since the last [`Pool::release`].
    idle: usize,
    /// How many tasks wait for a block, which only those of a [`BlockPool`] do.
    waiters: usize,
    /// How many of the blocks have been free while a task waited, and go only to whoever has a permit.
    promised: usize,
    /// The references to the pool that returned buffers have left for the next ones, since cloning and
    /// dropping the `Arc` would double a block's cost. It has room only while a [`BlockPool`] exists.
    references: Vec<Arc<Pool>>,
}

/// Which free buffers a pool is to give back.
#[derive(Clone, Copy, Debug)]
pub(super) enum Release {
    /// Those that nobody has taken since the last release.
    Idle,
    All,
}

impl Pool {
    /// An empty pool of private buffers that hold at least `size` bytes.
    pub(crate) fn private(size: usize, most_kept: usize) -> Arc<Self> {
        Arc::new(Self::new(size, most_kept, PRIVATE))
    }

    fn new(size: usize, most_kept: usize, access: dev::Access) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            capacity: size.max(1).next_multiple_of(SMALLEST),
            most_kept,
            access,
            free: Mutex::default(),
            permits: Semaphore::const_new(0),
        }
    }

    /// The bytes that `count` of its buffers take.
    pub(crate) fn size_of(&self, count: usize) -> usize {
        self.capacity.saturating_mul(count)
    }

    /// Adds `count` buffers that are registered in `pd`.
    pub(crate) async fn grow(self: &Arc<Self>, count: usize, pd: &DevicePd) -> Result<()> {
        let arena = Arena::zeroed(self.size_of(count), self.access)?;
        arena.register(pd).await?;
        pd.budget().watch(self);
        self.add(arena);
        Ok(())
    }

    fn add(&self, arena: Arena) {
        self.free.lock().blocks.extend(arena.carve(self.capacity));
    }

    /// A free buffer of `len` bytes, which hold whatever they held last.
    #[inline]
    pub(crate) fn try_take(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        let free = &mut *self.free.lock();
        if free.blocks.len() == free.promised {
            // Those who waited for these may have gone.
            self.permits.try_acquire().ok()?.forget();
            free.promised -= 1;
        }
        self.pop(free, len)
    }

    #[inline]
    fn pop(self: &Arc<Self>, free: &mut FreeList, len: usize) -> Option<Buffer> {
        let block = free.blocks.pop()?;
        free.idle = free.idle.min(free.blocks.len());
        let pool = free.references.pop().unwrap_or_else(|| Arc::clone(self));
        Some(Buffer::from_block(block, len, Some(pool)))
    }

    #[inline]
    pub(super) fn put_back(self: Arc<Self>, block: Box<Block>) {
        // SAFETY: `self` keeps the pool alive, until it moves into `references`. Nobody can take it
        // from there before the lock is released, which is one store and the last use of `pool`.
        let pool = unsafe { &*Arc::as_ptr(&self) };
        let mut free = pool.free.lock();
        if free.blocks.len() >= pool.most_kept {
            return;
        }
        free.blocks.push(block);
        if free.waiters > 0 {
            free.promised += 1;
            drop(free);
            self.permits.add_permits(1);
        } else if free.references.len() < free.references.capacity() {
            free.references.push(self);
        }
    }

    /// Deregisters and frees each arena all of whose blocks are among `which`. If there is no such
    /// arena, it allocates nothing.
    pub(super) fn release(&self, which: Release) {
        let mut free = self.free.lock();
        let end = match which {
            Release::Idle => free.idle,
            Release::All => free.blocks.len(),
        };
        let candidates = &mut free.blocks[..end];
        candidates.sort_unstable_by_key(|block| block.arena_id);
        let unused: Vec<_> = candidates
            .chunk_by(|a, b| a.arena_id == b.arena_id)
            .filter(|blocks| blocks.len() == blocks[0].blocks_in_arena())
            .map(|blocks| blocks[0].arena_id)
            .collect();
        let is_unused = |block: &mut Box<Block>| unused.binary_search(&block.arena_id).is_ok();
        let released: Vec<_> = free.blocks.extract_if(..end, is_unused).collect();
        free.idle = free.blocks.len();
        drop(free);
        drop(released);
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} bytes each)", self.capacity)
    }
}

/// A [`Pool`] for each power of two.
#[derive(Debug)]
pub(crate) struct Pools {
    access: dev::Access,
    classes: [OnceLock<Arc<Pool>>; CLASSES],
}

impl Pools {
    pub(super) fn new(access: dev::Access) -> Self {
        Self {
            access,
            classes: Default::default(),
        }
    }

    /// Pools of buffers that no peer can reach.
    pub(crate) fn private() -> Self {
        Self::new(PRIVATE)
    }

    /// The capacity of the buffer that holds `len` bytes.
    pub(crate) fn capacity_for(len: usize) -> usize {
        match len {
            ..=LARGEST => len.max(SMALLEST).next_power_of_two(),
            _ => len,
        }
    }

    /// The pool for buffers of `len` bytes, unless they are too large to be pooled.
    pub(super) fn class(&self, len: usize) -> Option<&Arc<Pool>> {
        (len <= LARGEST).then(|| {
            let capacity = Self::capacity_for(len);
            let class = &self.classes[(capacity / SMALLEST).ilog2() as usize];
            class.get_or_init(|| Arc::new(Pool::new(capacity, KEPT_BYTES / capacity, self.access)))
        })
    }

    /// A buffer of `len` zeros.
    pub(crate) fn zeroed(&self, len: usize) -> Result<Buffer> {
        let mut buffer = self.take(len)?;
        // Fresh pages are zero already, and touching many would hold up the runtime.
        if len <= LARGEST {
            buffer.fill(0);
        }
        Ok(buffer)
    }

    /// A buffer of `len` bytes, which hold whatever they held last. It may not be registered.
    pub(crate) fn take(&self, len: usize) -> Result<Buffer> {
        let Some(pool) = self.class(len) else {
            return Arena::zeroed(len, self.access).map(Buffer::whole);
        };
        loop {
            if let Some(buffer) = pool.try_take(len) {
                return Ok(buffer);
            }
            pool.add(Arena::zeroed(ARENA_SIZE.max(pool.capacity), self.access)?);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_buffer_is_used_again_and_shows_nothing_of_its_past() {
        let pools = Pools::private();
        let mut first = pools.zeroed(100).unwrap();
        first.fill(0xaa);
        let addr = first.as_ptr();
        drop(first);
        let mut second = pools.zeroed(70).unwrap();
        second.resize(128).unwrap();
        assert_eq!((second.as_ptr(), &second[..]), (addr, &[0; 128][..]));
    }

    #[test]
    fn live_buffers_never_overlap() {
        let pools = Pools::private();
        let sizes = [0, 1, 64, 65, 4096, ARENA_SIZE + 1, LARGEST, LARGEST + 1];
        let buffers: Vec<_> = sizes
            .repeat(3)
            .iter()
            .map(|&len| pools.take(len).unwrap())
            .collect();
        let mut spans: Vec<_> = buffers
            .iter()
            .map(|b| (b.as_ptr().addr(), b.capacity()))
            .collect();
        spans.sort_unstable();
        assert!(
            spans
                .windows(2)
                .all(|pair| pair[0].0 + pair[0].1 <= pair[1].0)
        );
    }

    #[test]
    fn an_arena_is_released_only_when_all_its_blocks_are_idle() {
        let pools = Pools::private();
        let len = ARENA_SIZE / 2;
        let pool = pools.class(len).unwrap();
        let free_after = |which| {
            pool.release(which);
            pool.free.lock().blocks.len()
        };
        // Four arenas of two blocks each. The first keeps a block in use.
        let mut burst: Vec<_> = (0..8).map(|_| pools.take(len).unwrap()).collect();
        burst.truncate(1);
        assert_eq!(free_after(Release::Idle), 7);
        // A trickle keeps the last arena, and not the two between.
        drop(pools.take(len));
        assert_eq!(free_after(Release::Idle), 3);
        assert_eq!(free_after(Release::All), 1);
        drop(burst);
        assert_eq!(free_after(Release::All), 0);
    }
}
