//! Checks values without keeping them, since filling memory would cost as much as an operation.

/// What one task, or one word, has seen.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub count: u64,
    pub last: u64,
    pub has_fallen: bool,
    /// The sum of the values' hashes, which does not depend on who saw which.
    digest: u64,
}

impl Tally {
    #[inline]
    pub fn note(&mut self, value: u64) {
        self.count += 1;
        self.has_fallen |= value < self.last;
        self.last = value;
        self.digest = self.digest.wrapping_add(hash(value));
    }
}

/// Whether `tallies` together have seen each of the first so many values from 0 exactly once.
pub fn is_each_once(tallies: &[Tally]) -> bool {
    let due = (0..tallies.iter().map(|tally| tally.count).sum()).map(hash);
    let seen = tallies.iter().map(|tally| tally.digest);
    seen.fold(0, u64::wrapping_add) == due.fold(0, u64::wrapping_add)
}

#[inline]
fn hash(value: u64) -> u64 {
    let product = u128::from(!value) * 0x9e37_79b9_7f4a_7c15_u128;
    (product >> 64) as u64 ^ product as u64
}
