//! Tells the child of a `fork` that it cannot use RDMA.
//!
//! The child has none of this crate's threads, and its descriptors and queues are the parent's.
#![expect(unsafe_code, reason = "it calls pthread_atfork")]

use std::io;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio_rdma_device::{Error, ErrorKind, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// From now on, [`check`] fails in every child of this process.
pub fn watch() {
    extern "C" fn in_child() {
        IS_CHILD.store(true, Ordering::Relaxed);
    }

    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handler only stores to an atomic, which is safe in the child of a fork.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

/// Whether this process was forked from one that had opened RDMA. If so it must take no lock of
/// this crate, since a thread that it lacks may hold that lock.
#[inline(always)]
pub fn is_child() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

pub fn check() -> Result<()> {
    if !is_child() {
        return Ok(());
    }
    let message = "this process comes from a fork of one that had already opened RDMA, and the \
                   threads and devices stayed with the parent: fork or daemonise before making \
                   the first `Endpoint`, or `exec` after the fork";
    Err(Error::new(ErrorKind::InvalidInput, message))
}

/// Like [`check`], for the calls that post and poll. A child that made them on an inherited
/// connection would corrupt the parent's queues.
#[inline(always)]
pub fn check_queue() -> io::Result<()> {
    #[cold]
    fn refusal() -> io::Result<()> {
        check().map_err(|forked| io::Error::other(forked.message))
    }
    if is_child() { refusal() } else { Ok(()) }
}
