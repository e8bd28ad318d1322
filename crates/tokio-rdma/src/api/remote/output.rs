//! What a batch gives back.

use std::ops::{Deref, DerefMut};
use std::slice;

use crate::memory::Buffer;
use crate::queue::Few;

/// The result of one operation of a [`Batch`](crate::Batch) or a [`Pipeline`](crate::Pipeline).
#[derive(Debug)]
#[non_exhaustive]
pub enum Output {
    /// The prior value of an add, a subtraction or a load.
    Prior(u64),
    /// The prior value of a compare-and-swap: `Ok` if it was exchanged.
    Exchanged(Result<u64, u64>),
    /// The buffer of a READ, a WRITE or a SEND.
    Buffer(Buffer),
    /// A transfer to or from a [`SharedRegion`](crate::SharedRegion), which has nothing to give back.
    Done,
}

/// The results of a [`Batch`](crate::Batch), as a slice in the order of its operations.
#[derive(Debug)]
pub struct Outputs(pub(super) Few<Output>);

/// The iterator that moves each [`Output`] out of [`Outputs`].
#[derive(Debug)]
pub struct IntoOutputs(<Few<Output> as IntoIterator>::IntoIter);

impl Output {
    /// The prior value, if this is the result of any atomic.
    #[inline]
    pub fn prior(&self) -> Option<u64> {
        match *self {
            Self::Prior(prior) | Self::Exchanged(Ok(prior) | Err(prior)) => Some(prior),
            Self::Buffer(_) | Self::Done => None,
        }
    }

    /// The buffer, if this is the result of a transfer.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }
}

impl Deref for Outputs {
    type Target = [Output];

    fn deref(&self) -> &[Output] {
        &self.0
    }
}

impl DerefMut for Outputs {
    fn deref_mut(&mut self) -> &mut [Output] {
        &mut self.0
    }
}

impl IntoIterator for Outputs {
    type Item = Output;
    type IntoIter = IntoOutputs;

    fn into_iter(self) -> IntoOutputs {
        IntoOutputs(self.0.into_iter())
    }
}

impl<'a> IntoIterator for &'a Outputs {
    type Item = &'a Output;
    type IntoIter = slice::Iter<'a, Output>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl Iterator for IntoOutputs {
    type Item = Output;

    fn next(&mut self) -> Option<Output> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}
