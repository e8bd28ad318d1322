//! Private buffers, which move into an operation and come back.
#![expect(
    unsafe_code,
    reason = "a buffer is the exclusive owner of a part of an arena"
)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, mem, slice};

use tokio_rdma_device::{self as dev, Segment};

use super::{BufferError, DevicePd, Pool, RegisteredMemory};
use crate::base::error::{Error, ErrorKind, Result};

/// Bytes that a device can use and no peer can reach. It derefs to `[u8]`.
///
/// An operation takes the buffer and gives it back, on failure too. If its future is dropped, the
/// buffer is released only once the device has finished with it.
///
/// [`Connection::buffer`](crate::Connection::buffer) takes one from a pool, to which dropping
/// returns it. [`from_owner`](Self::from_owner) wraps memory that you already have. Either works on
/// any connection, and is registered, off the runtime, when a device and domain first use it.
///
/// The default buffer is empty and holds no memory.
#[derive(Default)]
pub struct Buffer {
    block: Option<Box<Block>>,
    pool: Option<Arc<Pool>>,
}

/// The sole right to `capacity` bytes at `offset` in an arena.
#[derive(Debug)]
pub(super) struct Block {
    arena: Arc<RegisteredMemory>,
    offset: usize,
    capacity: usize,
    /// At most `capacity`.
    len: usize,
    /// The pd that used it last, and the arena's key there.
    pd: u64,
    lkey: u32,
}

impl Block {
    /// Divides up an arena that is new, and so has no blocks yet.
    pub(super) fn carve(
        arena: Arc<RegisteredMemory>,
        capacity: usize,
    ) -> impl Iterator<Item = Box<Self>> {
        let count = arena.memory().len().checked_div(capacity).unwrap_or(1);
        (0..count).map(move |index| {
            let (arena, offset) = (Arc::clone(&arena), index * capacity);
            Box::new(Self {
                arena,
                offset,
                capacity,
                len: 0,
                pd: DevicePd::NONE,
                lkey: 0,
            })
        })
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
        Self::whole(RegisteredMemory::from_owner(
            owner,
            dev::Access::LOCAL_WRITE,
        ))
    }

    /// Deregisters the memory, and returns the value that [`from_owner`](Self::from_owner) took.
    ///
    /// If that was not a `T`, the buffer comes back in the error.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the value.
    pub async fn into_owner<T: Send + 'static>(mut self) -> Result<T, BufferError> {
        if let Err(error) =
            RegisteredMemory::check_owner::<T>(self.block.as_ref().map(|block| &*block.arena))
        {
            return Err(BufferError::new(error, self));
        }
        let Block { arena, .. } = *self
            .block
            .take()
            .expect("a buffer with an owner has a block");
        arena
            .into_owner()
            .await
            .map_err(|error| BufferError::new(error, Self::default()))
    }

    /// The length up to which it can be [resized](Self::resize).
    pub fn capacity(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.capacity)
    }

    /// Sets the length, which is how much an operation transfers. New bytes are zero.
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
        }
        self[old_len.min(len)..].fill(0);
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

    /// All of an arena that is new.
    pub(super) fn whole(arena: Arc<RegisteredMemory>) -> Self {
        let len = arena.memory().len();
        let block = Block::carve(arena, len)
            .next()
            .expect("an arena holds one block of its size");
        Self::from_block(block, len, None)
    }

    pub(super) fn from_block(mut block: Box<Block>, len: usize, pool: Option<Arc<Pool>>) -> Self {
        block.len = len.min(block.capacity);
        Self {
            block: Some(block),
            pool,
        }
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
        if !self.find_key(pd)
            && let Some(block) = &mut self.block
        {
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
        // SAFETY: blocks of one arena are disjoint, initialised and kept alive by it. Nothing else
        // writes this one: its arena has no remote rights unless a `Bounce` hides the buffer, and
        // while a device has it, a queue owns the buffer and does not look inside.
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
        if let (Some(block), Some(pool)) = (self.block.take(), &self.pool) {
            pool.put_back(block);
        }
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

/// A buffer that peers can write at any moment, and which therefore never becomes a slice.
#[derive(Debug)]
pub(crate) struct Bounce(Buffer);

impl Bounce {
    pub(super) fn new(buffer: Buffer) -> Self {
        Self(buffer)
    }

    /// Spreads its bytes over `targets`, whose lengths add up to its own.
    pub(crate) fn copy_to(&self, targets: &mut Payload) {
        let Some(block) = &self.0.block else { return };
        let mut offset = block.offset;
        for target in targets.buffers_mut() {
            block
                .arena
                .memory()
                .read(offset, target)
                .expect("the bounce is as long as its targets");
            offset += target.len();
        }
    }
}

/// The local memory of one operation.
#[derive(Debug, Default)]
pub(crate) enum Payload {
    #[default]
    None,
    One(Buffer),
    Many(Vec<Buffer>),
    Bounce(Bounce),
}

impl Payload {
    fn buffers(&self) -> &[Buffer] {
        match self {
            Self::None => &[],
            Self::One(buffer) | Self::Bounce(Bounce(buffer)) => slice::from_ref(buffer),
            Self::Many(buffers) => buffers,
        }
    }

    fn buffers_mut(&mut self) -> &mut [Buffer] {
        match self {
            Self::None => &mut [],
            Self::One(buffer) | Self::Bounce(Bounce(buffer)) => slice::from_mut(buffer),
            Self::Many(buffers) => buffers,
        }
    }

    /// The bytes in all its buffers.
    pub(crate) fn size(&self) -> usize {
        self.buffers().iter().map(Buffer::size).sum()
    }

    /// How many of its buffers hold anything.
    pub(crate) fn segment_count(&self) -> usize {
        self.buffers()
            .iter()
            .filter(|buffer| buffer.size() > 0)
            .count()
    }

    /// Up to `most` bytes from `offset` on in buffer `index`, if there are any.
    pub(crate) fn segment(&self, index: usize, offset: usize, most: u32) -> Option<Segment> {
        self.buffers()[index].segment(offset, most)
    }

    /// Makes its segments valid in `pd`.
    pub(crate) async fn register(&mut self, pd: &DevicePd) -> Result<()> {
        for buffer in self.buffers_mut() {
            buffer.register(pd).await?;
        }
        Ok(())
    }

    /// Keeps the memory for ever, because a device may still touch it.
    pub(crate) fn leak(&mut self) {
        mem::forget(mem::take(self));
    }

    pub(crate) fn into_one(self) -> Buffer {
        match self {
            Self::One(buffer) => buffer,
            _ => Buffer::default(),
        }
    }

    pub(crate) fn into_many(self) -> Vec<Buffer> {
        match self {
            Self::Many(buffers) => buffers,
            _ => Vec::new(),
        }
    }
}
