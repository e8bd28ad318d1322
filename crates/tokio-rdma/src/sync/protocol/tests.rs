use super::*;

const WRAP: u64 = 1 << 44;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn waiter(ticket: u64) -> Waiter {
    Waiter::new(ticket, Lease::new(UNIT).unwrap())
}

fn takes_over(step: Step, seen: Turn) -> bool {
    matches!(step, Step::Claim { from, .. } if from == seen)
}

fn pause(step: Step) -> Duration {
    match step {
        Step::Claim { pause, .. } => pause,
        Step::PassedOver => panic!("passed over"),
    }
}

#[test]
fn the_words_are_fixed() {
    assert_eq!(free_lock(0x1234), [0x1234, 0x1_2340_0000]);
    assert_eq!(Turn::of(WRAP + 3).next_beat(), Turn(0x30_0001));
    assert_eq!(Turn(0x3f_ffff).next_beat(), Turn(0x30_0000));
    assert_eq!(Turn(u64::MAX).next_beat(), Turn::of(WRAP - 1));
    let units = [100, 101, 10_000, 3_600_000].map(|millis| Lease::new(ms(millis)).unwrap().units());
    assert_eq!(units, [1, 2, 100, 36_000]);
}

#[test]
fn nothing_is_remembered_for_as_long_as_it_takes_to_wrap() {
    let fastest_beat = Lease::new(UNIT).unwrap().renewal_interval();
    assert!(BEAT_MEMORY < fastest_beat * (1 << BEAT_BITS));
    let units_a_second = 2_000_000 * Lease::new(LONGEST_LEASE).unwrap().units();
    assert!(TICKET_MEMORY.as_secs() * units_a_second < HORIZON);
}

#[test]
fn tickets_compare_across_the_wrap() {
    for served in [0, WRAP - 2, WRAP, TOKEN_LIMIT - 2] {
        let turn = Turn::of(served).next_beat();
        assert!(turn.serves(served));
        assert_eq!(turn.distance_to(served + 5), Some(5));
        assert_eq!(
            waiter(served).step(Turn::of(served + 5), Instant::now()),
            Step::PassedOver
        );
    }
}

#[test]
fn a_takeover_waits_for_all_leases_ahead_and_a_beat_starts_it_afresh() {
    let (start, turn) = (Instant::now(), Turn::of(WRAP - 6));
    let mut waiter = waiter(WRAP + 10);
    let mut looks = |turn, millis| takes_over(waiter.step(turn, start + ms(millis)), turn);
    assert!(!looks(turn, 0) && !looks(turn, 1699) && looks(turn, 1700));
    let turn = turn.next_beat();
    assert!(!looks(turn, 1701) && !looks(turn, 3400));
    // The beat may have come round meanwhile.
    assert!(!looks(turn, 3400 + BEAT_MEMORY.as_millis() as u64));
}

#[test]
fn try_lock_skips_only_tickets_that_it_has_watched() {
    let (start, turn, mut vigil) = (Instant::now(), Turn::of(10), None);
    let mut look = |next, millis| Prospect::of(next, turn, &mut vigil, start + ms(millis));
    assert_eq!(look(10, 0), Prospect::Free);
    assert_eq!(look(9, 0), Prospect::Taken);
    assert_eq!(look(26, 5000), Prospect::Taken);
    assert_eq!(look(30, 6699), Prospect::Taken);
    assert_eq!(look(30, 6700), Prospect::DeadUpTo(26));
}

#[test]
fn only_the_head_of_a_moving_queue_looks_promptly() {
    let start = Instant::now();
    let (mut head, mut tail) = (waiter(11), waiter(60));
    for served in 0..=10 {
        let (turn, now) = (
            Turn::of(served),
            start + Duration::from_micros(100 * served),
        );
        let pauses = (pause(head.step(turn, now)), pause(tail.step(turn, now)));
        assert_eq!(pauses.0, Duration::ZERO);
        assert!(served == 0 || pauses.1 >= ms(1), "{pauses:?}");
    }
    let prompt = (0..1000).filter(|_| pause(head.step(Turn::of(10), start + ms(1))).is_zero());
    assert!(prompt.count() < PROMPT_LOOKS as usize);
    assert_eq!(
        pause(head.step(Turn::of(10), start + ms(100))),
        LONGEST_PAUSE
    );
}
