//! Writes and reads the fields that messages and records are made of.

use std::time::Duration;

use super::{Piece, STORED_TAG, Stored, Trust, malformed};
use crate::base::error::Result;
use crate::memory::Descriptor;
use crate::names::life::PERIODS;
use crate::names::limit::Reserved;
use crate::names::{Entry, Kind};

/// Writes up to 255 bytes of `text`, which is all of any name.
pub(crate) fn put_text(out: &mut Vec<u8>, text: &str) {
    let fits = |&len: &u8| text.is_char_boundary(len.into());
    let len = (0..=u8::MAX).rev().find(fits).unwrap_or(0);
    out.push(len);
    out.extend(&text.as_bytes()[..len.into()]);
}

/// Writes `bytes` after their length. No message comes near 4 GiB.
pub(crate) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32).to_be_bytes());
    out.extend(bytes);
}

pub(super) fn put_piece(out: &mut Vec<u8>, message_type: u8, piece: &Piece) {
    out.extend([message_type, piece.more.into()]);
    put_bytes(out, &piece.bytes);
}

pub(crate) fn put_list<T>(out: &mut Vec<u8>, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) {
    let count = u16::try_from(items.len()).expect("a list fits into one message");
    out.extend(count.to_be_bytes());
    items.iter().for_each(|item| put(out, item));
}

/// Writes `tag`, and then `numbers` with no count.
pub(super) fn put_fields(out: &mut Vec<u8>, tag: u8, numbers: &[u64]) {
    out.push(tag);
    out.extend(numbers.iter().flat_map(|number| number.to_be_bytes()));
}

/// It rounds down, so that it never promises more time than there is.
pub(super) fn put_millis(out: &mut Vec<u8>, time: Duration) {
    let millis = u32::try_from(time.as_millis()).unwrap_or(u32::MAX);
    out.extend(millis.to_be_bytes());
}

pub(super) fn put_ids(out: &mut Vec<u8>, message_type: u8, ids: &[u64]) {
    out.push(message_type);
    put_numbers(out, ids);
}

pub(super) fn put_numbers(out: &mut Vec<u8>, numbers: &[u64]) {
    put_list(out, numbers, |out, number| out.extend(number.to_be_bytes()));
}

pub(super) fn put_entry(out: &mut Vec<u8>, entry: &Entry) {
    out.push(entry.kind.code());
    put_text(out, &entry.name);
}

/// What is left of a message. Bytes after its last field are for later releases, and ignored.
pub(crate) struct Decoder<'a>(pub(crate) &'a [u8]);

impl<'a> Decoder<'a> {
    #[inline]
    fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = self.0.split_off(..len);
        bytes.ok_or_else(|| malformed("it ends inside a field"))
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N)?);
        Ok(array)
    }

    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub(super) fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub(crate) fn counted_bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.u32()?;
        self.bytes(len as usize)
    }

    pub(super) fn piece(&mut self) -> Result<Piece> {
        let (more, bytes) = (self.u8()? != 0, self.counted_bytes()?.into());
        Ok(Piece { more, bytes })
    }

    #[inline]
    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub(crate) fn kind(&mut self) -> Result<Kind> {
        self.u8().map(Kind::from_code)
    }

    pub(crate) fn text(&mut self) -> Result<String> {
        let len = self.u8()?;
        let text = str::from_utf8(self.bytes(len.into())?);
        Ok(text.map_err(|_| malformed("its text is not UTF-8"))?.into())
    }

    pub(crate) fn millis(&mut self) -> Result<Duration> {
        Ok(Duration::from_millis(self.u32()?.into()))
    }

    pub(super) fn trust(&mut self) -> Result<Trust> {
        let (period, left) = (self.millis()?, self.millis()?);
        match PERIODS.contains(&period) {
            true => Ok(Trust { period, left }),
            false => Err(malformed(&format!("its period of validity is {period:?}"))),
        }
    }

    pub(super) fn reserved(&mut self) -> Result<Reserved> {
        let (limit, ask_from) = (self.u64()?, self.u64()?);
        Ok(Reserved { limit, ask_from })
    }

    pub(super) fn stored(&mut self) -> Result<Option<Stored>> {
        if self.u8().ok() != Some(STORED_TAG) {
            return Ok(None);
        }
        Ok(Some(Stored {
            start: self.u64()?,
            reserved: self.reserved()?,
            lineage: self.array()?,
        }))
    }

    pub(super) fn entry(&mut self) -> Result<Entry> {
        let (kind, name) = (self.kind()?, self.text()?);
        match name.is_empty() {
            true => Err(malformed("it lists an empty name")),
            false => Ok(Entry { name, kind }),
        }
    }

    pub(super) fn descriptor(&mut self) -> Result<Descriptor> {
        Descriptor::from_bytes(self.bytes(Descriptor::SIZE)?)
            .map_err(|error| malformed(&error.to_string()))
    }

    /// Grows with the items that are really there, whatever the count says.
    pub(crate) fn list<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.u16()?).map(|_| item(self)).collect()
    }
}
