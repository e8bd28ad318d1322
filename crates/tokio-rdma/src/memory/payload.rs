//! The local memory of one operation.

use std::borrow::Cow;
use std::sync::Arc;
use std::{mem, slice};

use tokio_rdma_device::Segment;

use super::local_end::LocalEnd;
use super::scratch::Bounce;
use super::{Buffer, DevicePd, Loan, Scratch};
use crate::base::error::Result;

/// The buffers that an operation sends from or reads into.
#[derive(Debug, Default)]
pub(crate) enum Payload {
    #[default]
    None,
    One(Buffer),
    Many(Box<[Buffer]>),
    /// A range of a shared region, which is not empty and never becomes a slice.
    Shared {
        end: Arc<LocalEnd>,
        start: usize,
        len: u32,
    },
    /// A private scratch buffer.
    Scratch(Buffer),
    Bounce(Bounce),
    /// Bytes that lock no memory: they wait for a scratch buffer, or have left one.
    Heap(Box<[u8]>),
    /// No memory yet, for a READ of this many bytes into a scratch buffer.
    Wanted(Scratch, usize),
}

// With any more, an operation's slot would take three cache lines.
const _: () = assert!(size_of::<Payload>() <= 24);

impl Payload {
    /// Its buffers, which must not be dereferenced: one may be a bounce buffer.
    fn buffers(&self) -> &[Buffer] {
        match self {
            Self::None | Self::Heap(_) | Self::Wanted(..) | Self::Shared { .. } => &[],
            Self::One(buffer) | Self::Scratch(buffer) | Self::Bounce(Bounce(buffer)) => {
                slice::from_ref(buffer)
            }
            Self::Many(buffers) => buffers,
        }
    }

    /// Like [`buffers`](Self::buffers).
    fn buffers_mut(&mut self) -> &mut [Buffer] {
        match self {
            Self::None | Self::Heap(_) | Self::Wanted(..) | Self::Shared { .. } => &mut [],
            Self::One(buffer) | Self::Scratch(buffer) | Self::Bounce(Bounce(buffer)) => {
                slice::from_mut(buffer)
            }
            Self::Many(buffers) => buffers,
        }
    }

    /// The buffers that no peer can write, and which can therefore be used as slices.
    pub(crate) fn private_buffers(&mut self) -> &mut [Buffer] {
        match self {
            Self::Bounce(_) => &mut [],
            _ => self.buffers_mut(),
        }
    }

    /// How many bytes it sends or takes.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        match *self {
            Self::One(ref buffer) => buffer.size(),
            Self::Shared { len, .. } => len as usize,
            Self::Heap(ref bytes) => bytes.len(),
            Self::Wanted(_, len) => len,
            _ => self.buffers().iter().map(Buffer::size).sum(),
        }
    }

    /// The kind and the length of the scratch buffer that it needs before it can be posted.
    pub(crate) fn wanted(&self) -> Option<(Scratch, usize)> {
        match self {
            Self::Heap(bytes) => Some((Scratch::Private, bytes.len())),
            &Self::Wanted(kind, len) => Some((kind, len)),
            _ => None,
        }
    }

    /// Becomes `scratch`, the buffer that it has [`wanted`](Self::wanted), and keeps its bytes.
    pub(crate) fn move_into(&mut self, mut scratch: Self) {
        if let Self::Heap(_) = self {
            self.copy_to(scratch.private_buffers());
        }
        *self = scratch;
    }

    /// The kind of scratch buffer that it is, if any.
    pub(crate) fn scratch_kind(&self) -> Option<Scratch> {
        match self {
            Self::Scratch(_) => Some(Scratch::Private),
            Self::Bounce(_) => Some(Scratch::Bounce),
            _ => None,
        }
    }

    /// If it is a scratch buffer, gives that up, and wants one again. The device must not have it.
    pub(crate) fn release_scratch(&mut self, keeps_bytes: bool) -> Option<Self> {
        let kind = self.scratch_kind()?;
        let rest = if keeps_bytes {
            Self::Heap(self.bytes().into())
        } else {
            Self::Wanted(kind, self.size())
        };
        Some(mem::replace(self, rest))
    }

    /// How many of its buffers hold anything.
    pub(crate) fn segment_count(&self) -> usize {
        self.buffers()
            .iter()
            .filter(|buffer| buffer.size() > 0)
            .count()
    }

    /// Up to `most` bytes from `offset` on in buffer `index`, if there are any.
    #[inline]
    pub(crate) fn segment(&self, index: usize, offset: usize, most: u32) -> Option<Segment> {
        let Self::Shared { end, start, len } = self else {
            return self.buffers()[index].segment(offset, most);
        };
        let len = (len - offset as u32).min(most);
        (len > 0).then(|| end.segment(start + offset, len))
    }

    /// The buffer that holds the byte at `offset`, and where in that buffer it is.
    fn locate(&self, mut offset: usize) -> (&Buffer, usize) {
        for buffer in self.buffers() {
            match offset.checked_sub(buffer.size()) {
                Some(rest) => offset = rest,
                None => return (buffer, offset),
            }
        }
        panic!("the offset lies {offset} bytes beyond the payload");
    }

    /// Copies from `offset` within one of its buffers, while a device may be filling other parts.
    pub(crate) fn read_shared(&self, offset: usize, out: &mut [u8]) {
        if let Self::Shared { end, start, .. } = self {
            let copied = end.memory().read(start + offset, out);
            return copied.expect("a range lies inside its region");
        }
        let (buffer, offset) = self.locate(offset);
        buffer.read_shared(offset, out);
    }

    /// Copies to `offset` within one of its buffers, while a device may be filling other parts.
    pub(crate) fn write_shared(&mut self, offset: usize, bytes: &[u8]) {
        if let Self::Shared { end, start, .. } = self {
            let copied = end.memory().write(*start + offset, bytes);
            return copied.expect("a target lies inside a region that can be written");
        }
        let (buffer, offset) = self.locate(offset);
        buffer.write_shared(offset, bytes);
    }

    /// Looks up its keys in `pd`. False if it first needs a registration or a scratch buffer.
    pub(crate) fn find_keys(&mut self, pd: &DevicePd) -> bool {
        if let Self::Shared { end, .. } = self {
            return end.find_key(pd);
        }
        self.wanted().is_none() && self.used_buffers().all(|buffer| buffer.find_key(pd))
    }

    /// Makes its segments valid in `pd`.
    pub(crate) async fn register(&mut self, pd: &DevicePd) -> Result<()> {
        if let Self::Shared { end, .. } = self {
            return end.register(pd).await;
        }
        for buffer in self.used_buffers() {
            buffer.register(pd).await?;
        }
        Ok(())
    }

    fn used_buffers(&mut self) -> impl Iterator<Item = &mut Buffer> {
        self.buffers_mut().iter_mut().filter(|it| it.size() > 0)
    }

    /// Ties `loan` to its last buffer, so that the loan lasts for as long as the device has that.
    pub(crate) fn hold(&mut self, loan: Loan) {
        if let Some(buffer) = self.buffers_mut().last_mut() {
            buffer.set_loan(Some(loan));
        }
    }

    /// Takes the bytes that a READ has left in `scratch`, which is as long.
    pub(crate) fn fill_from(&mut self, scratch: &Self) {
        let Self::Shared { len, .. } = *self else {
            return scratch.copy_to(self.private_buffers());
        };
        // Both can change at any moment, so neither is a slice.
        let mut chunk = [0; 4096];
        for offset in (0..len as usize).step_by(chunk.len()) {
            let count = chunk.len().min(len as usize - offset);
            scratch.read_shared(offset, &mut chunk[..count]);
            self.write_shared(offset, &chunk[..count]);
        }
    }

    /// Spreads the bytes of its single buffer over `targets`, whose lengths add up to its own.
    pub(crate) fn copy_to(&self, targets: &mut [impl AsMut<[u8]>]) {
        let mut offset = 0;
        for target in targets.iter_mut().map(AsMut::as_mut) {
            match self {
                Self::One(buffer) | Self::Scratch(buffer) => {
                    target.copy_from_slice(&buffer[offset..][..target.len()])
                }
                Self::Bounce(Bounce(buffer)) => buffer.read_shared(offset, target),
                Self::Heap(bytes) => target.copy_from_slice(&bytes[offset..][..target.len()]),
                Self::None | Self::Many(_) | Self::Wanted(..) | Self::Shared { .. } => {
                    unreachable!("copies go through a single buffer")
                }
            }
            offset += target.len();
        }
    }

    /// The bytes of its single buffer. Those of a bounce buffer are copied.
    #[inline]
    pub(crate) fn bytes(&self) -> Cow<'_, [u8]> {
        if let Self::One(buffer) | Self::Scratch(buffer) = self {
            return Cow::Borrowed(buffer);
        }
        let mut copy = vec![0; self.size()];
        self.copy_to(&mut [&mut copy]);
        Cow::Owned(copy)
    }

    /// Keeps the memory for ever, because a device may still touch it. Nobody is to wait for it.
    pub(crate) fn leak(&mut self) {
        for buffer in self.buffers_mut() {
            buffer.set_loan(None);
        }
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
            Self::Many(buffers) => buffers.into(),
            _ => Vec::new(),
        }
    }
}
