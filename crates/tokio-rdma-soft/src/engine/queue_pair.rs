//! A reliable connected queue pair: its states, and how its two halves share them.
#![expect(unsafe_code, reason = "a post lends raw memory to the device")]

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use tokio_rdma_device::{
    AsyncEvent, Completion, PostError, QueuePairSpec, QueueSizes, Result, Segment, SendRequest,
    Status,
};

use super::completion::{Completer, CompletionQueue};
use super::domain::{Domain, Lent};
use super::requester::{self, Requester, Stop};
use super::responder::{self, Responder, Sent};
use super::{Device, Live, Pinned, invalid};
use crate::wire::{Request, Response, Violation};

const MAX_INLINE: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Takes receives only.
    Init,
    Ready,
    /// Flushes whatever is posted, and answers nothing.
    Error,
}

pub(crate) struct QueuePair {
    pub(super) state: State,
    sizes: QueueSizes,
    pub(super) domain: Arc<Domain>,
    pub(super) completer: Completer,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// The halves take turns, so that a long message of one cannot time the other out.
    responder_first: bool,
    raised: Option<AsyncEvent>,
    ruin_reported: bool,
    _live: Live,
}

impl QueuePair {
    /// `waker` asks the carrier for a round, and `serial` tells it from the host's others.
    pub(super) fn new(
        device: &Arc<Device>,
        spec: QueuePairSpec,
        serial: u64,
        waker: Waker,
    ) -> Result<Self> {
        let domain = (spec.domain as Arc<dyn Any + Send + Sync>)
            .downcast::<Domain>()
            .ok();
        let queue = (spec.completions as Arc<dyn Any + Send + Sync>)
            .downcast::<CompletionQueue>()
            .ok();
        let (Some(domain), Some(queue)) = (
            domain.filter(|domain| Arc::ptr_eq(&domain.device, device)),
            queue.filter(|queue| Arc::ptr_eq(&queue.device, device)),
        ) else {
            return Err(invalid(format!(
                "a queue pair on {} needs a domain and a completion queue of that device",
                device.info.name
            )));
        };
        let (sizes, info) = (spec.sizes, &device.info);
        device.within("the send queue's size", sizes.send, info.max_queue_depth)?;
        device.within(
            "the receive queue's size",
            sizes.receive,
            info.max_queue_depth,
        )?;
        device.within("the number of segments", sizes.segments, info.max_segments)?;
        let sizes = QueueSizes {
            inline: sizes.inline.min(MAX_INLINE),
            ..sizes
        };
        let _live = Live::pinned(&device.probe, Pinned::QueuePair(sizes))?;
        Ok(Self {
            state: State::Init,
            sizes,
            domain,
            completer: Completer::join(queue, serial, waker),
            requester: Requester::default(),
            responder: Responder::new(),
            responder_first: true,
            raised: None,
            ruin_reported: false,
            _live,
        })
    }

    pub(crate) fn sizes(&self) -> QueueSizes {
        self.sizes
    }

    /// Whether every request has completed.
    pub(crate) fn is_idle(&self) -> bool {
        self.requester.queue.front().is_none()
    }

    pub(super) fn activate(&mut self, requester: requester::Limits, responder: responder::Limits) {
        self.requester.limits = requester;
        self.responder.limits = responder;
        self.state = State::Ready;
    }

    /// # Safety
    ///
    /// As for the trait's method of this name.
    pub(crate) unsafe fn post_send(
        &mut self,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<(), PostError> {
        let device = &self.domain.device;
        device.probe.posting(requests.len());
        let result = requests
            .iter()
            .enumerate()
            .try_for_each(|(posted, request)| {
                let queue = &mut self.requester.queue;
                match self.state {
                    _ if device.is_removed() => Err(io::Error::from_raw_os_error(libc::EIO)),
                    State::Init => Err(io::Error::from_raw_os_error(libc::EINVAL)),
                    // SAFETY: the caller makes the same promise.
                    _ => unsafe { queue.push(request.clone(), segments, &self.sizes, device) },
                }
                .map_err(|error| PostError { posted, error })
            });
        if self.state == State::Error {
            self.flush();
        }
        result
    }

    /// # Safety
    ///
    /// As for the trait's method of this name.
    pub(crate) unsafe fn post_receive(
        &mut self,
        id: u64,
        segment: Option<Segment>,
    ) -> io::Result<()> {
        if self.domain.device.is_removed() {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if self.responder.slots_taken() >= self.sizes.receive.into() {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        // SAFETY: the caller lends it, and the responder forgets it before it reports the receive.
        let segment = segment.map(|segment| unsafe { Lent::new(segment) });
        self.responder.post(id, segment);
        if self.state == State::Error {
            self.flush();
        }
        Ok(())
    }

    /// Enters the error state.
    pub(super) fn flush(&mut self) {
        self.fail(Status::WR_FLUSH_ERR);
    }

    /// Enters the error state, with `status` for the oldest request.
    fn fail(&mut self, status: Status) {
        self.state = State::Error;
        self.domain.device.settle();
        self.responder.backlog.clear();
        let completer = &mut self.completer;
        self.requester.queue.complete(status, completer);
        while self
            .requester
            .queue
            .complete(Status::WR_FLUSH_ERR, completer)
        {}
        let flushed = Completion {
            status: Status::WR_FLUSH_ERR,
            ..Completion::default()
        };
        while self.responder.complete(flushed, completer) {}
    }

    pub(super) fn serve(&mut self, request: Request<'_>) -> Result<(), Violation> {
        if self.state != State::Ready {
            return Ok(());
        }
        self.responder
            .receive(request, &self.domain, &mut self.completer)
    }

    pub(super) fn answered(&mut self, response: Response<'_>) -> Result<(), Violation> {
        if self.state != State::Ready {
            return Ok(());
        }
        match self
            .requester
            .receive(response, &self.domain, &mut self.completer)
        {
            Ok(()) => {}
            Err(Stop::Failed(status)) => self.fail(status),
            Err(Stop::Violation(violation)) => return Err(violation),
        }
        Ok(())
    }

    pub(super) fn transmit(&mut self, out: &mut Vec<u8>) -> bool {
        (self.responder_first && self.respond(out)) || self.request(out) || self.respond(out)
    }

    fn request(&mut self, out: &mut Vec<u8>) -> bool {
        self.responder_first = true;
        self.state == State::Ready
            && self
                .requester
                .transmit(&self.domain, out)
                .unwrap_or_else(|status| {
                    self.fail(status);
                    false
                })
    }

    fn respond(&mut self, out: &mut Vec<u8>) -> bool {
        if self.state != State::Ready {
            return false;
        }
        match self.responder.transmit(&self.domain, out) {
            Sent::Nothing => return false,
            Sent::Frame => self.responder_first = false,
            Sent::Last(event) => {
                self.raised = event;
                self.flush();
            }
        }
        true
    }

    pub(super) fn expire(&mut self, now: Instant) {
        if self.state == State::Ready
            && let Err(status) = self.requester.expire(now)
        {
            self.fail(status);
        }
    }

    pub(super) fn deadline(&mut self, now: Instant) -> Option<Instant> {
        self.requester.deadline(now)
    }

    /// The async event that has come up since the last call.
    pub(super) fn take_event(&mut self) -> Option<AsyncEvent> {
        if self.raised.is_none() && !self.ruin_reported && self.completer.queue.is_ruined() {
            self.ruin_reported = true;
            self.flush();
            return (!self.domain.device.is_removed()).then_some(AsyncEvent::CQ_ERR);
        }
        self.raised.take()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.domain.device.settle();
    }
}
