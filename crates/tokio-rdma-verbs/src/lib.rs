//! The device traits of `tokio-rdma` on libibverbs and librdmacm.
use std::sync::Arc;
use tokio_rdma_device::{Error, ErrorKind, Provider, Result};

/// Opens the RDMA devices of this host.
pub fn open() -> Result<Arc<dyn Provider>> {
    Err(Error::new(ErrorKind::LibraryMissing, "this build has no verbs support"))
}
