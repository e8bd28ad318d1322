//! Named objects, the sequencer and the lock on a simulated network, with faults and an exact clock.

#[expect(dead_code, reason = "these tests need only a part of it")]
#[path = "../common/mod.rs"]
mod common;
#[expect(dead_code, reason = "these tests need only a part of it")]
#[path = "../objects/support.rs"]
mod objects;
mod support;

mod callers;
mod chaos;
mod faults;
mod leases;
mod notices;
mod waits;
