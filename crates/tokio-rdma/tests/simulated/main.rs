//! The public API on the test kit, with a paused clock: every time here is virtual and exact.

#[path = "../common/mod.rs"]
mod common;
mod support;

mod deadlines;
mod events;
mod failures;
mod fault_runs;
mod handles;
mod history;
mod memory;
mod ordering;
mod posting;
mod profiles;
mod protection;
