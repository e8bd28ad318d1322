//! Completion queues, and the tasks that poll them.

pub(super) mod driver;
pub(super) mod shard;
pub(super) mod shards;
pub(super) mod wr_id;
