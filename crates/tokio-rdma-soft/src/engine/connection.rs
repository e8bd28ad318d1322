//! One id of the connection manager with its queue pair, as a carrier drives them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use tokio_rdma_device::{CmEvent, Greeting, PathParams, QueuePairSpec, QueueSizes, Result};

use super::queue_pair::QueuePair;
use super::{Device, invalid};
use crate::wire::{ConnParam, Control, Frame, Violation};

/// How long a peer's device may take for a step that does not involve its program.
pub(crate) const STALL_LIMIT: Duration = Duration::from_secs(5);
/// How long a peer's program may take to answer, which is about what the kernel allows.
const ANSWER_LIMIT: Duration = Duration::from_secs(64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Idle,
    Bound,
    Listening,
    AddrResolved,
    RouteResolved,
    /// Waits for the peer to accept.
    Connecting,
    /// Has a stream or a simulated link, and waits for the peer's request.
    Incoming,
    /// Waits for this end to accept.
    Requested,
    /// Waits for the peer to confirm.
    Accepted,
    Established,
    /// Waits for the peer to disconnect too.
    Disconnecting,
    /// Waits for this end to disconnect too.
    Disconnected,
    Closed,
}

#[derive(Default)]
pub(crate) struct Connection {
    pub(super) phase: Phase,
    pub(crate) device: Option<Arc<Device>>,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) path: Option<PathParams>,
    pub(crate) queue_pair: Option<QueuePair>,
    /// Only a simulated port can go down.
    pub(crate) port_is_down: bool,
    pub(crate) events: VecDeque<CmEvent>,
    /// The connect request that has arrived, kept until the carrier takes it to a listener.
    pub(crate) request: Option<Greeting>,
    /// What the active side asked for.
    pub(super) asked: ConnParam,
    pub(super) rnr_timer: u8,
    /// Encoded control frames. There are three at most in a connection's life.
    outbox: VecDeque<Vec<u8>>,
    timer: Option<Instant>,
}

impl Connection {
    /// The passive end of a new link.
    pub(crate) fn incoming(device: Arc<Device>, local: SocketAddr, peer: SocketAddr) -> Self {
        Self {
            phase: Phase::Incoming,
            device: Some(device),
            local: Some(local),
            peer: Some(peer),
            ..Self::default()
        }
    }

    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }

    pub(crate) fn enter(&mut self, phase: Phase) {
        (self.phase, self.timer) = (phase, None);
    }

    /// Refuses a call that comes out of turn, or after the device has gone.
    pub(crate) fn require(&self, call: &str, phases: &[Phase]) -> Result<()> {
        self.device.as_deref().map(Device::present).transpose()?;
        if phases.contains(&self.phase) {
            return Ok(());
        }
        Err(invalid(format!(
            "cannot {call} on an id in the state {:?}",
            self.phase
        )))
    }

    pub(crate) fn create_queue_pair(
        &mut self,
        spec: QueuePairSpec,
        serial: u64,
        waker: Waker,
    ) -> Result<QueueSizes> {
        let (Some(device), None) = (&self.device, &self.queue_pair) else {
            return Err(invalid(
                "a queue pair needs an id that has a device and no queue pair yet",
            ));
        };
        let queue_pair = QueuePair::new(&device.present()?, spec, serial, waker)?;
        Ok(self.queue_pair.insert(queue_pair).sizes())
    }

    pub(super) fn send(&mut self, control: Control<'_>) {
        let mut frame = Vec::new();
        Frame::Control(control).encode(&mut frame);
        self.outbox.push_back(frame);
    }

    pub(crate) fn receive(&mut self, frame: Frame<'_>) -> Result<(), Violation> {
        let connected = matches!(
            self.phase,
            Phase::Established | Phase::Disconnecting | Phase::Disconnected
        );
        match (frame, &mut self.queue_pair) {
            _ if self.phase == Phase::Closed => Ok(()),
            (Frame::Control(control), _) => self.control(control),
            _ if !connected => Err(Violation::Unexpected("data before the handshake was over")),
            (Frame::Request(request), Some(queue_pair)) => queue_pair.serve(request),
            (Frame::Response(response), Some(queue_pair)) => queue_pair.answered(response),
            (_, None) => Ok(()),
        }
    }

    /// Appends one frame, if there is one to send.
    pub(crate) fn transmit(&mut self, out: &mut Vec<u8>) -> bool {
        if let Some(frame) = self.outbox.pop_front() {
            out.extend(frame);
            return true;
        }
        self.queue_pair
            .as_mut()
            .is_some_and(|queue_pair| queue_pair.transmit(out))
    }

    /// Acts on the deadlines that have passed.
    pub(crate) fn expire(&mut self, now: Instant) {
        if let Some(queue_pair) = &mut self.queue_pair {
            queue_pair.expire(now);
        }
        if self.timer.is_some_and(|timer| timer <= now) {
            let peer = self.peer.map(tracing::field::display);
            tracing::warn!(peer, state = ?self.phase, "closing a connection: the peer stalled");
            self.abort(libc::ETIMEDOUT);
        }
    }

    /// Ends a round: gathers the async events, starts the timers, and says when the first runs out.
    pub(crate) fn deadline(&mut self, now: Instant) -> Option<Instant> {
        let request = self.queue_pair.as_mut().and_then(|queue_pair| {
            while let Some(event) = queue_pair.take_event() {
                self.events.push_back(CmEvent::Async(event));
            }
            queue_pair.deadline(now)
        });
        let limit = match self.phase {
            Phase::Incoming | Phase::Accepted => STALL_LIMIT,
            Phase::Connecting | Phase::Disconnecting => ANSWER_LIMIT,
            _ => return request,
        };
        let handshake = *self.timer.get_or_insert(now + limit);
        Some(request.map_or(handshake, |request| request.min(handshake)))
    }

    /// How long the peer may be silent in the middle of a frame.
    pub(crate) fn stall_limit(&self) -> Duration {
        self.queue_pair.as_ref().map_or(STALL_LIMIT, |queue_pair| {
            let limits = queue_pair.requester.limits;
            STALL_LIMIT.max(limits.ack_timeout * (u32::from(limits.retry_count) + 1))
        })
    }

    /// The action to wake, once no lock is held, because completions have come.
    pub(crate) fn take_poller(&mut self) -> Option<Waker> {
        self.queue_pair.as_mut()?.producer.poller.take()
    }
}
