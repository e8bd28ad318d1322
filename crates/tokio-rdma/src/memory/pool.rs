//! Free lists of buffers, so that an operation neither allocates nor registers.

use std::sync::{Arc, OnceLock};

use tokio_rdma_device as dev;

use super::buffer::Block;
use super::{Buffer, RegisteredMemory};
use crate::base::error::Result;
use crate::base::mutex::Mutex;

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
#[derive(Debug)]
pub(crate) struct Pool {
    capacity: usize,
    most_kept: usize,
    #[expect(
        clippy::vec_box,
        reason = "the box is what moves in and out, with no allocation"
    )]
    free: Mutex<Vec<Box<Block>>>,
}

impl Pool {
    /// An empty pool of buffers that hold at least `size` bytes.
    pub(crate) fn new(size: usize, most_kept: usize) -> Arc<Self> {
        let capacity = size.max(1).next_multiple_of(SMALLEST);
        Arc::new(Self {
            capacity,
            most_kept,
            free: Mutex::default(),
        })
    }

    /// Memory for `count` more buffers.
    pub(crate) fn allocate(
        &self,
        count: usize,
        access: dev::Access,
    ) -> Result<Arc<RegisteredMemory>> {
        RegisteredMemory::zeroed(self.capacity.saturating_mul(count), access)
    }

    /// Cuts all of `arena` into free buffers.
    pub(crate) fn add(&self, arena: Arc<RegisteredMemory>) {
        self.free.lock().extend(Block::carve(arena, self.capacity));
    }

    /// A free buffer of `len` bytes, which hold whatever they held last.
    pub(crate) fn try_take(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        let block = self.free.lock().pop()?;
        Some(Buffer::from_block(block, len, Some(Arc::clone(self))))
    }

    pub(super) fn put_back(&self, block: Box<Block>) {
        let mut free = self.free.lock();
        if free.len() < self.most_kept {
            free.push(block);
        }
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
        Self::new(dev::Access::LOCAL_WRITE)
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

    /// A buffer of `len` bytes, which hold whatever they held last.
    pub(crate) fn take(&self, len: usize) -> Result<Buffer> {
        if len > LARGEST {
            return RegisteredMemory::zeroed(len, self.access).map(Buffer::whole);
        }
        let capacity = len.max(SMALLEST).next_power_of_two();
        let class = &self.classes[(capacity / SMALLEST).ilog2() as usize];
        let pool = class.get_or_init(|| Pool::new(capacity, KEPT_BYTES / capacity));
        loop {
            if let Some(buffer) = pool.try_take(len) {
                return Ok(buffer);
            }
            pool.add(pool.allocate(ARENA_SIZE.div_ceil(capacity), self.access)?);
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
}
