//! How a compare-and-swap loop steps aside after losing a race.

use std::time::Duration;

/// How many losses in a row are put down to chance.
const FREE_RETRIES: u32 = 2;
/// The longest pause is two to this power, in milliseconds, which are the steps of Tokio's timer.
const LONGEST_PAUSE_POWER: u32 = 4;

/// Random pauses that grow with each loss.
#[derive(Debug)]
pub(super) struct Backoff {
    losses: u32,
}

impl Backoff {
    pub(super) fn new() -> Self {
        Self { losses: 0 }
    }

    /// How long to pause after a loss. `seed` tells the losers apart, so that they spread out.
    ///
    /// The value that the caller knows goes stale during a pause, so the try after one mostly
    /// serves to learn the new value, and the one after that follows at once.
    pub(super) fn after_loss(&mut self, seed: impl FnOnce() -> u64) -> Option<Duration> {
        self.losses = self.losses.saturating_add(1);
        let pauses = (self.losses / FREE_RETRIES).checked_sub(1)?;
        self.losses.is_multiple_of(FREE_RETRIES).then(|| {
            let longest = 1 << pauses.min(LONGEST_PAUSE_POWER);
            Duration::from_millis(fastrand::Rng::with_seed(seed()).u64(1..=longest))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_alternate_with_prompt_retries_and_grow_to_a_bound() {
        let mut longest = [None; 14];
        for seed in 0..200 {
            let mut backoff = Backoff::new();
            for longest in &mut longest {
                *longest = backoff
                    .after_loss(|| seed)
                    .map(|pause| pause.as_millis())
                    .max(*longest);
            }
        }
        let pauses = [1, 2, 4, 8, 16, 16, 16].map(|millis| [None, Some(millis)]);
        assert_eq!(longest, pauses.as_flattened());
    }
}
