//! The bytes of the file `records`, as `docs/operating.md` describes them.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};

pub type Records = BTreeMap<String, Vec<u8>>;

/// Every version begins with this, its number and a line feed.
const MAGIC: &str = "tokio-rdma store ";
const VERSION: u64 = 1;

/// Why bytes are not a store that this release can read.
#[derive(Debug, PartialEq)]
pub enum Unreadable {
    Damaged(&'static str),
    LaterVersion(u64),
}

pub fn encode(records: &Records) -> Vec<u8> {
    let entries = records.iter();
    let entries = entries.map(|(key, value)| (key.clone(), BASE64_STANDARD.encode(value)));
    let object = serde_json::Value::from_iter(entries);
    let mut bytes = format!("{MAGIC}{VERSION}\n{object:#}\n").into_bytes();
    bytes.extend(checksum_line(&bytes));
    bytes
}

pub fn decode(bytes: &[u8]) -> Result<Records, Unreadable> {
    use Unreadable::{Damaged, LaterVersion};

    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
    let first = lines.next().ok_or(Damaged("it is empty"))?;
    match version(first) {
        Some(VERSION) => {}
        Some(later) if later > VERSION => return Err(LaterVersion(later)),
        _ => return Err(Damaged("it does not begin as a store does")),
    }
    let last = lines.next_back().unwrap_or_default();
    let covered = &bytes[..bytes.len() - last.len()];
    if last != checksum_line(covered) {
        return Err(Damaged(
            "its checksum shows that it was cut short or changed",
        ));
    }
    records(&covered[first.len()..]).ok_or(Damaged("its records are malformed"))
}

fn version(line: &[u8]) -> Option<u64> {
    let number = str::from_utf8(line).ok()?.strip_prefix(MAGIC)?;
    number.trim_end().parse().ok()
}

fn checksum_line(covered: &[u8]) -> Vec<u8> {
    format!("crc32 {:08x}\n", crc32fast::hash(covered)).into_bytes()
}

fn records(json: &[u8]) -> Option<Records> {
    let entries: BTreeMap<String, String> = serde_json::from_slice(json).ok()?;
    let decode = |(key, value)| Some((key, BASE64_STANDARD.decode(value).ok()?));
    entries.into_iter().map(decode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Records {
        let entries = [("a\n\0\"é/", vec![0, 255, b'\n']), ("owner", vec![])];
        entries.map(|(key, value)| (key.into(), value)).into()
    }

    #[test]
    fn any_key_and_value_come_back() {
        for records in [Records::new(), sample()] {
            assert_eq!(decode(&encode(&records)), Ok(records));
        }
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_refused() {
        let whole = encode(&sample());
        for at in 0..whole.len() {
            assert!(decode(&whole[..at]).is_err(), "cut at {at}");
            for flipped in 1..=u8::MAX {
                let mut changed = whole.clone();
                changed[at] ^= flipped;
                assert!(decode(&changed).is_err(), "byte {at} ^ {flipped}");
            }
        }
        assert!(decode(&whole.repeat(2)).is_err());
    }

    #[test]
    fn a_later_version_is_known_by_its_first_line_alone() {
        let later = decode(b"tokio-rdma store 12\n\xff");
        assert_eq!(later, Err(Unreadable::LaterVersion(12)));
    }
}
