//! The values that pass through the connection manager.

use std::sync::Arc;

use crate::CmId;

/// Takes the events of one id, in order, on any thread. It must not block.
pub type EventSink = Arc<dyn Fn(CmEvent) + Send + Sync>;

/// How many READs and atomics may be outstanding, as seen from one end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depths {
    /// How many this end starts.
    pub initiator_depth: u8,
    /// How many this end serves.
    pub responder_resources: u8,
}

/// What the peer said in its request or reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Greeting {
    /// Already in the reader's view: `initiator_depth` is the peer's `responder_resources`.
    pub depths: Depths,
    /// As received, padding included.
    pub private_data: Vec<u8>,
}

/// `rdma_conn_param`, and the one attribute that the connection manager sets badly.
#[derive(Clone, Debug, Default)]
pub struct ConnectParams {
    /// Literal numbers, at most the device's limits.
    pub depths: Depths,
    /// At most the transport's limit.
    pub private_data: Vec<u8>,
    /// 0 to 7. The connector's value holds for both queue pairs.
    pub retry_count: u8,
    /// Governs the *peer's* SENDs to this end; 7 is endless.
    pub rnr_retry_count: u8,
    /// The `min_rnr_timer` code, which the device applies as soon as the queue pair can send.
    pub rnr_timer: u8,
}

/// The options of an id that shape its path.
#[derive(Clone, Copy, Debug)]
pub struct PathParams {
    /// `n` stands for 4.096 µs × 2ⁿ; 1 to 31.
    pub ack_timeout: u8,
    /// The IP type of service, if not the system's default.
    pub type_of_service: Option<u8>,
}

/// An event of one id, copied and already acknowledged.
///
/// A negative `status` is an errno, and a positive one is an InfiniBand reject reason.
#[derive(Debug)]
#[expect(missing_docs, reason = "these are the events of rdma_get_cm_event(3)")]
pub enum CmEvent {
    AddrResolved,
    AddrError {
        status: i32,
    },
    RouteResolved,
    RouteError {
        status: i32,
    },
    /// `id` is new, knows its device and addresses, and has no sink yet. Dropping it rejects.
    ConnectRequest {
        id: Arc<dyn CmId>,
        greeting: Greeting,
    },
    ConnectError {
        status: i32,
    },
    Unreachable {
        status: i32,
    },
    Rejected {
        status: i32,
        private_data: Vec<u8>,
    },
    /// The greeting means something on the active side only.
    Established {
        greeting: Greeting,
    },
    /// The local queue pair is not flushed until [`CmId::disconnect`] is called.
    Disconnected {
        status: i32,
    },
    DeviceRemoval,
    AddrChange,
    TimewaitExit,
    /// An async event of this id's queue pair, completion queue, port or device.
    Async(AsyncEvent),
    /// Any other `rdma_cm_event_type`.
    Other {
        code: u32,
        status: i32,
    },
}

/// `ibv_event_type`, which stays a number because the C enum grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent(pub u32);

#[expect(
    missing_docs,
    reason = "these are the events of ibv_get_async_event(3)"
)]
impl AsyncEvent {
    pub const CQ_ERR: Self = Self(0);
    pub const QP_FATAL: Self = Self(1);
    pub const QP_REQ_ERR: Self = Self(2);
    pub const QP_ACCESS_ERR: Self = Self(3);
    pub const COMM_EST: Self = Self(4);
    pub const DEVICE_FATAL: Self = Self(8);
    pub const PORT_ACTIVE: Self = Self(9);
    pub const PORT_ERR: Self = Self(10);
    pub const GID_CHANGE: Self = Self(18);
}
