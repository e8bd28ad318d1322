//! Named objects, the sequencer and the lock: on the fabric that `TOKIO_RDMA_FABRIC` names, or else
//! the software device.

#[path = "../common/allocator.rs"]
mod allocator;
#[expect(dead_code, reason = "these tests need only a part of it")]
#[path = "../common/mod.rs"]
mod common;
mod support;

mod allocations;
mod mutex;
mod names;
mod reconnect;
mod sequencer;
mod strangers;
mod withdrawal;
