//! The bytes of `docs/wire-names.md`. Decoding trusts no length and no count.

mod fields;
mod handshake;
mod pieces;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub(super) use self::fields::{Decoder, put_bytes, put_list, put_text};
use self::fields::{put_entry, put_fields, put_ids, put_millis, put_numbers, put_piece};
pub(super) use self::handshake::*;
pub(super) use self::pieces::{Piece, Pieces};
use super::limit::Reserved;
use super::{Entry, Kind, Refusal};
use crate::base::error::{Error, ErrorKind, Result};
use crate::memory::Descriptor;

pub(super) const MAX_REQUEST_LEN: usize = 1024;
pub(super) const MAX_REPLY_LEN: usize = 4096;
/// The most ids in one request.
pub(super) const MAX_IDS: usize = 120;

/// The bit by which an Open says that the client heeds limits and the validity.
const HEEDS_STORE: u8 = 1;
/// Marks the optional part of an Opened, which is a [`Stored`].
const STORED_TAG: u8 = 1;

/// A random number that a stored object keeps for as long as its values follow on from each other.
pub(super) type Lineage = [u8; 16];

/// What an Opened says about an object that has a record in a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stored {
    pub(super) lineage: Lineage,
    /// Its value when this life published it.
    pub(super) start: u64,
    pub(super) reserved: Reserved,
}

/// From the client. Each gets one reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Request {
    /// Takes a hold on the object. With an `id`, no other object of that name will do.
    Open {
        kind: Kind,
        id: Option<u64>,
        name: String,
        heeds_store: bool,
    },
    List {
        after: String,
    },
    /// Gives up one hold on each object.
    Close(Vec<u64>),
    /// The client starts no more operations on these withdrawn objects.
    Heard(Vec<u64>),
    /// Asks for notices of change about an object that is held. The arguments depend on its kind.
    Watch {
        id: u64,
        arguments: Vec<u64>,
    },
    Validity,
    /// The client has taken the values before `end` from an object that it holds, and wants more to be
    /// set aside.
    Reserve {
        id: u64,
        end: u64,
    },
    /// Asks something of an object that is held. The bytes depend on its kind.
    Call {
        id: u64,
        call: Vec<u8>,
    },
    Piece(Piece),
    /// Asks for the next piece of a long reply.
    NextPiece,
    Unknown,
}

/// From the owner: a reply, or a notice, which can come at any time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    Done,
    Opened {
        id: u64,
        parts: Vec<Descriptor>,
        stored: Option<Stored>,
    },
    Page {
        more: bool,
        entries: Vec<Entry>,
    },
    Refused(Refusal),
    ValidFor(Duration),
    Called(Vec<u8>),
    Piece(Piece),
    WithdrawalNotice(u64),
    ChangeNotice {
        id: u64,
        value: u64,
    },
    LimitNotice {
        id: u64,
        reserved: Reserved,
    },
    StoreFailureNotice {
        id: u64,
        why: String,
    },
    StopNotice,
    UnknownNotice,
}

impl Request {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            Self::Open {
                kind,
                id,
                name,
                heeds_store,
            } => {
                out.extend([0x01, kind.code()]);
                out.extend(id.unwrap_or(0).to_be_bytes());
                put_text(&mut out, name);
                out.extend(heeds_store.then_some(HEEDS_STORE));
            }
            Self::List { after } => {
                out.push(0x02);
                put_text(&mut out, after);
            }
            Self::Close(ids) => put_ids(&mut out, 0x03, ids),
            Self::Heard(ids) => put_ids(&mut out, 0x04, ids),
            Self::Watch { id, arguments } => {
                out.push(0x05);
                out.extend(id.to_be_bytes());
                put_numbers(&mut out, arguments);
            }
            Self::Validity => out.push(0x06),
            Self::Reserve { id, end } => put_fields(&mut out, 0x07, &[*id, *end]),
            Self::Call { id, call } => {
                put_fields(&mut out, 0x09, &[*id]);
                put_bytes(&mut out, call);
            }
            Self::Piece(piece) => put_piece(&mut out, 0x0a, piece),
            Self::NextPiece => out.push(0x0b),
            Self::Unknown => out.push(0x7f),
        }
        out
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let mut decoder = Decoder(message);
        Ok(match decoder.u8()? {
            0x01 => Self::Open {
                kind: decoder.kind()?,
                id: Some(decoder.u64()?).filter(|&id| id != 0),
                name: decoder.text()?,
                heeds_store: decoder.u8().is_ok_and(|flags| flags & HEEDS_STORE != 0),
            },
            0x02 => Self::List {
                after: decoder.text()?,
            },
            0x03 => Self::Close(decoder.list(Decoder::u64)?),
            0x04 => Self::Heard(decoder.list(Decoder::u64)?),
            0x05 => Self::Watch {
                id: decoder.u64()?,
                arguments: decoder.list(Decoder::u64)?,
            },
            0x06 => Self::Validity,
            0x07 => Self::Reserve {
                id: decoder.u64()?,
                end: decoder.u64()?,
            },
            0x09 => Self::Call {
                id: decoder.u64()?,
                call: decoder.counted_bytes()?.into(),
            },
            0x0a => Self::Piece(decoder.piece()?),
            0x0b => Self::NextPiece,
            _ => Self::Unknown,
        })
    }
}

impl Reply {
    /// As many of `entries` as one message holds.
    pub(super) fn page(entries: impl Iterator<Item = Entry>) -> Self {
        let mut entries = entries.peekable();
        let (mut page, mut room) = (Vec::new(), MAX_REPLY_LEN - 4);
        while let Some(entry) = entries.next_if(|entry| 2 + entry.name.len() <= room) {
            room -= 2 + entry.name.len();
            page.push(entry);
        }
        Self::Page {
            more: entries.peek().is_some(),
            entries: page,
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            Self::Done => out.push(0x80),
            Self::Opened { id, parts, stored } => {
                out.push(0x81);
                out.extend(id.to_be_bytes());
                put_list(&mut out, parts, |out, part| out.extend(part.to_bytes()));
                if let Some(Stored {
                    lineage,
                    start,
                    reserved,
                }) = stored
                {
                    put_fields(
                        &mut out,
                        STORED_TAG,
                        &[*start, reserved.limit, reserved.ask_from],
                    );
                    out.extend(lineage);
                }
            }
            Self::Page { more, entries } => {
                out.extend([0x82, u8::from(*more)]);
                put_list(&mut out, entries, put_entry);
            }
            Self::Refused(Refusal::NotFound { total, nearby }) => {
                out.push(0x83);
                out.extend(total.to_be_bytes());
                put_list(&mut out, nearby, put_entry);
            }
            Self::Refused(Refusal::WrongKind(kind)) => out.extend([0x84, kind.code()]),
            Self::Refused(Refusal::Withdrawn) => out.push(0x85),
            Self::Refused(Refusal::Failed(why)) => {
                out.push(0x86);
                put_text(&mut out, why);
            }
            Self::ValidFor(left) => {
                out.push(0x87);
                put_millis(&mut out, *left);
            }
            Self::Called(answer) => {
                out.push(0x8b);
                put_bytes(&mut out, answer);
            }
            Self::Piece(piece) => put_piece(&mut out, 0x8c, piece),
            Self::WithdrawalNotice(id) => put_fields(&mut out, 0xc0, &[*id]),
            Self::ChangeNotice { id, value } => put_fields(&mut out, 0xc1, &[*id, *value]),
            Self::LimitNotice { id, reserved } => {
                put_fields(&mut out, 0xc2, &[*id, reserved.limit, reserved.ask_from]);
            }
            Self::StoreFailureNotice { id, why } => {
                put_fields(&mut out, 0xc3, &[*id]);
                put_text(&mut out, why);
            }
            Self::StopNotice => out.push(0xc4),
            Self::UnknownNotice => out.push(0xff),
        }
        out
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let mut decoder = Decoder(message);
        Ok(match decoder.u8()? {
            0x80 => Self::Done,
            0x81 => Self::Opened {
                id: decoder.u64()?,
                parts: decoder.list(Decoder::descriptor)?,
                stored: decoder.stored()?,
            },
            0x82 => Self::Page {
                more: decoder.u8()? != 0,
                entries: decoder.list(Decoder::entry)?,
            },
            0x83 => Self::Refused(Refusal::NotFound {
                total: u32::from_be_bytes(decoder.array()?),
                nearby: decoder.list(Decoder::entry)?,
            }),
            0x84 => Self::Refused(Refusal::WrongKind(decoder.kind()?)),
            0x85 => Self::Refused(Refusal::Withdrawn),
            0x86 => Self::Refused(Refusal::Failed(decoder.text()?)),
            0x87 => Self::ValidFor(decoder.millis()?),
            0x8b => Self::Called(decoder.counted_bytes()?.into()),
            0x8c => Self::Piece(decoder.piece()?),
            0xc0 => Self::WithdrawalNotice(decoder.u64()?),
            0xc1 => Self::ChangeNotice {
                id: decoder.u64()?,
                value: decoder.u64()?,
            },
            0xc2 => Self::LimitNotice {
                id: decoder.u64()?,
                reserved: decoder.reserved()?,
            },
            0xc3 => Self::StoreFailureNotice {
                id: decoder.u64()?,
                why: decoder.text()?,
            },
            0xc4 => Self::StopNotice,
            0xc5.. => Self::UnknownNotice,
            other => return Err(malformed(&format!("its type is {other:#04x}"))),
        })
    }
}

pub(super) fn malformed(why: &str) -> Error {
    invalid(&format!(
        "the peer's message breaks the format of named objects: {why}"
    ))
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorKind::InvalidData, message)
}
