//! Who did something last, and how often in a row.

#[derive(Debug)]
pub(super) struct Streak<T> {
    holder: T,
    repeats: u8,
}

impl<T: PartialEq> Streak<T> {
    pub(super) fn new(holder: T) -> Self {
        Self { holder, repeats: 0 }
    }

    /// Notes a turn of `taker`, and gives how many of the turns right before it were its own too.
    #[inline(always)]
    pub(super) fn note(&mut self, taker: T) -> u8 {
        match self.holder == taker {
            true => self.repeats = self.repeats.saturating_add(1),
            false => *self = Self::new(taker),
        }
        self.repeats
    }
}
