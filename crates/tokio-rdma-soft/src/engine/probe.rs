//! Where the test kit watches the engine and makes it misbehave.

use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use tokio_rdma_device::{Access, Depths, Remote, SendRequest, Status};

/// The defaults leave the engine alone.
pub(crate) trait Probe: Debug + Send + Sync {
    fn created(&self, _object: Object) {}

    fn released(&self, _object: Object) {}

    /// Memory has been registered, and this is how a peer would name it.
    fn registered(&self, _start: Remote) {}

    /// A chain of this many requests is being posted.
    fn posting(&self, _len: usize) {}

    /// Sees a request that is about to be queued. It may change it, fail the post, or name the
    /// status with which the request is to fail.
    fn admit(&self, _request: &mut SendRequest) -> io::Result<Option<Status>> {
        Ok(None)
    }

    /// This many READs and atomics are posted on one queue pair, and not yet complete.
    fn fetches_queued(&self, _count: u32) {}

    /// The depths to accept with.
    fn grant(&self, depths: Depths) -> Depths {
        depths
    }

    /// The access flags of a queue pair.
    fn rights(&self, rights: Access) -> Access {
        rights
    }
}

impl Probe for () {}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Object {
    Id,
    QueuePair,
    CompletionQueue,
    Domain,
    Registration,
}

/// Counts an object as alive until it is dropped.
#[derive(Debug)]
pub(crate) struct Live(Arc<dyn Probe>, Object);

impl Live {
    pub(crate) fn new(probe: &Arc<dyn Probe>, object: Object) -> Self {
        probe.created(object);
        Self(Arc::clone(probe), object)
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        self.0.released(self.1);
    }
}
