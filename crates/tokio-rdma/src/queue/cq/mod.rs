//! Completion queues, and the tasks that poll them.

pub(super) mod driver;
pub(super) mod inbox;
pub(super) mod polling;
pub(super) mod shard;
pub(super) mod shards;
pub(super) mod spin;
mod sweeper;
pub(super) mod wr_id;
