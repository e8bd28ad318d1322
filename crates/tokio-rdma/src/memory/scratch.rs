//! Scratch buffers: registered memory that the library borrows for the length of one operation,
//! when the device cannot use the caller's memory directly.

use tokio_rdma_device as dev;

use super::{Buffer, DevicePd, Payload, Pools};
use crate::base::error::Result;

/// Scratch pools grow by this much. It is small, because many connections may grow one at once.
const GROWTH: usize = 16 << 10;

/// The kinds of scratch buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scratch {
    /// Holds the copy of a slice.
    Private,
    /// The target of a READ on iWARP, where the response arrives as a WRITE.
    Bounce,
}

/// A buffer that peers can write at any moment, and which therefore never becomes a slice.
#[derive(Debug)]
pub(crate) struct Bounce(pub(super) Buffer);

/// The scratch buffers of one protection domain. All that they hold is registered there.
#[derive(Debug)]
pub(crate) struct ScratchPools {
    private: Pools,
    bounces: Pools,
}

impl ScratchPools {
    pub(super) fn new() -> Self {
        Self {
            private: Pools::private(),
            bounces: Pools::new(dev::Access::LOCAL_WRITE | dev::Access::REMOTE_WRITE),
        }
    }
}

impl Scratch {
    /// A free buffer of `len` bytes that is ready for use in `pd`.
    pub(crate) fn try_take(self, len: usize, pd: &DevicePd) -> Option<Payload> {
        let mut buffer = self.pools(pd).class(len)?.try_take(len)?;
        buffer.find_key(pd).then(|| self.wrap(buffer))
    }

    /// Like [`try_take`](Self::try_take), but registers more memory if none is free.
    pub(crate) async fn take(self, len: usize, pd: &DevicePd) -> Result<Payload> {
        let pools = self.pools(pd);
        let mut buffer = match pools.class(len) {
            None => pools.take(len)?,
            Some(pool) => loop {
                match pool.try_take(len) {
                    Some(buffer) => break buffer,
                    None => pool.grow(GROWTH.div_ceil(pool.size_of(1)), pd).await?,
                }
            },
        };
        buffer.register(pd).await?;
        Ok(self.wrap(buffer))
    }

    fn pools(self, pd: &DevicePd) -> &Pools {
        match self {
            Self::Private => &pd.scratch().private,
            Self::Bounce => &pd.scratch().bounces,
        }
    }

    fn wrap(self, buffer: Buffer) -> Payload {
        match self {
            Self::Private => Payload::Scratch(buffer),
            Self::Bounce => Payload::Bounce(Bounce(buffer)),
        }
    }
}
