//! Values that show whether they are whole, and how old they are.

use crate::common::pattern;

/// The value of the write with this number: the number, and then bytes that follow from it.
pub fn value_of(number: u64, max_len: usize) -> Vec<u8> {
    let len = fastrand::Rng::with_seed(number).usize(max_len / 2..=max_len);
    [&number.to_be_bytes()[..], &pattern(number, len - 8)].concat()
}

/// The number of the write that made `value`, or 0 if it is empty. Gives `None` if no write did.
pub fn number_of(value: &[u8], max_len: usize) -> Option<u64> {
    if value.is_empty() {
        return Some(0);
    }
    let number = u64::from_be_bytes(*value.first_chunk()?);
    (value == value_of(number, max_len)).then_some(number)
}
