//! Times as the five-bit codes of InfiniBand.

use std::time::Duration;

pub(super) const LONGEST_ACK_TIMEOUT: Duration = Duration::from_secs(2 * 60 * 60);
pub(super) const LONGEST_RNR_TIMER: Duration = Duration::from_micros(655_360);

pub(super) fn ack_timeout(code: u8) -> Duration {
    Duration::from_nanos(4096 << code)
}

/// The shortest timeout that is at least `wanted`. Never 0, which turns the timer off.
pub(super) fn ack_timeout_code(wanted: Duration) -> u8 {
    (1..31)
        .find(|&code| ack_timeout(code) >= wanted)
        .unwrap_or(31)
}

/// For codes from 1 to 31: 10, 20, 30 and 40 µs, and then steps of a half and a third by turns.
fn rnr_timer(code: u8) -> Duration {
    Duration::from_micros(match code {
        1 => 10,
        _ if code.is_multiple_of(2) => 10 << (code / 2),
        _ => 15 << (code / 2),
    })
}

/// The shortest delay that is at least `wanted`. Code 0 is the longest.
pub(super) fn rnr_timer_code(wanted: Duration) -> u8 {
    (1..=31)
        .find(|&code| rnr_timer(code) >= wanted)
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ack_timeouts_round_up_and_never_switch_the_timer_off() {
        let code = |millis| ack_timeout_code(Duration::from_millis(millis));
        assert_eq!(
            [code(0), code(67), code(68), code(500), code(7_200_000)],
            [1, 14, 15, 17, 31]
        );
    }

    #[test]
    fn rnr_timers_match_the_kernels_table() {
        let table = [
            (0, 1),
            (20, 2),
            (30, 3),
            (41, 5),
            (640, 12),
            (960, 13),
            (491_520, 31),
            (491_521, 0),
        ];
        for (micros, code) in table {
            assert_eq!(
                rnr_timer_code(Duration::from_micros(micros)),
                code,
                "{micros} µs"
            );
        }
    }
}
