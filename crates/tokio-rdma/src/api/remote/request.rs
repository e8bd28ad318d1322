//! The single atomics that a handle can be asked for.

use tokio_rdma_device::{Opcode, Remote};

/// Gives the name of a method, for its errors, and its atomic on a word. It is a function, so that
/// what is constant in it takes no room in a future, and no stores.
pub(crate) trait Request:
    Fn(Remote) -> (&'static str, Opcode) + Copy + Send + Sync + Unpin
{
}

impl<F: Fn(Remote) -> (&'static str, Opcode) + Copy + Send + Sync + Unpin> Request for F {}

#[inline]
pub(crate) fn fetch_add(addend: u64) -> impl Request {
    move |remote| ("fetch_add", Opcode::FetchAdd { remote, addend })
}

#[inline]
pub(crate) fn fetch_sub(value: u64) -> impl Request {
    let addend = value.wrapping_neg();
    move |remote| ("fetch_sub", Opcode::FetchAdd { remote, addend })
}

#[inline]
pub(crate) fn load() -> impl Request {
    |remote| ("load", Opcode::FetchAdd { remote, addend: 0 })
}

#[inline]
pub(crate) fn compare_exchange(expected: u64, new: u64) -> impl Request {
    move |remote| {
        let opcode = Opcode::CompareSwap {
            remote,
            expected,
            new,
        };
        ("compare_exchange", opcode)
    }
}
