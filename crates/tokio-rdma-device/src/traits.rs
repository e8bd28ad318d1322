//! The objects of a device. The crate's documentation has the rules that they share.
#![expect(unsafe_code, reason = "a post lends raw memory to the device")]

use std::any::Any;
use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use crate::{
    Access, Completion, ConnectParams, Depths, DeviceInfo, EventSink, Memory, PathParams, Pending,
    PortInfo, PostError, QueueSizes, Result, Segment, SendRequest, Watcher,
};

/// The devices of one host, and their connection manager.
pub trait Provider: Debug + Send + Sync {
    /// The devices that the host has now, which may be none. It does not block.
    fn devices(&self) -> Vec<Arc<dyn Device>>;

    /// Tells `watcher` whenever a device has come or gone, or a port's state or addresses have
    /// changed.
    fn on_change(&self, _watcher: Weak<dyn Watcher>) {}

    /// Why no device has an active port with an address, and the cure, if the provider can tell.
    fn why_no_address(&self) -> Option<String> {
        None
    }

    /// Whether a loopback address means this host alone. To the kernel's connection manager it is
    /// a wildcard.
    fn has_loopback(&self) -> bool;

    /// `rdma_create_id`, in the TCP port space.
    fn create_id(&self, sink: EventSink) -> Pending<Arc<dyn CmId>>;
}

/// `ibv_device`. Holding one does not keep the device open, but objects made from it do.
pub trait Device: Debug + Send + Sync {
    /// Its identity and limits.
    fn info(&self) -> &DeviceInfo;

    /// Its ports as they are now. It does not block.
    fn ports(&self) -> Vec<PortInfo> {
        self.info().ports.clone()
    }

    /// Whether it has been removed or has failed, which is final. A card that comes back is a new
    /// device, with another [`DeviceInfo::id`].
    fn is_removed(&self) -> bool {
        false
    }

    /// Tells `watcher` once, when [`is_removed`](Self::is_removed) has become true. If it already
    /// is, that may happen inside this call.
    fn on_removal(&self, _watcher: Weak<dyn Watcher>) {}

    /// How many bytes the process may lock in all, if there is a limit and it holds for this device.
    fn locked_memory_limit(&self) -> Option<usize> {
        None
    }

    /// `ibv_alloc_pd`.
    fn create_domain(&self) -> Pending<Arc<dyn ProtectionDomain>>;

    /// `ibv_create_cq`, for at least `capacity` entries. The caller is inside a Tokio runtime,
    /// which is the one that will wait for notifications.
    fn create_completion_queue(
        &self,
        capacity: u32,
        vector: u32,
    ) -> Pending<Arc<dyn CompletionQueue>>;
}

/// `ibv_pd`.
pub trait ProtectionDomain: Any + Debug + Send + Sync {
    /// `ibv_reg_mr`, for all of `memory`, which the device holds until it is deregistered. A large
    /// registration delays no handshake or teardown.
    fn register(&self, memory: Arc<Memory>, access: Access) -> Pending<Box<dyn Registration>>;

    /// `ibv_create_srq`, for at least `capacity` receives of one segment.
    fn create_shared_queue(&self, capacity: u32) -> Pending<Arc<dyn SharedQueue>>;
}

/// `ibv_srq`: receives that go to whichever of its queue pairs has the next message.
///
/// Each completes where that queue pair's requests do. If the queue pair is destroyed in the middle
/// of the message, the receive may never complete.
pub trait SharedQueue: Any + Debug + Send + Sync {
    /// `ibv_post_srq_recv`, for one receive.
    ///
    /// # Safety
    ///
    /// The segment must stay allocated and be left alone until its completion is polled, or every
    /// queue pair that uses this queue is [destroyed](QueuePair::destroy).
    unsafe fn post(&self, id: u64, segment: Segment) -> io::Result<()>;
}

/// `ibv_mr`. Dropping it deregisters too.
pub trait Registration: Debug + Send + Sync {
    /// The key for local segments.
    fn lkey(&self) -> u32;

    /// The key for peers.
    fn rkey(&self) -> u32;

    /// The address of the first byte, for peers: [`Memory::iova`], unless the driver ignores that.
    fn iova(&self) -> u64;

    /// `ibv_dereg_mr`. Once it has succeeded, nothing touches the memory through this
    /// registration. If it fails, the device calls [`Memory::leak`].
    fn deregister(self: Box<Self>) -> Pending<()>;
}

/// `ibv_cq` and its completion channel.
pub trait CompletionQueue: Any + Debug + Send + Sync {
    /// `ibv_poll_cq`: fills the start of `completions` and says how many it filled. Fewer than
    /// all means that the queue was empty. Callers never poll one queue at the same time.
    fn poll(&self, completions: &mut [Completion]) -> io::Result<usize>;

    /// `ibv_req_notify_cq`: asks for one notification, for an entry that is added after this call.
    fn arm(&self) -> io::Result<()>;

    /// Takes the notification if it has come, or else wakes the last caller when it does.
    fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;
}

/// What a queue pair is made from. All objects belong to the id's device.
#[derive(Debug)]
pub struct QueuePairSpec {
    /// The domain whose registrations it, and its peer, can use.
    pub domain: Arc<dyn ProtectionDomain>,
    /// Takes the completions of both its queues.
    pub completions: Arc<dyn CompletionQueue>,
    /// Where it takes its receives, in place of a queue of its own. It is of the same domain.
    pub shared: Option<Arc<dyn SharedQueue>>,
    /// The least sizes, but for the two that are wishes.
    pub sizes: QueueSizes,
}

/// `rdma_cm_id`. Dropping it rejects a request or disconnects, as destroying one does.
#[expect(
    missing_docs,
    reason = "the undocumented calls are exactly those of rdma_cm(7)"
)]
pub trait CmId: Debug + Send + Sync {
    /// Says where events go from now on.
    fn set_sink(&self, sink: EventSink);

    /// Its device, known once a call or an event has tied it to one.
    fn device(&self) -> Option<Arc<dyn Device>>;
    /// Its own address, known once it is bound or resolved, and at the latest when established.
    fn local_addr(&self) -> Option<SocketAddr>;
    /// The peer's address, known once it is resolved or came with a request.
    fn peer_addr(&self) -> Option<SocketAddr>;

    /// For an accepted id that is established, the depths that its request should have had, on a
    /// device that does not know them any sooner.
    fn corrected_depths(&self) -> Option<Depths> {
        None
    }

    /// `rdma_set_option`, to be called before resolving the route, or before accepting.
    fn set_path(&self, path: PathParams) -> Pending<()>;
    /// Binds so that a restarted listener can take its port again at once.
    fn bind(&self, addr: SocketAddr) -> Pending<()>;
    /// Listens with the largest backlog. The sink bounds what it keeps.
    fn listen(&self) -> Pending<()>;
    fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> Pending<()>;
    fn resolve_route(&self, timeout: Duration) -> Pending<()>;
    /// A reliable connected queue pair, which `connect` and `accept` need.
    fn create_queue_pair(&self, spec: QueuePairSpec) -> Pending<Box<dyn QueuePair>>;
    fn connect(&self, params: ConnectParams) -> Pending<()>;
    fn accept(&self, params: ConnectParams) -> Pending<()>;
    fn reject(&self, private_data: Vec<u8>) -> Pending<()>;
    /// Moves the queue pair to the error state, and tells or answers the peer.
    fn disconnect(&self) -> Pending<()>;
}

/// Learns whether a queue pair was destroyed. On success the device has let go of all posted memory.
pub type Destroyed = Box<dyn FnOnce(Result<()>) + Send>;

/// `ibv_qp`. Dropping it destroys it too, but does not say when.
pub trait QueuePair: Debug + Send {
    /// `qp_num`, which no other queue pair of the device has while this one exists.
    fn number(&self) -> u32;

    /// The sizes that were granted.
    fn sizes(&self) -> QueueSizes;

    /// Whether its port is down, or was within the last few seconds. That ends no connection by
    /// itself, but it explains one that fails.
    fn port_was_down(&self) -> bool {
        false
    }

    /// `ibv_post_send`, for one chain. It does not allocate once warm.
    ///
    /// # Safety
    ///
    /// Each segment that a request names must stay allocated, and must be left alone if the
    /// request writes it or unchanged if the request reads it, until a completion of that request
    /// or of a later one is polled, or the queue pair is [destroyed](Self::destroy).
    ///
    /// A chain that starts with an atomic must fit into the send queue. On mlx5 it could otherwise
    /// overwrite a request that is in flight.
    unsafe fn post_send(
        &mut self,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<(), PostError>;

    /// `ibv_post_recv`, for one receive, which without a segment takes only empty messages.
    ///
    /// # Safety
    ///
    /// The segment must stay allocated and be left alone until its completion is polled, or the
    /// queue pair is [destroyed](Self::destroy).
    unsafe fn post_receive(&mut self, id: u64, segment: Option<Segment>) -> io::Result<()>;

    /// `rdma_destroy_qp`, which flushes nothing and may leave completions in the queue. `done` is
    /// always called, inside this call or on a thread of the device's own.
    fn destroy(self: Box<Self>, done: Destroyed);
}
