//! When a thread's callers go back to Tokio's own yield, and for how long.

use std::time::Duration;

/// A yield that takes longer has let another task run, or has crossed to another thread.
const PROMPT: Duration = Duration::from_micros(4);
/// After this many prompt yields in a row, a slow one counts as chance. Tokio resumes a task that is in
/// its own yield after 61 others, so such a neighbour shows sooner, unless it is too quick to be noticed.
const STREAK: u8 = 128;

/// Whether a thread's callers should use an usher. It serves only a caller that has a worker to itself,
/// because Tokio's own yield resumes other tasks sooner.
#[derive(Clone, Copy, Debug)]
pub(in crate::queue) struct Backoff {
    /// How many of Tokio's yields are still to come first, and how many the last slow yield called for.
    to_go: u8,
    length: u8,
    prompt_in_a_row: u8,
}

impl Backoff {
    pub(in crate::queue) const NONE: Self = Self {
        to_go: 0,
        length: 0,
        prompt_in_a_row: 0,
    };

    pub(in crate::queue) fn is_over(self) -> bool {
        self.to_go == 0
    }

    /// Whether slow yields have come close together, and no yield of Tokio's has followed yet.
    pub(in crate::queue) fn has_found_neighbour(self) -> bool {
        self.length > 1 && self.to_go == self.length
    }

    pub(in crate::queue) fn after_plain_yield(self) -> Self {
        Self {
            to_go: self.to_go.saturating_sub(1),
            ..self
        }
    }

    pub(in crate::queue) fn after_ushered_yield(self, took: Duration) -> Self {
        if took <= PROMPT {
            return Self {
                prompt_in_a_row: self.prompt_in_a_row.saturating_add(1),
                ..self
            };
        }
        let length = match self.prompt_in_a_row {
            STREAK.. => 1,
            _ => self.length.saturating_mul(2).max(1),
        };
        Self {
            to_go: length,
            length,
            prompt_in_a_row: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn a_neighbour_makes_the_backoff_grow_and_an_interrupt_does_not() {
        let lengths = |prompt_between| {
            let mut backoff = Backoff::NONE;
            [(); 10].map(|()| {
                let yields = iter::repeat_n(PROMPT, prompt_between).chain([2 * PROMPT]);
                backoff = yields.fold(backoff, Backoff::after_ushered_yield);
                let (has_found_neighbour, mut length) = (backoff.has_found_neighbour(), 0);
                while !backoff.is_over() {
                    (backoff, length) = (backoff.after_plain_yield(), length + 1);
                    assert!(!backoff.has_found_neighbour());
                }
                assert_eq!(has_found_neighbour, length > 1);
                length
            })
        };
        assert_eq!(lengths(60), [1, 2, 4, 8, 16, 32, 64, 128, 255, 255]);
        assert_eq!(lengths(600), [1; 10]);
    }
}
