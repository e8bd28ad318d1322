//! The bytes of `docs/wire-names.md`. Decoding trusts no length and no count.

#[cfg(test)]
mod tests;

use super::{Entry, Kind, Refusal};
use crate::base::error::{Error, ErrorKind, Result};
use crate::memory::Descriptor;

const MAGIC: [u8; 8] = *b"RDMANAME";
const VERSION: u16 = 1;

pub(super) const MAX_REQUEST_LEN: usize = 1024;
pub(super) const MAX_REPLY_LEN: usize = 4096;
/// The most ids in one request.
pub(super) const MAX_IDS: usize = 120;

/// Marks the optional part of a request to connect, in which a client says who it is.
const CLIENT_TAG: [u8; 4] = *b"CLID";
/// The bit by which an accept says that the owner takes [`Request::Watch`].
const SENDS_NOTICES: u8 = 1;

/// A random number that tells a directory from all others, and so shows a restart of its owner.
pub(super) type Incarnation = [u8; 16];

/// Tells the connections of one reconnecting client from those of others, and puts them in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ConnectionId {
    /// A random number that the client keeps.
    pub(super) client: [u8; 16],
    /// Higher in each attempt to connect.
    pub(super) generation: u64,
}

/// What an accept says about the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Welcome {
    pub(super) incarnation: Incarnation,
    pub(super) sends_notices: bool,
}

/// From the client. Each gets one reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Request {
    /// Takes a hold on the object. With an `id`, no other object of that name will do.
    Open {
        kind: Kind,
        id: Option<u64>,
        name: String,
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
    Unknown,
}

/// From the owner: a reply, or a notice, which can come at any time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    Done,
    Opened { id: u64, parts: Vec<Descriptor> },
    Page { more: bool, entries: Vec<Entry> },
    Refused(Refusal),
    WithdrawalNotice(u64),
    ChangeNotice { id: u64, value: u64 },
    UnknownNotice,
}

/// The private data of a request to connect: the oldest and the newest version that the client
/// speaks, and who it is if it reconnects.
pub(super) fn hello(id: Option<ConnectionId>) -> Vec<u8> {
    let mut out = [&MAGIC[..], &VERSION.to_be_bytes(), &VERSION.to_be_bytes()].concat();
    if let Some(ConnectionId { client, generation }) = id {
        out.extend([&CLIENT_TAG[..], &client, &generation.to_be_bytes()].concat());
    }
    out
}

/// Who a [`hello`] says that it is from, if it does.
pub(super) fn read_connection_id(hello: &[u8]) -> Option<ConnectionId> {
    let after_versions = hello.get(MAGIC.len() + 4..)?;
    let mut decoder = Decoder(after_versions.strip_prefix(&CLIENT_TAG)?);
    Some(ConnectionId {
        client: decoder.array().ok()?,
        generation: decoder.u64().ok()?,
    })
}

/// The private data of an accept.
pub(super) fn welcome(incarnation: Incarnation) -> Vec<u8> {
    let version = VERSION.to_be_bytes();
    [&MAGIC[..], &version, &incarnation, &[SENDS_NOTICES]].concat()
}

/// The private data of a reject: the owner's versions, and a line for whoever prints it.
pub(super) fn farewell() -> Vec<u8> {
    [&hello(None)[..], b"named objects: use names::Client"].concat()
}

/// Checks that a [`hello`] or a [`farewell`] has a version in common with this end.
pub(super) fn check_versions(data: &[u8]) -> Result<()> {
    let Some(mut decoder) = data.strip_prefix(&MAGIC).map(Decoder) else {
        return Err(invalid("the peer is not a client of named objects"));
    };
    let (oldest, newest) = (decoder.u16()?, decoder.u16()?);
    match (oldest..=newest).contains(&VERSION) {
        true => Ok(()),
        false => Err(other_version(&format!("versions {oldest} to {newest}"))),
    }
}

pub(super) fn read_welcome(data: &[u8]) -> Result<Welcome> {
    let Some(mut decoder) = data.strip_prefix(&MAGIC).map(Decoder) else {
        return Err(invalid(
            "the peer accepts connections but publishes no named objects: it has to serve a \
             `names::Directory`, as `tokio-rdma serve` does",
        ));
    };
    match decoder.u16()? {
        VERSION => Ok(Welcome {
            incarnation: decoder.array()?,
            sends_notices: decoder.u8().is_ok_and(|flags| flags & SENDS_NOTICES != 0),
        }),
        version => Err(other_version(&format!("version {version}"))),
    }
}

fn other_version(theirs: &str) -> Error {
    let message = format!(
        "the peer speaks {theirs} of the format of named objects, and this end version {VERSION}: \
         upgrade the older one"
    );
    Error::new(ErrorKind::Unsupported, message)
}

impl Request {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            Self::Open { kind, id, name } => {
                out.extend([0x01, kind.code()]);
                out.extend(id.unwrap_or(0).to_be_bytes());
                put_text(&mut out, name);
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
            Self::Opened { id, parts } => {
                out.push(0x81);
                out.extend(id.to_be_bytes());
                put_list(&mut out, parts, |out, part| out.extend(part.to_bytes()));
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
            Self::WithdrawalNotice(id) => {
                out.push(0xc0);
                out.extend(id.to_be_bytes());
            }
            Self::ChangeNotice { id, value } => {
                out.push(0xc1);
                out.extend(
                    [id, value]
                        .map(|number| number.to_be_bytes())
                        .as_flattened(),
                );
            }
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
            0xc0 => Self::WithdrawalNotice(decoder.u64()?),
            0xc1 => Self::ChangeNotice {
                id: decoder.u64()?,
                value: decoder.u64()?,
            },
            0xc2.. => Self::UnknownNotice,
            other => return Err(malformed(&format!("its type is {other:#04x}"))),
        })
    }
}

/// Writes up to 255 bytes of `text`, which is all of any name.
fn put_text(out: &mut Vec<u8>, text: &str) {
    let fits = |&len: &u8| text.is_char_boundary(len.into());
    let len = (0..=u8::MAX).rev().find(fits).unwrap_or(0);
    out.push(len);
    out.extend(&text.as_bytes()[..len.into()]);
}

fn put_list<T>(out: &mut Vec<u8>, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) {
    let count = u16::try_from(items.len()).expect("a list fits into one message");
    out.extend(count.to_be_bytes());
    items.iter().for_each(|item| put(out, item));
}

fn put_ids(out: &mut Vec<u8>, message_type: u8, ids: &[u64]) {
    out.push(message_type);
    put_numbers(out, ids);
}

fn put_numbers(out: &mut Vec<u8>, numbers: &[u64]) {
    put_list(out, numbers, |out, number| out.extend(number.to_be_bytes()));
}

fn put_entry(out: &mut Vec<u8>, entry: &Entry) {
    out.push(entry.kind.code());
    put_text(out, &entry.name);
}

/// What is left of a message. Bytes after its last field are for later releases, and ignored.
struct Decoder<'a>(&'a [u8]);

impl Decoder<'_> {
    fn bytes(&mut self, len: usize) -> Result<&[u8]> {
        let bytes = self.0.split_off(..len);
        bytes.ok_or_else(|| malformed("it ends inside a field"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N)?);
        Ok(array)
    }

    fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn kind(&mut self) -> Result<Kind> {
        self.u8().map(Kind::from_code)
    }

    fn text(&mut self) -> Result<String> {
        let len = self.u8()?;
        let text = str::from_utf8(self.bytes(len.into())?);
        Ok(text.map_err(|_| malformed("its text is not UTF-8"))?.into())
    }

    fn entry(&mut self) -> Result<Entry> {
        let (kind, name) = (self.kind()?, self.text()?);
        match name.is_empty() {
            true => Err(malformed("it lists an empty name")),
            false => Ok(Entry { name, kind }),
        }
    }

    fn descriptor(&mut self) -> Result<Descriptor> {
        Descriptor::from_bytes(self.bytes(Descriptor::SIZE)?)
            .map_err(|error| malformed(&error.to_string()))
    }

    /// Grows with the items that are really there, whatever the count says.
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.u16()?).map(|_| item(self)).collect()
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
