//! What the operating system says about this host and process, without the RDMA libraries.

pub mod fork;
pub mod interfaces;
pub mod limits;
pub mod netlink;
