//! The rig for tests of the device traits: connections, registered memory and work requests.

mod buffer;
mod end;
mod id;
mod rig;
mod work;

use std::time::Duration;

pub use buffer::{Buffer, pattern};
pub use end::{End, SIZES};
pub use id::Id;
pub use rig::{Pair, Rig, depths, padded, params};
pub use work::Work;

/// How long something is watched for not happening.
pub const QUIET: Duration = Duration::from_millis(150);
