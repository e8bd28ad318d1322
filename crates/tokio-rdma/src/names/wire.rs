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

/// Tells one life of a directory from all others.
pub(super) type Incarnation = [u8; 16];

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
    UnknownNotice,
}

/// The private data of a request to connect: the oldest and the newest version that it speaks.
pub(super) fn hello() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_be_bytes(), &VERSION.to_be_bytes()].concat()
}

/// The private data of an accept.
pub(super) fn welcome(incarnation: Incarnation) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_be_bytes(), &incarnation].concat()
}

/// The private data of a reject: the owner's versions, and a line for whoever prints it.
pub(super) fn farewell() -> Vec<u8> {
    [&hello()[..], b"named objects: use names::Client"].concat()
}

/// Checks that a [`hello`] or a [`farewell`] has a version in common with this end.
pub(super) fn check_versions(data: &[u8]) -> Result<()> {
    let Some(mut reader) = data.strip_prefix(&MAGIC).map(Reader) else {
        return Err(invalid("the peer is not a client of named objects"));
    };
    let (oldest, newest) = (reader.u16()?, reader.u16()?);
    match (oldest..=newest).contains(&VERSION) {
        true => Ok(()),
        false => Err(other_version(&format!("versions {oldest} to {newest}"))),
    }
}

pub(super) fn read_welcome(data: &[u8]) -> Result<Incarnation> {
    let Some(mut reader) = data.strip_prefix(&MAGIC).map(Reader) else {
        return Err(invalid(
            "the peer accepts connections but publishes no named objects: it has to serve a \
             `names::Directory`, as `tokio-rdma serve` does",
        ));
    };
    match reader.u16()? {
        VERSION => reader.array(),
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
            Self::Unknown => out.push(0x7f),
        }
        out
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let mut reader = Reader(message);
        Ok(match reader.u8()? {
            0x01 => Self::Open {
                kind: reader.kind()?,
                id: Some(reader.u64()?).filter(|&id| id != 0),
                name: reader.text()?,
            },
            0x02 => Self::List {
                after: reader.text()?,
            },
            0x03 => Self::Close(reader.list(Reader::u64)?),
            0x04 => Self::Heard(reader.list(Reader::u64)?),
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
            Self::UnknownNotice => out.push(0xff),
        }
        out
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let mut reader = Reader(message);
        Ok(match reader.u8()? {
            0x80 => Self::Done,
            0x81 => Self::Opened {
                id: reader.u64()?,
                parts: reader.list(Reader::descriptor)?,
            },
            0x82 => Self::Page {
                more: reader.u8()? != 0,
                entries: reader.list(Reader::entry)?,
            },
            0x83 => Self::Refused(Refusal::NotFound {
                total: u32::from_be_bytes(reader.array()?),
                nearby: reader.list(Reader::entry)?,
            }),
            0x84 => Self::Refused(Refusal::WrongKind(reader.kind()?)),
            0x85 => Self::Refused(Refusal::Withdrawn),
            0x86 => Self::Refused(Refusal::Failed(reader.text()?)),
            0xc0 => Self::WithdrawalNotice(reader.u64()?),
            0xc1.. => Self::UnknownNotice,
            other => return Err(malformed(&format!("its type is {other:#04x}"))),
        })
    }
}

impl Kind {
    fn code(self) -> u8 {
        match self {
            Self::Unknown => 0,
            Self::Counter => 1,
            Self::Lock => 2,
            Self::Region => 3,
        }
    }
}

/// A name always fits. Other text is cut short.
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
    put_list(out, ids, |out, id| out.extend(id.to_be_bytes()));
}

fn put_entry(out: &mut Vec<u8>, entry: &Entry) {
    out.push(entry.kind.code());
    put_text(out, &entry.name);
}

/// What is left of a message. Bytes after its last field are for later releases, and ignored.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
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
        let code = self.u8()?;
        let known = [Kind::Counter, Kind::Lock, Kind::Region];
        let found = known.into_iter().find(|kind| kind.code() == code);
        Ok(found.unwrap_or(Kind::Unknown))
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
