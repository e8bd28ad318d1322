//! Turns untrusted bytes into frames.

use std::mem;
use std::ops::RangeInclusive;

use tokio_rdma_device::{Depths, Opcode, Remote, Status};

use super::{
    Answer, ConnParam, Control, Frame, HEADER_LEN, IMMEDIATE, MAGIC, MAX_BODY, MAX_PIECE,
    PREAMBLE_LEN, Request, Response, VERSION, Violation, kind,
};

/// Splits a stream into frames. It keeps only bytes that have arrived, and less than one frame.
#[derive(Debug, Default)]
pub(crate) struct Decoder {
    greeted: bool,
    partial: Vec<u8>,
}

impl Decoder {
    /// Whether the stream has stopped inside the preamble or a frame.
    pub(crate) fn is_mid_frame(&self) -> bool {
        !self.partial.is_empty()
    }

    /// Hands each frame that `bytes` completes to `take`. An error is the end of the stream.
    pub(crate) fn feed(
        &mut self,
        mut bytes: &[u8],
        mut take: impl FnMut(Frame<'_>) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        while self.is_mid_frame() {
            let missing = self.measure(&self.partial)? - self.partial.len();
            if missing == 0 {
                let mut whole = mem::take(&mut self.partial);
                self.consume(&whole, &mut take)?;
                whole.clear();
                self.partial = whole;
            } else if bytes.is_empty() {
                return Ok(());
            } else {
                let (wanted, rest) = bytes.split_at(missing.min(bytes.len()));
                self.partial.extend(wanted);
                bytes = rest;
            }
        }
        while let Some((whole, rest)) = bytes.split_at_checked(self.measure(bytes)?) {
            self.consume(whole, &mut take)?;
            bytes = rest;
        }
        self.partial.extend(bytes);
        Ok(())
    }

    /// The length of the preamble or frame that starts with `bytes`, as far as they show it. A
    /// malformed start is refused at once.
    fn measure(&self, bytes: &[u8]) -> Result<usize, Violation> {
        if !self.greeted {
            let matches = bytes.iter().zip(&MAGIC).all(|(got, wanted)| got == wanted);
            return matches.then_some(PREAMBLE_LEN).ok_or(Violation::Magic);
        }
        let Some(&[kind, _, high, low]) = bytes.first_chunk() else {
            return Ok(HEADER_LEN);
        };
        match (kind, usize::from(u16::from_be_bytes([high, low]))) {
            (_, len) if len > MAX_BODY => Err(Violation::Oversized(len)),
            (
                kind::CONNECT..=kind::DISCONNECT
                | kind::SEND..=kind::MORE
                | kind::ACK..=kind::REFUSED,
                len,
            ) => Ok(HEADER_LEN + len),
            _ => Err(Violation::UnknownKind(kind)),
        }
    }

    fn consume(
        &mut self,
        whole: &[u8],
        take: &mut impl FnMut(Frame<'_>) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        if mem::replace(&mut self.greeted, true) {
            return take(Frame::decode(whole)?);
        }
        match Fields(&whole[MAGIC.len()..]).u16() {
            Some(VERSION) => Ok(()),
            other => Err(other.map_or(Violation::Magic, Violation::Version)),
        }
    }
}

impl<'a> Frame<'a> {
    /// Reads exactly one frame, header included.
    pub(crate) fn decode(whole: &'a [u8]) -> Result<Self, Violation> {
        Fields(whole)
            .frame()
            .ok_or_else(|| Violation::Malformed(whole.first().copied().unwrap_or_default()))
    }
}

/// The bytes of a frame that are yet to be read.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn frame(mut self) -> Option<Frame<'a>> {
        let [kind, flags, _, _] = self.array()?;
        let has_immediate = match (kind, flags) {
            (_, 0) => false,
            (kind::SEND | kind::WRITE, IMMEDIATE) => true,
            _ => return None,
        };
        let frame = match kind {
            ..kind::SEND => Frame::Control(self.control(kind)?),
            kind::SEND..kind::ACK => Frame::Request(self.request(kind, has_immediate)?),
            kind::ACK.. => Frame::Response(self.response(kind)?),
        };
        self.0.is_empty().then_some(frame)
    }

    fn control(&mut self, kind: u8) -> Option<Control<'a>> {
        Some(match kind {
            kind::CONNECT => Control::Connect {
                terms: self.terms()?,
                data: self.payload()?,
            },
            kind::ACCEPT => Control::Accept {
                terms: self.terms()?,
                data: self.payload()?,
            },
            kind::REJECT => Control::Reject {
                reason: self.u16()?,
                data: self.payload()?,
            },
            kind::READY => Control::Ready,
            kind::DISCONNECT => Control::Disconnect,
            _ => return None,
        })
    }

    fn terms(&mut self) -> Option<ConnParam> {
        Some(ConnParam {
            depths: Depths {
                initiator_depth: self.u8(0..=254)?,
                responder_resources: self.u8(0..=254)?,
            },
            retry_count: self.u8(0..=7)?,
            rnr_retry_count: self.u8(0..=7)?,
            ack_timeout: self.u8(1..=31)?,
        })
    }

    fn request(&mut self, kind: u8, has_immediate: bool) -> Option<Request<'a>> {
        if kind == kind::MORE {
            return self.payload().map(|data| Request::More { data });
        }
        let (seq, len) = (self.u64()?, self.u32()?);
        let opcode = match (kind, len) {
            (kind::SEND, _) => Opcode::Send {
                immediate: self.immediate(has_immediate)?,
            },
            (kind::WRITE, _) => Opcode::Write {
                remote: self.remote()?,
                immediate: self.immediate(has_immediate)?,
            },
            (kind::READ, _) => Opcode::Read {
                remote: self.remote()?,
            },
            (kind::FETCH_ADD, 8) => Opcode::FetchAdd {
                remote: self.remote()?,
                addend: self.u64()?,
            },
            (kind::COMPARE_SWAP, 8) => Opcode::CompareSwap {
                remote: self.remote()?,
                expected: self.u64()?,
                new: self.u64()?,
            },
            _ => return None,
        };
        let data = if opcode.fetches() {
            &[]
        } else {
            self.payload()?
        };
        (data.len() <= len as usize).then_some(Request::Start {
            seq,
            opcode,
            len,
            data,
        })
    }

    fn response(&mut self, kind: u8) -> Option<Response<'a>> {
        let seq = self.u64()?;
        let answer = match kind {
            kind::ACK => Answer::Ack,
            kind::DATA => Answer::Data(self.payload()?),
            kind::PRIOR => Answer::Prior(self.u64()?),
            kind::NOT_READY => Answer::NotReady(self.u8(0..=31)?),
            // The three remote errors.
            kind::REFUSED => Answer::Refused(Status(self.u8(9..=11)?.into())),
            _ => return None,
        };
        Some(Response { seq, answer })
    }

    fn remote(&mut self) -> Option<Remote> {
        Some(Remote {
            addr: self.u64()?,
            rkey: self.u32()?,
        })
    }

    fn immediate(&mut self, present: bool) -> Option<Option<u32>> {
        if present {
            self.u32().map(Some)
        } else {
            Some(None)
        }
    }

    fn payload(&mut self) -> Option<&'a [u8]> {
        Some(mem::take(&mut self.0)).filter(|data| data.len() <= MAX_PIECE)
    }

    fn u8(&mut self, valid: RangeInclusive<u8>) -> Option<u8> {
        self.array()
            .map(u8::from_be_bytes)
            .filter(|value| valid.contains(value))
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*array)
    }
}
