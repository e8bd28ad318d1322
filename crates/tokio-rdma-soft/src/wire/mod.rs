//! The frames that two devices exchange. `docs/wire-soft.md` specifies them.

mod decode;
#[cfg(test)]
mod tests;

pub(crate) use decode::Decoder;
use tokio_rdma_device::{Depths, Opcode, Remote, Status};

const MAGIC: [u8; 6] = *b"tkrdma";
const VERSION: u16 = 1;
const PREAMBLE_LEN: usize = MAGIC.len() + size_of::<u16>();
const HEADER_LEN: usize = 4;

/// The most payload in one frame.
pub(crate) const MAX_PIECE: usize = 32 * 1024;
/// The longest frame body: a full piece behind the fields of a WRITE with immediate data.
const MAX_BODY: usize = MAX_PIECE + 28;

/// The header flag of a SEND or WRITE that carries immediate data.
const IMMEDIATE: u8 = 1;

mod kind {
    pub(super) const CONNECT: u8 = 0x01;
    pub(super) const ACCEPT: u8 = 0x02;
    pub(super) const REJECT: u8 = 0x03;
    pub(super) const READY: u8 = 0x04;
    pub(super) const DISCONNECT: u8 = 0x05;

    pub(super) const SEND: u8 = 0x10;
    pub(super) const WRITE: u8 = 0x11;
    pub(super) const READ: u8 = 0x12;
    pub(super) const FETCH_ADD: u8 = 0x13;
    pub(super) const COMPARE_SWAP: u8 = 0x14;
    pub(super) const MORE: u8 = 0x15;

    pub(super) const ACK: u8 = 0x20;
    pub(super) const DATA: u8 = 0x21;
    pub(super) const PRIOR: u8 = 0x22;
    pub(super) const NOT_READY: u8 = 0x23;
    pub(super) const REFUSED: u8 = 0x24;
}

/// What each end sends first.
pub(crate) fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_be_bytes()].concat()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    Control(Control<'a>),
    Request(Request<'a>),
    Response(Response<'a>),
}

/// A message between connection managers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control<'a> {
    Connect {
        terms: ConnParam,
        data: &'a [u8],
    },
    Accept {
        terms: ConnParam,
        data: &'a [u8],
    },
    Reject {
        reason: u16,
        data: &'a [u8],
    },
    Ready,
    /// Either the request to disconnect or its answer.
    Disconnect,
}

/// What one end says in the handshake, in its own view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ConnParam {
    pub(crate) depths: Depths,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
    pub(crate) ack_timeout: u8,
}

/// A frame that a requester sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request<'a> {
    /// The start of request number `seq`, which has `len` bytes in all.
    Start {
        seq: u64,
        opcode: Opcode,
        len: u32,
        data: &'a [u8],
    },
    /// The next bytes of a SEND or WRITE.
    More { data: &'a [u8] },
}

/// A frame that a responder sends. Each also says that all requests before `seq` have succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Response<'a> {
    pub(crate) seq: u64,
    pub(crate) answer: Answer<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer<'a> {
    /// An acknowledgement with no data.
    Ack,
    /// The next bytes of a READ.
    Data(&'a [u8]),
    /// The prior value of an atomic's word.
    Prior(u64),
    /// No receive was posted: send it again after this `min_rnr_timer` code.
    NotReady(u8),
    Refused(Status),
}

/// How a peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    Magic,
    Version(u16),
    UnknownKind(u8),
    Oversized(usize),
    Malformed(u8),
    Unexpected(&'static str),
}

impl std::fmt::Display for Violation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Magic => f.write_str(
                "the peer is not a tokio-rdma software device: check the address and the port",
            ),
            Self::Version(version) => write!(
                f,
                "the peer speaks version {version} of the protocol and this end version \
                 {VERSION}: upgrade the older one"
            ),
            Self::UnknownKind(kind) => {
                write!(f, "the peer sent a frame of unknown kind {kind:#04x}")
            }
            Self::Oversized(len) => {
                write!(
                    f,
                    "the peer sent a frame of {len} bytes, and the limit is {MAX_BODY}"
                )
            }
            Self::Malformed(kind) => {
                write!(f, "the peer sent a malformed frame of kind {kind:#04x}")
            }
            Self::Unexpected(what) => write!(f, "the peer sent {what}"),
        }
    }
}

impl Frame<'_> {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        self.encode_with_room(out, 0);
    }

    /// Appends the frame with `room` more bytes of payload, which the caller fills in.
    pub(crate) fn encode_with_room<'o>(&self, out: &'o mut Vec<u8>, room: usize) -> &'o mut [u8] {
        let start = out.len();
        out.extend([0; HEADER_LEN]);
        let (kind, flags) = match self {
            Self::Control(control) => (control.encode(out), 0),
            Self::Request(request) => request.encode(out),
            Self::Response(response) => (response.encode(out), 0),
        };
        let payload = out.len();
        out.resize(payload + room, 0);
        let len = out.len() - start - HEADER_LEN;
        debug_assert!(len <= MAX_BODY);
        let [high, low] = (len as u16).to_be_bytes();
        out[start..][..HEADER_LEN].copy_from_slice(&[kind, flags, high, low]);
        &mut out[payload..]
    }
}

impl Control<'_> {
    fn encode(&self, out: &mut Vec<u8>) -> u8 {
        let mut greet = |terms: ConnParam, data: &[u8], kind| {
            out.extend([
                terms.depths.initiator_depth,
                terms.depths.responder_resources,
                terms.retry_count,
                terms.rnr_retry_count,
                terms.ack_timeout,
            ]);
            out.extend(data);
            kind
        };
        match *self {
            Self::Connect { terms, data } => greet(terms, data, kind::CONNECT),
            Self::Accept { terms, data } => greet(terms, data, kind::ACCEPT),
            Self::Reject { reason, data } => {
                out.extend(reason.to_be_bytes());
                out.extend(data);
                kind::REJECT
            }
            Self::Ready => kind::READY,
            Self::Disconnect => kind::DISCONNECT,
        }
    }
}

impl Request<'_> {
    fn encode(&self, out: &mut Vec<u8>) -> (u8, u8) {
        let (seq, opcode, len, data) = match *self {
            Self::Start {
                seq,
                opcode,
                len,
                data,
            } => (seq, opcode, len, data),
            Self::More { data } => {
                out.extend(data);
                return (kind::MORE, 0);
            }
        };
        let (kind, remote, operands, immediate) = match opcode {
            Opcode::Send { immediate } => (kind::SEND, None, [None; 2], immediate),
            Opcode::Write { remote, immediate } => {
                (kind::WRITE, Some(remote), [None; 2], immediate)
            }
            Opcode::Read { remote } => (kind::READ, Some(remote), [None; 2], None),
            Opcode::FetchAdd { remote, addend } => {
                (kind::FETCH_ADD, Some(remote), [Some(addend), None], None)
            }
            Opcode::CompareSwap {
                remote,
                expected,
                new,
            } => (
                kind::COMPARE_SWAP,
                Some(remote),
                [Some(expected), Some(new)],
                None,
            ),
        };
        out.extend(seq.to_be_bytes());
        out.extend(len.to_be_bytes());
        if let Some(Remote { addr, rkey }) = remote {
            out.extend(addr.to_be_bytes());
            out.extend(rkey.to_be_bytes());
        }
        for operand in operands.into_iter().flatten() {
            out.extend(operand.to_be_bytes());
        }
        if let Some(immediate) = immediate {
            out.extend(immediate.to_be_bytes());
        }
        out.extend(data);
        (kind, immediate.map_or(0, |_| IMMEDIATE))
    }
}

impl Response<'_> {
    fn encode(&self, out: &mut Vec<u8>) -> u8 {
        out.extend(self.seq.to_be_bytes());
        let (kind, rest): (u8, &[u8]) = match self.answer {
            Answer::Ack => (kind::ACK, &[]),
            Answer::Data(data) => (kind::DATA, data),
            Answer::Prior(value) => (kind::PRIOR, &value.to_be_bytes()),
            Answer::NotReady(timer) => (kind::NOT_READY, &[timer]),
            Answer::Refused(status) => (kind::REFUSED, &[status.0 as u8]),
        };
        out.extend(rest);
        kind
    }
}
