//! The rig, on each carrier of the software device.

use test_support::device::Rig;
use tokio_rdma_soft::sim::Host;

pub fn over_tcp() -> Rig {
    Rig::on_one_host(tokio_rdma_soft::open().unwrap())
}

pub fn in_memory(client: &Host, server: &Host) -> Rig {
    Rig::between(client.provider(), server.provider())
}
