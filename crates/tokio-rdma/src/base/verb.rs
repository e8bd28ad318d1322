//! The kinds of request, and what each asks of the peer.

use std::fmt;

use tokio_rdma_device::Opcode;

/// The kind of request that a completion belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Atomic,
    Read,
    Write,
    WriteWithImmediate,
    Send,
    Receive,
}

impl Verb {
    #[inline]
    pub(crate) fn of(opcode: &Opcode) -> Self {
        match opcode {
            Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. } => Self::Atomic,
            Opcode::Read { .. } => Self::Read,
            Opcode::Write {
                immediate: None, ..
            } => Self::Write,
            Opcode::Write {
                immediate: Some(_), ..
            } => Self::WriteWithImmediate,
            Opcode::Send { .. } => Self::Send,
        }
    }

    /// Whether it counts against the depths, and whether fences wait for it.
    #[inline]
    pub(crate) fn fetches(self) -> bool {
        matches!(self, Self::Atomic | Self::Read)
    }

    /// Whether it stalls while the peer has no receive posted.
    #[inline]
    pub(crate) fn needs_receive(self) -> bool {
        matches!(self, Self::Send | Self::WriteWithImmediate)
    }

    /// The access flag that it needs of the peer's queue pair and region.
    pub(crate) fn right(self) -> &'static str {
        match self {
            Self::Atomic => "IBV_ACCESS_REMOTE_ATOMIC",
            Self::Read => "IBV_ACCESS_REMOTE_READ",
            _ => "IBV_ACCESS_REMOTE_WRITE",
        }
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Atomic => "an atomic",
            Self::Read => "a READ",
            Self::Write => "a WRITE",
            Self::WriteWithImmediate => "a WRITE with immediate data",
            Self::Send => "a SEND",
            Self::Receive => "a receive",
        })
    }
}
