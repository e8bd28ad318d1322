//! Named objects, the sequencer and the lock: on the fabric that `TOKIO_RDMA_FABRIC` names, or else
//! the software device, and with the feature `testing` on a simulated network with faults.

#[expect(dead_code, reason = "these tests need only a part of it")]
#[path = "../common/mod.rs"]
mod common;
mod support;

mod allocations;
#[cfg(feature = "testing")]
mod chaos;
#[cfg(feature = "testing")]
mod faults;
#[cfg(feature = "testing")]
mod leases;
mod mutex;
mod names;
mod reconnect;
mod sequencer;
mod strangers;
mod withdrawal;
