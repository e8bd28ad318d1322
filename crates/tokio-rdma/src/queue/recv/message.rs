//! A completed receive.

use std::ops::Deref;

use tokio_rdma_device::Completion;

use crate::memory::Buffer;

/// What the peer sent: a SEND, or the notice of a WRITE with immediate data. It derefs to the bytes.
///
/// Holding messages does not stall the connection: the pool grows to replace them.
#[derive(Debug)]
pub struct Message {
    buffer: Buffer,
    immediate: Option<u32>,
    written: Option<usize>,
}

impl Message {
    pub(crate) fn new(mut buffer: Buffer, completion: &Completion) -> Self {
        let len = completion.len as usize;
        buffer.truncate(if completion.written { 0 } else { len });
        Self {
            buffer,
            immediate: completion.immediate,
            written: completion.written.then_some(len),
        }
    }

    /// The immediate data, if the peer sent any.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// If this is the notice of a WRITE, how many bytes are now in the region; the message itself
    /// is then empty. Of a WRITE that the peer had to split, this counts the last part.
    pub fn written(&self) -> Option<usize> {
        self.written
    }

    /// The buffer, at the message's length, to keep or to send on.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
