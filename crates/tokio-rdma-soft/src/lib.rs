//! An RDMA device in software, for [`tokio-rdma`](https://docs.rs/tokio-rdma).

use std::sync::Arc;

use tokio_rdma_device::{Error, ErrorKind, Provider, Result};

/// The software device, which carries its traffic over TCP.
pub fn open() -> Result<Arc<dyn Provider>> {
    Err(Error::new(ErrorKind::NoDevice, "this build has no software device"))
}
