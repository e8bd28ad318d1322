//! How a word's task steps aside when other connections keep winning the race.

use std::time::Duration;

use tokio::time::sleep;

use crate::queue::cq::spin::step_aside;

/// A pause comes after this many losses in a row. The first try after it mostly serves to learn the
/// new value, and the second may still lose to adds that this connection had already posted.
const TRIES: u32 = 4;
/// This many pauses are made of yields, which take about a microsecond each. Tokio's timer has
/// steps of a millisecond, in which a card would have served a thousand tries.
const SHORT_PAUSES: u32 = 8;
/// The longest pause is two to this power, in milliseconds.
const LONGEST_POWER: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Pause {
    Yields(u32),
    Sleep(Duration),
}

/// Random pauses, whose bound doubles each time.
#[derive(Debug)]
pub(super) struct Backoff {
    losses: u32,
    pauses: u32,
    random: fastrand::Rng,
}

impl Backoff {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            losses: 0,
            pauses: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub(super) fn won(&mut self) {
        (self.losses, self.pauses) = (0, 0);
    }

    pub(super) fn lost(&mut self) {
        self.losses += 1;
    }

    pub(super) fn pause_is_due(&self) -> bool {
        self.losses >= TRIES
    }

    pub(super) async fn pause(&mut self, is_parallel: bool) {
        match self.next_pause() {
            Pause::Sleep(duration) => sleep(duration).await,
            Pause::Yields(count) => {
                for _ in 0..count {
                    step_aside(is_parallel).await;
                }
            }
        }
    }

    fn next_pause(&mut self) -> Pause {
        let earlier = self.pauses;
        (self.losses, self.pauses) = (0, earlier.saturating_add(1));
        match earlier.checked_sub(SHORT_PAUSES) {
            None => Pause::Yields(self.random.u32(1..=4 << earlier)),
            Some(power) => {
                let longest = 1 << power.min(LONGEST_POWER);
                Pause::Sleep(Duration::from_millis(self.random.u64(1..=longest)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_from_a_few_yields_to_a_bounded_sleep_and_start_afresh_after_a_win() {
        let mut longest = [Pause::Yields(0); 14];
        for seed in 0..5000 {
            let mut backoff = Backoff::new(seed);
            for longest in &mut longest {
                for _ in 0..TRIES {
                    assert!(!backoff.pause_is_due());
                    backoff.lost();
                }
                assert!(backoff.pause_is_due());
                *longest = backoff.next_pause().max(*longest);
            }
            backoff.won();
            assert!(backoff.next_pause() <= Pause::Yields(4));
        }
        let yields = [4, 8, 16, 32, 64, 128, 256, 512].map(Pause::Yields);
        let sleeps = [1, 2, 4, 8, 16, 16].map(|ms| Pause::Sleep(Duration::from_millis(ms)));
        assert_eq!(longest[..], [&yields[..], &sleeps].concat());
    }
}
