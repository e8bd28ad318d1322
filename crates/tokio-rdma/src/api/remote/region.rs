//! A stretch of another host's memory.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use tokio_rdma_device::{Opcode, Remote};

use super::{Keeper, RemoteAtomicU64};
use crate::api::connection::Connection;
use crate::api::shared_region::SharedRegion;
use crate::base::error::{Error, ErrorKind, Result};
use crate::memory::{
    Access, Buffer, BufferError, Descriptor, Payload, Role, check_bounds, check_word,
};

/// A region of the peer's memory, or a slice of one.
///
/// Bounds and rights are checked here before anything is posted, so a mistake never costs the
/// connection. A transfer beyond the device's largest message is split.
///
/// The methods that take a slice copy it through registered memory of the library's. That is
/// limited, so in a burst they wait for it, first come, first served.
///
/// READs and WRITEs are not atomic: with others at work on the same bytes, any mix can result.
///
/// ```
#[doc = doc_connected!()]
/// let remote = client.offered_region()?;
/// remote.write_slice(64, b"small jobs copy").await?;
/// let buffer = remote.read(64, client.buffer(5)?).await?;
/// assert_eq!(&buffer[..], b"small");
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// Dropping the future of any method is safe. A transfer that has not been posted yet is withdrawn;
/// one that has runs to its end. Its buffers are released once the device has finished with them.
#[derive(Clone)]
pub struct RemoteRegion {
    pub(super) connection: Connection,
    /// Validated, so no address inside it overflows.
    descriptor: Descriptor,
    pub(super) keeper: Option<Keeper>,
}

impl RemoteRegion {
    pub(crate) fn new(connection: Connection, descriptor: Descriptor) -> Self {
        Self {
            connection,
            descriptor,
            keeper: None,
        }
    }

    /// Keeps `guard` alive for as long as this handle, or any clone, slice, word or
    /// [`Batch`](crate::Batch) that is made from it. Earlier guards stay.
    ///
    /// Use it for a claim on the memory that is given back on drop. The operation of a dropped
    /// future may still be in flight by then.
    #[must_use]
    pub(crate) fn keeping(self, guard: impl Send + Sync + 'static) -> Self {
        let keeper: Option<Keeper> = Some(Arc::new((guard, self.keeper)));
        Self { keeper, ..self }
    }

    /// The connection that it works through.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// What names it on the wire.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        usize::try_from(self.descriptor.len()).unwrap_or(usize::MAX)
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What its owner allows.
    pub fn access(&self) -> Access {
        self.descriptor.access()
    }

    /// A handle to a part of it, whose offsets start at the start of `range`.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len()),
        };
        let Some((start, len)) = start.and_then(|start| Some((start, end?.checked_sub(start)?)))
        else {
            let message = format!(
                "the range is out of bounds: it ends before it starts, or beyond the region's {} bytes",
                self.len()
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        };
        check_bounds(start, len, self.len())?;
        let addr = self.descriptor.addr() + start as u64;
        Ok(Self {
            descriptor: self.descriptor.part(addr, len as u64),
            ..self.clone()
        })
    }

    /// A handle to the word at `offset`, which must be aligned to 8 bytes in a region with
    /// [`Access::ATOMIC`].
    pub fn atomic_u64(&self, offset: usize) -> Result<RemoteAtomicU64> {
        self.access().require(Access::ATOMIC)?;
        check_word(self.descriptor.addr(), offset, self.len())?;
        Ok(RemoteAtomicU64 {
            connection: self.connection.clone(),
            remote: self.locate(Access::ATOMIC, offset, 0)?,
            keeper: self.keeper.clone(),
            path: self.connection.path_to(&self.descriptor),
            is_urgent: false,
        })
    }

    /// Fills `buffer` from `offset` on, and gives it back. See [cancel safety](Self#cancel-safety).
    pub async fn read(&self, offset: usize, buffer: Buffer) -> Result<Buffer, BufferError> {
        self.connection
            .transfer_one("read", self.read_opcode(offset, buffer.len()), buffer)
            .await
    }

    /// Scatters the bytes from `offset` on over `buffers`. See [cancel safety](Self#cancel-safety).
    pub async fn read_vectored(
        &self,
        offset: usize,
        buffers: Vec<Buffer>,
    ) -> Result<Vec<Buffer>, BufferError<Vec<Buffer>>> {
        let opcode = self.read_opcode(offset, total_len(&buffers));
        self.connection.transfer_many("read", opcode, buffers).await
    }

    /// Fills `out` from `offset` on, through a copy. For small jobs. If the future is dropped or
    /// fails, `out` is unchanged.
    pub async fn read_slice(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let opcode = self.read_opcode(offset, out.len());
        let reading = self.connection.read_copy(opcode, out.len());
        reading.await?.copy_to(&mut [out]);
        Ok(())
    }

    /// Writes `buffer` at `offset`, and gives it back. See [cancel safety](Self#cancel-safety).
    ///
    /// On iWARP, a WRITE that is done may not have arrived yet; a later READ or SEND shows that it has.
    pub async fn write(&self, offset: usize, buffer: Buffer) -> Result<Buffer, BufferError> {
        self.connection
            .transfer_one(
                "write",
                self.write_opcode(offset, buffer.len(), None),
                buffer,
            )
            .await
    }

    /// Like [`write`](Self::write), and then tells the peer with a [`Message`](crate::Message) that
    /// carries `immediate`. It needs a receive there, and can stall as [`Connection::send`] can.
    /// See [cancel safety](Self#cancel-safety).
    pub async fn write_with_immediate(
        &self,
        offset: usize,
        buffer: Buffer,
        immediate: u32,
    ) -> Result<Buffer, BufferError> {
        let opcode = self.write_opcode(offset, buffer.len(), Some(immediate));
        self.connection.transfer_one("write", opcode, buffer).await
    }

    /// Gathers `buffers` into the bytes from `offset` on. See [cancel safety](Self#cancel-safety).
    pub async fn write_vectored(
        &self,
        offset: usize,
        buffers: Vec<Buffer>,
    ) -> Result<Vec<Buffer>, BufferError<Vec<Buffer>>> {
        let opcode = self.write_opcode(offset, total_len(&buffers), None);
        self.connection
            .transfer_many("write", opcode, buffers)
            .await
    }

    /// Writes a copy of `data` at `offset`. For small jobs. See [cancel safety](Self#cancel-safety).
    pub async fn write_slice(&self, offset: usize, data: &[u8]) -> Result<()> {
        let opcode = self.write_opcode(offset, data.len(), None);
        self.connection.post_copy("write", opcode, data).await
    }

    /// Fills `range` of `local` from `offset` on, in place. The range is under 4 GiB, and must not
    /// overlap that of another READ in flight. See [cancel safety](Self#cancel-safety).
    ///
    /// This does not share `local` with the peer. If it has been shared in this connection's domain,
    /// one registration serves both.
    pub async fn read_into(
        &self,
        offset: usize,
        local: &SharedRegion,
        range: Range<usize>,
    ) -> Result<()> {
        let (opcode, mut payload) = self.shared_transfer(offset, local, range, Role::Target);
        self.connection.transfer("read", opcode, &mut payload).await
    }

    /// Writes `range` of `local` at `offset`, in place. Bytes that change meanwhile arrive old or
    /// new. Otherwise it is like [`read_into`](Self::read_into).
    pub async fn write_from(
        &self,
        offset: usize,
        local: &SharedRegion,
        range: Range<usize>,
    ) -> Result<()> {
        let (opcode, mut payload) = self.shared_transfer(offset, local, range, Role::Source);
        self.connection
            .transfer("write", opcode, &mut payload)
            .await
    }

    /// The request and the memory of a transfer between `offset` here and `range` of `local`.
    pub(super) fn shared_transfer(
        &self,
        offset: usize,
        local: &SharedRegion,
        range: Range<usize>,
        role: Role,
    ) -> (Result<Opcode>, Payload) {
        let pd = &self.connection.0.link.pd;
        match (local.exposure().payload(range, role, pd), role) {
            (Ok(payload), Role::Target) => (self.read_opcode(offset, payload.size()), payload),
            (Ok(payload), Role::Source) => {
                (self.write_opcode(offset, payload.size(), None), payload)
            }
            (Err(error), _) => (Err(error), Payload::None),
        }
    }

    #[inline]
    pub(crate) fn read_opcode(&self, offset: usize, len: usize) -> Result<Opcode> {
        Ok(Opcode::Read {
            remote: self.locate(Access::READ, offset, len)?,
        })
    }

    #[inline]
    pub(super) fn write_opcode(
        &self,
        offset: usize,
        len: usize,
        immediate: Option<u32>,
    ) -> Result<Opcode> {
        Ok(Opcode::Write {
            remote: self.locate(Access::WRITE, offset, len)?,
            immediate,
        })
    }

    /// Names `len` bytes at `offset`, for an operation that needs `access` to them.
    #[inline]
    pub(super) fn locate(&self, access: Access, offset: usize, len: usize) -> Result<Remote> {
        self.access().require(access)?;
        check_bounds(offset, len, self.len())?;
        Ok(Remote {
            addr: self.descriptor.addr() + offset as u64,
            rkey: self.descriptor.rkey(),
        })
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteRegion")
            .field("connection", &self.connection)
            .field("descriptor", &self.descriptor)
            .finish()
    }
}

fn total_len(buffers: &[Buffer]) -> usize {
    buffers.iter().map(|buffer| buffer.len()).sum()
}
