//! Memory that devices use: private buffers, shared regions, and the domains that keep peers apart.

mod access;
mod budget;
mod buffer;
mod buffer_error;
mod cpu_words;
mod descriptor;
mod domain;
mod exposure;
mod home;
mod local_end;
mod payload;
mod pool;
mod registered;
mod scratch;
mod shortage;
mod window;

pub use access::Access;
pub(crate) use budget::{Borrower, Budget, Membership};
pub use buffer::Buffer;
pub use buffer_error::BufferError;
pub(crate) use cpu_words::Arbiter;
pub use descriptor::Descriptor;
pub(crate) use domain::DevicePd;
pub use domain::Domain;
pub(crate) use exposure::Exposure;
pub(crate) use local_end::Role;
pub(crate) use payload::Payload;
pub use pool::BlockPool;
pub(crate) use pool::{Pool, Pools};
pub(crate) use registered::RegisteredMemory;
pub(crate) use scratch::{Scratch, ScratchPools};
pub(crate) use shortage::Shortage;
pub(crate) use window::{Loan, Window};

use crate::base::error::{Error, ErrorKind, Result};

/// The size and the alignment of an atomic's word.
pub(crate) const WORD: usize = size_of::<u64>();

/// Checks that `len` bytes at `offset` lie inside a region of `region_len` bytes.
#[inline]
pub(crate) fn check_bounds(offset: usize, len: usize, region_len: usize) -> Result<()> {
    if offset.checked_add(len).is_some_and(|end| end <= region_len) {
        return Ok(());
    }
    Err(out_of_bounds(offset, len, region_len))
}

#[cold]
fn out_of_bounds(offset: usize, len: usize, region_len: usize) -> Error {
    let message = format!(
        "{len} bytes at offset {offset} are out of bounds: the region is only {region_len} bytes \
         long"
    );
    Error::new(ErrorKind::OutOfBounds, message)
}

/// Checks that an aligned word lies at `offset` in the region of `region_len` bytes at `addr`.
pub(crate) fn check_word(addr: u64, offset: usize, region_len: usize) -> Result<()> {
    if region_len < WORD {
        let message = format!("the region of {region_len} bytes is too short for an 8-byte word");
        return Err(Error::new(ErrorKind::OutOfBounds, message));
    }
    check_bounds(offset, WORD, region_len)?;
    let word = addr + offset as u64;
    if word.is_multiple_of(WORD as u64) {
        return Ok(());
    }
    let message = format!(
        "the word at offset {offset} is misaligned: atomics need 8-byte alignment, and its address \
         is {word:#x}"
    );
    Err(Error::new(ErrorKind::Misaligned, message))
}
