//! The device traits of [`tokio-rdma`](https://docs.rs/tokio-rdma) on libibverbs and librdmacm.
//!
//! **This crate is internal.** Any release may change it; depend on `tokio-rdma` instead.
//!
//! The libraries are opened at run time, so a build needs no headers or C compiler. The feature
//! `rdma-sys` links them at build time instead.
//!
//! # Where calls run
//!
//! | Call | Runs on |
//! |---|---|
//! | Post, poll, arm | the caller's thread, straight through `context->ops` |
//! | Completion events | one task per device, runtime and completion vector |
//! | Registration of large memory | the thread `rdma-memory` |
//! | Everything else, CM and async events included | the thread `rdma-control` |
//!
//! The two threads start at the first [`open`] and sleep when idle. Neither they nor the
//! descriptors grow with connections.
//!
//! # Limits
//!
//! - librdmacm shares its device contexts across the process, and this crate reads their async
//!   events. Other code in the process that reads them too sees only some.
//! - A child of `fork` has neither thread, so it must `exec` before it uses RDMA.
//! - On iWARP the kernel disconnects an id only once its connect has ended. Giving up on a host that
//!   does not answer holds up `rdma-control` until then.
//! - Soft-iWARP connects, and ibacm resolves routes, inside calls on `rdma-control`. A slow answer
//!   there holds up the set-up and teardown of other connections.
//! - Queues are used from several threads, so `MLX5_SINGLE_THREADED` must not be set.

use std::sync::Arc;

use tokio_rdma_device::{Provider, Result};

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod linux;

/// Opens the RDMA devices of this host, with their ports and addresses as they are now.
///
/// It blocks while it loads the libraries and queries the devices. A failure is not remembered.
///
/// # Errors
///
/// `LibraryMissing`, `NoDevice` or `PermissionDenied`, each with the commands that cure it.
pub fn open() -> Result<Arc<dyn Provider>> {
    #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
    return linux::open();
    #[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
    Err(tokio_rdma_device::Error::new(
        tokio_rdma_device::ErrorKind::LibraryMissing,
        "libibverbs and librdmacm are supported on 64-bit Linux only: use the software device",
    ))
}
