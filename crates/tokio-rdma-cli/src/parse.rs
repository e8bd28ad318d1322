//! Values on the command line.

use std::time::Duration;

/// A 64-bit word, in decimal or after `0x`.
pub fn word(text: &str) -> Result<u64, String> {
    let parsed = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.map_err(|_| format!("it must be a whole number from 0 to {}", u64::MAX))
}

/// A word that may have a minus sign, for a sum that wraps.
pub fn addend(text: &str) -> Result<u64, String> {
    let parsed = match text.strip_prefix('-') {
        Some(magnitude) => word(magnitude).map(u64::wrapping_neg),
        None => word(text),
    };
    parsed.map_err(|rule| rule + ", or the negative of one")
}

/// `NAME=N`, or `NAME` for 0.
pub fn counter(text: &str) -> Result<(String, u64), String> {
    named_word(text, "0")
}

/// `NAME=FIRST`, or `NAME` for 1.
pub fn sequence(text: &str) -> Result<(String, u64), String> {
    match named_word(text, "1")? {
        (_, first) if first >= 1 << 63 => Err("the first id must be below 2^63".into()),
        sequence => Ok(sequence),
    }
}

/// The last `=` divides the name from the word.
fn named_word(text: &str, default: &str) -> Result<(String, u64), String> {
    let (name, value) = text.rsplit_once('=').unwrap_or((text, default));
    let value = word(value).map_err(|rule| format!("after the `=`, {rule}"))?;
    Ok((name.into(), value))
}

/// Such as `10s`, `1.5s` or `500ms`, and more than nothing.
pub fn duration(text: &str) -> Result<Duration, String> {
    match duration_or_zero(text)? {
        Duration::ZERO => Err("it must be longer than 0".into()),
        duration => Ok(duration),
    }
}

/// A duration that may be 0. As for flock(1), a bare number is seconds.
pub fn timeout(text: &str) -> Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(_) => duration_or_zero(&format!("{text}s")),
        Err(_) => duration_or_zero(text),
    }
}

/// Such as `10s`, `500ms` or `0`.
pub fn duration_or_zero(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|error| format!("write it like 10s or 500ms: {error}"))
}
