//! Private buffers, which move into an operation and come back.
#![expect(
    unsafe_code,
    reason = "a buffer is the exclusive owner of a part of an arena"
)]

mod parts;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, slice};

use tokio_rdma_device::{self as dev, Backing, Segment};

use super::{BufferError, DevicePd, Loan, Pool, RegisteredMemory};
use crate::base::error::{Error, ErrorKind, Result};

/// The rights of memory that no peer can reach. The CPU looks at it only after a completion, so
/// the order in which the device writes it does not matter.
pub(super) const PRIVATE: dev::Access =
    dev::Access::LOCAL_WRITE.union(dev::Access::RELAXED_ORDERING);

/// Bytes that a device can use and no peer can reach. It derefs to `[u8]`.
///
/// An operation takes the buffer and gives it back, on failure too. If its future is dropped, the
/// buffer is released only once the device has finished with it.
///
/// [`Connection::buffer`](crate::Connection::buffer) takes one from a pool, to which dropping
/// returns it. [`from_owner`](Self::from_owner) wraps memory that you already have. Either works on
/// any connection, and is registered, off the runtime, when a device and domain first use it.
///
/// It can be [cut into parts](Self::split_to) that share its registration, and a
/// [`BlockPool`](crate::BlockPool) lends out the parts of a large one.
///
/// The default buffer is empty and holds no memory.
#[derive(Default)]
pub struct Buffer {
    block: Option<Box<Block>>,
    pool: Option<Arc<Pool>>,
}

/// New memory that is about to become buffers.
///
/// Blocks come only from [`carve`](Self::carve), which consumes the arena, and an arena can be
/// neither cloned nor made from memory that is in use. A block that is cut gives its right to its
/// parts. So no two blocks that can be used ever overlap.
#[derive(Debug)]
pub(super) struct Arena(Arc<RegisteredMemory>);

impl Arena {
    pub(super) fn zeroed(len: usize, access: dev::Access) -> Result<Self> {
        RegisteredMemory::zeroed(len, access).map(Self)
    }

    pub(super) async fn register(&self, pd: &DevicePd) -> Result<()> {
        self.0.register(pd).await.map(drop)
    }

    /// Cuts it into blocks of `capacity` bytes. A capacity of 0 gives one empty block.
    pub(super) fn carve(self, capacity: usize) -> impl Iterator<Item = Box<Block>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let arena_id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let count = self.0.memory().len().checked_div(capacity).unwrap_or(1);
        (0..count).map(move |index| {
            Box::new(Block {
                arena: Arc::clone(&self.0),
                arena_id,
                offset: index * capacity,
                capacity,
                len: 0,
                pd: DevicePd::NONE,
                lkey: 0,
                loan: None,
                whole: None,
            })
        })
    }
}

/// The sole right to `capacity` bytes at `offset` in an arena.
#[derive(Debug)]
pub(super) struct Block {
    arena: Arc<RegisteredMemory>,
    /// Unlike the arena's address, this sorts the same way each time that a seeded run repeats.
    pub(super) arena_id: u64,
    offset: usize,
    capacity: usize,
    /// At most `capacity`.
    len: usize,
    /// The id of the protection domain that used it last, and the arena's local key there.
    pd: u64,
    lkey: u32,
    /// For a scratch buffer, the loan that is repaid when the buffer is dropped.
    loan: Option<Loan>,
    /// For a part, the buffer that was cut. Nobody looks inside that, and it goes back to its pool
    /// with the last part. It comes after `arena`, so that the pool then counts no part.
    whole: Option<Arc<Buffer>>,
}

impl Block {
    /// How many blocks of its arena still exist.
    pub(super) fn blocks_in_arena(&self) -> usize {
        Arc::strong_count(&self.arena)
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.arena.memory().as_ptr().wrapping_add(self.offset)
    }
}

impl Buffer {
    /// Uses the bytes of a `Vec`, a boxed slice, a mapping or the like in place, with no copy.
    ///
    /// Registering is slow, so keep the buffer for many operations.
    /// [`into_owner`](Self::into_owner) gives the value back.
    ///
    /// ```
    #[doc = doc_connected!()]
    /// let mut buffer = tokio_rdma::Buffer::from_owner(vec![7u8; 4096]);
    /// buffer = client.offered_region()?.write(0, buffer).await?;
    /// let bytes: Vec<u8> = buffer.into_owner().await?;
    /// # assert_eq!((bytes.len(), region.load_u64(4088)?), (4096, 0x0707_0707_0707_0707));
    /// # Ok(()) }
    /// ```
    pub fn from_owner<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        Self::whole(Arena(RegisteredMemory::from_owner(owner, PRIVATE)))
    }

    /// Deregisters the memory, and returns the value that [`from_owner`](Self::from_owner) took.
    ///
    /// If that was not a `T`, or other [parts](Self::split_to) of it still exist, the buffer comes
    /// back in the error.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the value.
    pub async fn into_owner<T: Send + 'static>(self) -> Result<T, BufferError> {
        let arena = self.block.as_ref().map(|block| Arc::clone(&block.arena));
        let checked = RegisteredMemory::check_owner::<T>(arena.as_deref());
        if let Err(error) = checked.and_then(|()| self.require_no_other_parts()) {
            return Err(BufferError::new(error, self));
        }
        drop(self);
        arena
            .expect("a buffer with an owner has a block")
            .into_owner()
            .await
            .map_err(|error| BufferError::new(error, Self::default()))
    }

    /// The length up to which it can be [resized](Self::resize).
    pub fn capacity(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.capacity)
    }

    /// Sets the length, which is how much an operation transfers. New bytes are zero, except in
    /// [memory of your own](Self::from_owner), which keeps what it holds.
    ///
    /// Registered memory cannot move, so a length beyond the capacity is an error.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let (old_len, capacity) = (self.len(), self.capacity());
        if len > capacity {
            let message = format!(
                "a buffer that holds {capacity} bytes cannot grow to {len}: take a larger one"
            );
            return Err(Error::new(ErrorKind::TooLong, message));
        }
        if let Some(block) = &mut self.block {
            block.len = len;
            if block.arena.memory().backing() == Backing::Pages {
                self[old_len.min(len)..].fill(0);
            }
        }
        Ok(())
    }

    /// Shortens it to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        if let Some(block) = &mut self.block {
            block.len = block.len.min(len);
        }
    }

    /// The length. Unlike the slice's method, this is sound while a device writes the bytes.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.len)
    }

    /// A buffer that takes up all of `arena`, and belongs to no pool.
    pub(super) fn whole(arena: Arena) -> Self {
        let len = arena.0.memory().len();
        let block = arena
            .carve(len)
            .next()
            .expect("an arena holds one block of its size");
        Self::from_block(block, len, None)
    }

    #[inline]
    pub(super) fn from_block(mut block: Box<Block>, len: usize, pool: Option<Arc<Pool>>) -> Self {
        block.len = len.min(block.capacity);
        Self {
            block: Some(block),
            pool,
        }
    }

    /// Sets the loan that dropping it repays. The one that it had is repaid now.
    pub(super) fn set_loan(&mut self, loan: Option<Loan>) {
        if let Some(block) = &mut self.block {
            block.loan = loan;
        }
    }

    /// Copies bytes out from `offset` on. Unlike a slice, this is sound while a peer writes them.
    pub(super) fn read_shared(&self, offset: usize, out: &mut [u8]) {
        let Some(block) = &self.block else { return };
        assert!(
            offset + out.len() <= block.len,
            "the copy stays in its block"
        );
        if block.arena.is_private() {
            // SAFETY: the bytes are inside the block, which no peer reaches, and the device is done
            // with them. A load of a whole word could race with a slice of a neighbouring part.
            return unsafe {
                block
                    .start()
                    .add(offset)
                    .copy_to(out.as_mut_ptr(), out.len())
            };
        }
        let copied = block.arena.memory().read(block.offset + offset, out);
        copied.expect("a block lies inside its arena");
    }

    /// Copies `bytes` in, without making a slice. The caller must have the only reference to it.
    pub(super) fn write_shared(&self, offset: usize, bytes: &[u8]) {
        let Some(block) = &self.block else { return };
        assert!(
            offset + bytes.len() <= block.len,
            "the copy stays in its block"
        );
        if block.arena.is_private() {
            // SAFETY: as in `read_shared`, and the caller has the only reference, so there is no slice.
            return unsafe {
                block
                    .start()
                    .add(offset)
                    .copy_from(bytes.as_ptr(), bytes.len())
            };
        }
        let copied = block.arena.memory().write(block.offset + offset, bytes);
        copied.expect("a block lies inside its arena");
    }

    /// Looks up its key in `pd`. False if it has to be [registered](Self::register) first.
    #[inline]
    pub(crate) fn find_key(&mut self, pd: &DevicePd) -> bool {
        let Some(block) = &mut self.block else {
            return true;
        };
        if block.pd == pd.id() || block.capacity == 0 {
            return true;
        }
        let Some(lkey) = block.arena.lkey(pd) else {
            return false;
        };
        (block.pd, block.lkey) = (pd.id(), lkey);
        true
    }

    /// Makes its segments valid in `pd`.
    pub(crate) async fn register(&mut self, pd: &DevicePd) -> Result<()> {
        if self.find_key(pd) {
            return Ok(());
        }
        if let Some(pool) = self.lineage().last().and_then(|it| it.pool.as_ref()) {
            pd.budget().watch(pool);
        }
        if let Some(block) = &mut self.block {
            block.lkey = block.arena.register(pd).await?.lkey;
            block.pd = pd.id();
        }
        Ok(())
    }

    /// Up to `most` of its bytes from `offset` on, if there are any.
    #[inline]
    pub(crate) fn segment(&self, offset: usize, most: u32) -> Option<Segment> {
        let block = self.block.as_ref()?;
        let len = block.len.saturating_sub(offset).min(most as usize) as u32;
        let addr = block.arena.memory().addr() + (block.offset + offset) as u64;
        (len > 0).then_some(Segment {
            addr,
            len,
            lkey: block.lkey,
        })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let Some(block) = &self.block else { return &[] };
        // SAFETY: blocks are disjoint (see `Arena`), initialised, and keep their arena alive.
        // Nothing else writes this one: its arena has no remote rights unless a `Bounce` hides the
        // buffer, and while a device has it, a queue owns the buffer and does not look inside.
        unsafe { slice::from_raw_parts(block.start(), block.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let Some(block) = &mut self.block else {
            return &mut [];
        };
        // SAFETY: as in `deref`, and the block's one owner is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(block.start(), block.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(mut block) = self.block.take() else {
            return;
        };
        // Repaying wakes those who wait for memory, so the block has to be free by then.
        let loan = block.loan.take();
        match self.pool.take() {
            Some(pool) => pool.put_back(block),
            None => drop(block),
        }
        drop(loan);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffer = f.debug_struct("Buffer");
        buffer
            .field("len", &self.size())
            .field("capacity", &self.capacity())
            .finish()
    }
}
