//! The values that a directory keeps in its store, as `docs/durability.md` has them.

use std::time::Duration;

use super::Kind;
use super::wire::{Decoder, Incarnation, Lineage};
use crate::base::error::{Error, ErrorKind, Result};

const VERSION: u8 = 1;

pub(super) const OWNER_KEY: &str = "owner";

pub(super) fn object_key(name: &str) -> String {
    format!("object/{name}")
}

/// What one life leaves for the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct OwnerRecord {
    pub(super) life: Incarnation,
    /// How long clients may go on trusting this life once it has lost the lead.
    pub(super) trusted_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ObjectRecord {
    pub(super) kind: Kind,
    pub(super) lineage: Lineage,
    /// Who wrote it: a life, and the number of a publication in that life.
    pub(super) writer: (Incarnation, u64),
    /// The mark of a sequence or a lock, or the value of a counter.
    pub(super) value: u64,
    /// Whether it is a counter's value at an orderly stop.
    pub(super) is_final: bool,
}

impl OwnerRecord {
    pub(super) fn encode(&self) -> Vec<u8> {
        let millis = self.trusted_for.as_nanos().div_ceil(1_000_000) as u32;
        [&[VERSION][..], &self.life, &millis.to_be_bytes()].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        decode(OWNER_KEY, bytes, |fields| {
            Ok(Self {
                life: fields.array()?,
                trusted_for: fields.millis()?,
            })
        })
    }
}

impl ObjectRecord {
    pub(super) fn encode(&self) -> Vec<u8> {
        let fields = [
            &[VERSION, self.kind.code()][..],
            &self.lineage,
            &self.writer.0,
            &self.writer.1.to_be_bytes(),
            &self.value.to_be_bytes(),
            &[self.is_final.into()],
        ];
        fields.concat()
    }

    pub(super) fn decode(key: &str, bytes: &[u8]) -> Result<Self> {
        decode(key, bytes, |fields| {
            Ok(Self {
                kind: fields.kind()?,
                lineage: fields.array()?,
                writer: (fields.array()?, fields.u64()?),
                value: fields.u64()?,
                is_final: fields.u8()? != 0,
            })
        })
    }
}

fn decode<T>(key: &str, bytes: &[u8], read: impl Fn(&mut Decoder<'_>) -> Result<T>) -> Result<T> {
    let why = match bytes.split_first() {
        Some((&VERSION, fields)) => {
            let mut fields = Decoder(fields);
            match read(&mut fields) {
                Ok(record) if fields.0.is_empty() => return Ok(record),
                _ => "is damaged: it has the wrong length".into(),
            }
        }
        Some((version @ 2.., _)) => {
            format!("has version {version}, and this release reads version {VERSION}: upgrade")
        }
        _ => "is damaged: it has no version".into(),
    };
    let message = format!("the store's record {key:?} {why}");
    Err(Error::new(ErrorKind::StoreFailed, message).into_final())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: &[u8] = b"\x01a life of owners\0\0\x0b\xb8";
    const OBJECT: &[u8] =
        b"\x01\x04an old lineage..a life of owners\0\0\0\0\0\0\0\x02\0\0\0\0\0\x10\0\x07\0";

    #[test]
    fn records_are_fixed() {
        let life = *b"a life of owners";
        let trusted_for = Duration::from_secs(3);
        let owner = OwnerRecord { life, trusted_for };
        assert_eq!(owner.encode(), OWNER);
        assert_eq!(OwnerRecord::decode(OWNER).unwrap(), owner);
        let object = ObjectRecord {
            kind: Kind::Sequence,
            lineage: *b"an old lineage..",
            writer: (life, 2),
            value: (1 << 20) + 7,
            is_final: false,
        };
        assert_eq!(object.encode(), OBJECT);
        assert_eq!(ObjectRecord::decode("k", OBJECT).unwrap(), object);
    }

    #[test]
    fn a_record_that_is_cut_short_too_long_or_later_is_refused() {
        let refusal = |bytes: &[u8]| ObjectRecord::decode("k", bytes).unwrap_err().to_string();
        assert!((0..OBJECT.len()).all(|len| refusal(&OBJECT[..len]).contains("damaged")));
        assert!(refusal(&[OBJECT, b"x"].concat()).contains("damaged"));
        assert!(refusal(&[b"\x02", &OBJECT[1..]].concat()).contains("version 2"));
        assert!((0..OWNER.len()).all(|len| OwnerRecord::decode(&OWNER[..len]).is_err()));
    }
}
