//! What this repository's tests and benchmarks share.
//!
//! It depends on none of the project's crates, so that the tests of each of them can use it.

mod allocator;
mod deadline;
mod examples;
mod process;
mod settings;

pub use allocator::{Counting, allocations, heap_bytes};
pub use deadline::{DEADLINE, PATIENCE, within};
pub use examples::{assert_each_once, example, priors};
pub use process::{Ended, Process, command, exit_with_parent, rerun};
pub use settings::{fabric, seeds};
