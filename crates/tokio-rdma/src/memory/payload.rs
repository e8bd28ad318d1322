//! The local memory of one operation.

use std::borrow::Cow;
use std::{mem, slice};

use tokio_rdma_device::Segment;

use super::scratch::Bounce;
use super::{Buffer, DevicePd, Loan, window};
use crate::base::error::Result;

/// The buffers that an operation sends from or reads into.
#[derive(Debug, Default)]
pub(crate) enum Payload {
    #[default]
    None,
    One(Buffer),
    Many(Vec<Buffer>),
    /// A private scratch buffer.
    Scratch(Buffer),
    Bounce(Bounce),
}

impl Payload {
    /// `len` zeros that only hold a copy, and are never registered.
    pub(crate) fn on_heap(len: usize) -> Self {
        Self::One(Buffer::from_owner(vec![0; len]))
    }

    /// Its buffers, which must not be dereferenced: one may be a bounce buffer.
    fn buffers(&self) -> &[Buffer] {
        match self {
            Self::None => &[],
            Self::One(buffer) | Self::Scratch(buffer) | Self::Bounce(Bounce(buffer)) => {
                slice::from_ref(buffer)
            }
            Self::Many(buffers) => buffers,
        }
    }

    /// Like [`buffers`](Self::buffers).
    fn buffers_mut(&mut self) -> &mut [Buffer] {
        match self {
            Self::None => &mut [],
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

    /// Looks up its keys in `pd`. False if it has to be [registered](Self::register) first.
    pub(crate) fn find_keys(&mut self, pd: &DevicePd) -> bool {
        let mut buffers = self.buffers_mut().iter_mut();
        buffers.all(|buffer| buffer.find_key(pd))
    }

    /// Makes its segments valid in `pd`.
    pub(crate) async fn register(&mut self, pd: &DevicePd) -> Result<()> {
        for buffer in self.buffers_mut() {
            buffer.register(pd).await?;
        }
        Ok(())
    }

    /// Ties `loan` to its last buffer, so that the loan lasts for as long as the device has that.
    pub(crate) fn hold(&mut self, loan: Loan) {
        if let Some(buffer) = self.buffers_mut().last_mut() {
            buffer.set_loan(Some(loan));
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
                Self::None | Self::Many(_) => unreachable!("copies go through a single buffer"),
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

    /// If it is a scratch buffer, moves its bytes to the heap and gives the buffer. The device must
    /// have finished with it. One that is larger than a window is left to the task that holds it,
    /// which is never parked.
    pub(crate) fn evict(&mut self) -> Option<Self> {
        let is_scratch = matches!(self, Self::Scratch(_) | Self::Bounce(_));
        (is_scratch && self.size() <= window::CEILING).then(|| {
            let mut copy = Self::on_heap(self.size());
            self.copy_to(copy.private_buffers());
            mem::replace(self, copy)
        })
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
            Self::Many(buffers) => buffers,
            _ => Vec::new(),
        }
    }
}
