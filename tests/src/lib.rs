//! What the tests of whole programs share.

mod examples;
mod process;

pub use examples::{assert_each_once, example, priors};
pub use process::{Ended, PATIENCE, Process, command};
