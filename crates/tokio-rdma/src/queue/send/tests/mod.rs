//! The send state machine beside a simple [`model`] of it, through seeded steps.

mod model;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use tokio_rdma_device::{Opcode, Remote};

use self::model::{Rig, SHARED};
use super::*;
use crate::queue::{Deferred, Operation};

fn limits(depth: u32, bytes: u32, combine: bool) -> SendLimits {
    let piece = PieceLimits {
        bytes,
        segments: 1,
        read_segments: 1,
    };
    SendLimits {
        depth,
        piece,
        inline: 0,
        combine,
        completes_in_order: true,
        checks_reads: false,
        pipeline_bytes: usize::MAX,
    }
}

#[test]
fn the_state_machine_does_what_a_simple_model_does() {
    let mut ends = BTreeMap::new();
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let (depth, is_bulk) = (rng.choice([1, 2, 5, 8, 40]).unwrap(), seed % 8 == 0);
        let limits = limits(depth, if is_bulk { 1 << 30 } else { 16 }, rng.u8(..4) > 0);
        let mut rig = Rig::new(limits, rng.choice([1, 3, 100]).unwrap(), rng.bool());
        if is_bulk {
            rig.send.limit_bulk();
        }
        let (lanes, submits) = (rng.usize(1..=4), rng.u8(2..12));
        for _ in 0..200 {
            let lane = rng.usize(..lanes);
            match rng.u8(..8 + submits) {
                0 | 1 => rig.post(lane, usize::MAX),
                2 | 3 => rig.complete(rng.bool()),
                4 => rig.deliver(lane),
                5 | 6 if !rig.futures.is_empty() => rig.let_go(rng.usize(..rig.futures.len())),
                7 => rig.lanes[lane].trim(),
                _ => {
                    let count = if rng.u8(..6) == 0 { rng.usize(2..5) } else { 1 };
                    let operations = (0..count).map(|_| rig.random_operation(rng)).collect();
                    rig.submit(lane, operations);
                }
            }
            rig.check(false);
        }
        // The last post fails part of the way, and the queue pair may refuse to be destroyed.
        let destroyed = is_bulk || rng.bool();
        rig.post(
            rig.stalled.first().copied().unwrap_or(SHARED),
            rng.usize(..4),
        );
        rig.fail(destroyed);
        rig.check(!destroyed);
        while !rig.futures.is_empty() {
            rig.let_go(0);
        }
        rig.check(!destroyed);
        for op in &rig.ops {
            *ends.entry(format!("{:?}", op.end)).or_insert(0) += 1;
        }
    }
    assert!(
        ends.len() == 3 && ends.values().all(|&count| count > 500),
        "{ends:?}"
    );
}

#[test]
fn a_crowd_is_posted_and_woken_a_bounded_number_at_a_time() {
    let mut rig = Rig::new(limits(8, 16, true), 8, true);
    let add = Opcode::FetchAdd {
        remote: Remote::default(),
        addend: 1,
    };
    (0..2 * WORK_LIMIT + 1)
        .for_each(|_| rig.submit(SHARED, vec![(Operation::bare(add), Arc::new(()))]));
    let lane = &mut rig.lanes[SHARED];
    for expected in [
        ChainEnd::WorkLimit,
        ChainEnd::WorkLimit,
        ChainEnd::LineIsEmpty,
    ] {
        assert!(lane.may_post());
        assert_eq!(lane.build_chain(&mut rig.send, &mut rig.stats), expected);
    }
    assert!(
        !lane.retire(&mut rig.send, 2, &mut rig.stats, None),
        "no result has come"
    );
    for cell in rig.cells.words() {
        cell.store(0, Ordering::Relaxed);
    }
    assert!(lane.retire(&mut rig.send, 2, &mut rig.stats, None));
    for expected in [WORK_LIMIT, WORK_LIMIT, 1] {
        assert!(!lane.is_idle());
        let mut deferred = Deferred::default();
        lane.deliver(&mut deferred);
        assert_eq!(deferred.wake_count(), expected);
    }
    assert!(lane.is_idle());
}

#[test]
fn adds_to_one_address_under_different_keys_are_not_combined() {
    let mut rig = Rig::new(limits(8, 16, true), 8, true);
    for rkey in [1, 1, 2, 1, 2] {
        let remote = Remote { addr: 8, rkey };
        let add = Operation::bare(Opcode::FetchAdd { remote, addend: 1 });
        rig.submit(SHARED, vec![(add, Arc::new(()))]);
    }
    let lane = &mut rig.lanes[SHARED];
    lane.build_chain(&mut rig.send, &mut rig.stats);
    let add = |rkey, addend| Opcode::FetchAdd {
        remote: Remote { addr: 8, rkey },
        addend,
    };
    let posted = lane.chain().requests.iter().map(|request| request.opcode);
    assert_eq!(Vec::from_iter(posted), [add(1, 3), add(2, 2)]);
}
