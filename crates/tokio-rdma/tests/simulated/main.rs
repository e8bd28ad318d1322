//! The public API on the test kit, with a paused clock: every time here is virtual and exact.

#[path = "../common/mod.rs"]
mod common;
mod support;

mod callers;
mod cards;
mod deadlines;
mod events;
mod failures;
mod fault_runs;
mod handles;
mod history;
mod hosts;
mod memory;
mod ordering;
mod posting;
mod profiles;
mod protection;
