//! The settings of one connection.

mod codes;

use std::net::IpAddr;
use std::time::Duration;

use tokio_rdma_device::{ConnectParams, Depths, PathParams};

use crate::{Domain, Error, Result, SharedRegion};

/// The most slots in a send or a receive queue.
const MAX_QUEUE_DEPTH: u32 = 16_384;

/// The settings of one connection. The defaults make atomics, READ and WRITE work both ways.
///
/// Give them to [`Builder::options`](crate::Builder::options) for all of an endpoint's connections,
/// or to [`Endpoint::connect_with`](crate::Endpoint::connect_with) or
/// [`Request::accept_with`](crate::Request::accept_with) for one. They are checked there.
///
/// ```
/// use std::time::Duration;
///
/// let options = tokio_rdma::Options::new()
///     .min_initiator_depth(4)
///     .receive_pool(64, 4096)
///     .connect_timeout(Duration::from_secs(2));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) initiator_depth: Option<u8>,
    pub(crate) responder_resources: Option<u8>,
    pub(crate) minimum: Depths,
    pub(crate) send_queue_depth: u32,
    pub(crate) combine: bool,
    pub(crate) receives: Receives,
    pub(crate) private_data: Vec<u8>,
    pub(crate) offer: Option<SharedRegion>,
    pub(crate) domain: Option<Domain>,
    pub(crate) source: Option<IpAddr>,
    pub(crate) connect_timeout: Duration,
    pub(crate) accept_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) send_timeout: Duration,
    pub(crate) keep_alive: Option<Duration>,
    pub(crate) retry_count: u8,
    rnr_retry_count: Option<u8>,
    ack_timeout: Duration,
    rnr_timer: Duration,
    type_of_service: Option<u8>,
}

/// Who posts receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Receives {
    Off,
    Pool { count: u32, size: usize },
    Slots(u32),
}

impl Receives {
    pub(crate) fn depth(self) -> u32 {
        match self {
            Self::Off => 0,
            Self::Pool { count, .. } | Self::Slots(count) => count,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            initiator_depth: None,
            responder_resources: None,
            minimum: Depths::default(),
            send_queue_depth: 128,
            combine: true,
            receives: Receives::Off,
            private_data: Vec::new(),
            offer: None,
            domain: None,
            source: None,
            connect_timeout: Duration::from_secs(10),
            accept_timeout: Duration::from_secs(10),
            close_timeout: Duration::from_secs(10),
            send_timeout: Duration::from_secs(60),
            keep_alive: Some(Duration::from_secs(2)),
            retry_count: 6,
            rnr_retry_count: None,
            ack_timeout: Duration::from_millis(500),
            rnr_timer: Duration::from_micros(640),
            type_of_service: None,
        }
    }

    /// The most READs and atomics that this end wishes to have in flight. More wait their turn.
    ///
    /// The default is the device's limit, rounded down to a power of two.
    pub fn initiator_depth(self, depth: u8) -> Self {
        Self {
            initiator_depth: Some(depth),
            ..self
        }
    }

    /// The most READs and atomics of the peer that this end wishes to serve at once.
    ///
    /// The default is the device's limit, rounded down to a power of two.
    pub fn responder_resources(self, resources: u8) -> Self {
        Self {
            responder_resources: Some(resources),
            ..self
        }
    }

    /// Fails the handshake unless at least this `initiator_depth` is agreed. The default is 0.
    pub fn min_initiator_depth(mut self, depth: u8) -> Self {
        self.minimum.initiator_depth = depth;
        self
    }

    /// Fails the handshake unless at least these `responder_resources` are agreed. The default is 0.
    pub fn min_responder_resources(mut self, resources: u8) -> Self {
        self.minimum.responder_resources = resources;
        self
    }

    /// How many requests the device holds at once, from 1 to 16,384, or the device's limit if that
    /// is lower. Further operations wait, first come first served. The default is 128.
    pub fn send_queue_depth(self, depth: u32) -> Self {
        Self {
            send_queue_depth: depth,
            ..self
        }
    }

    /// Whether adds to one word that wait together leave as one request. The default is true.
    ///
    /// Each caller still gets a prior value of its own, and a lone add never waits for company.
    pub fn combine(self, combine: bool) -> Self {
        Self { combine, ..self }
    }

    /// Turns receiving on, with `count` buffers (1 to 16,384) for messages of up to `size` bytes.
    ///
    /// They are posted before the handshake and replaced as messages are read. With `count`
    /// messages unread, the sender waits. A longer message ends the connection.
    pub fn receive_pool(self, count: u32, size: usize) -> Self {
        Self {
            receives: Receives::Pool { count, size },
            ..self
        }
    }

    /// Turns receiving on, with room for `count` (1 to 16,384) buffers of your own instead of a
    /// pool. [`Connection::post_receive`](crate::Connection::post_receive) posts them.
    pub fn receive_slots(self, count: u32) -> Self {
        Self {
            receives: Receives::Slots(count),
            ..self
        }
    }

    /// Bytes for the peer's application, sent with the handshake.
    ///
    /// On InfiniBand and RoCE a request holds 56 bytes and an accept 196, of which an
    /// [offer](Self::offer) takes 24. They arrive padded with zeros to that length.
    pub fn private_data(self, data: impl Into<Vec<u8>>) -> Self {
        Self {
            private_data: data.into(),
            ..self
        }
    }

    /// Shares `region` with the peer, and puts its descriptor at the start of the private data.
    /// The connection keeps the region alive.
    pub fn offer(self, region: &SharedRegion) -> Self {
        Self {
            offer: Some(region.clone()),
            ..self
        }
    }

    /// Undoes [`offer`](Self::offer), for a connection that starts from another's options.
    pub fn without_offer(self) -> Self {
        Self {
            offer: None,
            ..self
        }
    }

    /// Puts the connection into this trust domain instead of the endpoint's.
    pub fn domain(self, domain: &Domain) -> Self {
        Self {
            domain: Some(domain.clone()),
            ..self
        }
    }

    /// The local address to connect from, which picks the device. The default follows the routes.
    pub fn source(self, ip: IpAddr) -> Self {
        Self {
            source: Some(ip),
            ..self
        }
    }

    /// The deadline for connecting, name lookup included. The default is 10 s.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self {
            connect_timeout: timeout,
            ..self
        }
    }

    /// The deadline for accepting. The default is 10 s.
    pub fn accept_timeout(self, timeout: Duration) -> Self {
        Self {
            accept_timeout: timeout,
            ..self
        }
    }

    /// How long closing waits for pending operations. The default is 10 s.
    pub fn close_timeout(self, timeout: Duration) -> Self {
        Self {
            close_timeout: timeout,
            ..self
        }
    }

    /// How long a SEND, or a WRITE with immediate data, may wait for the peer to post a receive.
    ///
    /// It holds up everything behind it and cannot be taken back, so after this time, or up to a
    /// quarter more, the connection fails. The default is 60 s.
    pub fn send_timeout(self, timeout: Duration) -> Self {
        Self {
            send_timeout: timeout,
            ..self
        }
    }

    /// How long the connection may be idle before an empty WRITE tests the peer, whose device
    /// answers by itself. The default is 2 s. With `None`, only operations find a dead peer.
    ///
    /// On iWARP, where the connecting end has to speak first, only that end sends them.
    pub fn keep_alive(self, interval: Option<Duration>) -> Self {
        Self {
            keep_alive: interval,
            ..self
        }
    }

    /// How often an unanswered request is sent again, from 0 to 6. The default is 6.
    ///
    /// The connecting end's value holds for both. An atomic that is sent again runs only once.
    pub fn retry_count(self, count: u8) -> Self {
        Self {
            retry_count: count,
            ..self
        }
    }

    /// How long to wait for an answer before each retry, rounded up to 4.096 µs × 2ⁿ. It can be
    /// at most 2 hours. The default is 500 ms, so a dead peer is found in about 4 s.
    pub fn ack_timeout(self, timeout: Duration) -> Self {
        Self {
            ack_timeout: timeout,
            ..self
        }
    }

    /// How often the *peer* tries a SEND again when this end has no receive posted, from 0 to 6,
    /// or 7 for as long as the peer likes. The default is 7 if receiving is on, and else 0.
    pub fn rnr_retry_count(self, count: u8) -> Self {
        Self {
            rnr_retry_count: Some(count),
            ..self
        }
    }

    /// How long the *peer* waits before it tries such a SEND again, rounded up to one of the
    /// transport's steps from 10 µs to 655.36 ms. The default is 640 µs.
    pub fn rnr_timer(self, delay: Duration) -> Self {
        Self {
            rnr_timer: delay,
            ..self
        }
    }

    /// The IP type of service byte, which on RoCE picks the traffic class. The default is the
    /// system's.
    pub fn type_of_service(self, tos: u8) -> Self {
        Self {
            type_of_service: Some(tos),
            ..self
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let refuse = |name: &str, value: &dyn std::fmt::Debug, rule: &str| {
            Err(Error::invalid_input(format!(
                "`Options::{name}` is {value:?}, and must be {rule}"
            )))
        };
        let queue = |name, depth: u32| match depth {
            1..=MAX_QUEUE_DEPTH => Ok(()),
            _ => refuse(name, &depth, &format!("from 1 to {MAX_QUEUE_DEPTH}")),
        };
        queue("send_queue_depth", self.send_queue_depth)?;
        match self.receives {
            Receives::Off => {}
            Receives::Slots(count) => queue("receive_slots", count)?,
            Receives::Pool { size, .. } if size > i32::MAX as usize => {
                return refuse("receive_pool", &size, "under 2 GiB for one message");
            }
            Receives::Pool { count, .. } => queue("receive_pool", count)?,
        }
        if self.retry_count > 6 {
            return refuse(
                "retry_count",
                &self.retry_count,
                "at most 6: on Soft-RoCE 7 never ends",
            );
        }
        if let Some(count @ 8..) = self.rnr_retry_count {
            return refuse("rnr_retry_count", &count, "at most 7");
        }
        if self.ack_timeout > codes::LONGEST_ACK_TIMEOUT {
            return refuse("ack_timeout", &self.ack_timeout, "at most 2 hours");
        }
        if self.rnr_timer > codes::LONGEST_RNR_TIMER {
            return refuse("rnr_timer", &self.rnr_timer, "at most 655.36 ms");
        }
        let periods = [
            ("keep_alive", self.keep_alive),
            ("send_timeout", Some(self.send_timeout)),
        ];
        match periods
            .into_iter()
            .find(|(_, period)| period.is_some_and(|p| p.as_millis() == 0))
        {
            Some((name, period)) => refuse(name, &period.unwrap_or_default(), "at least 1 ms"),
            None => Ok(()),
        }
    }

    pub(crate) fn path(&self) -> PathParams {
        let ack_timeout = codes::ack_timeout_code(self.ack_timeout);
        PathParams {
            ack_timeout,
            type_of_service: self.type_of_service,
        }
    }

    /// The ACK timeout after rounding.
    pub(crate) fn effective_ack_timeout(&self) -> Duration {
        codes::ack_timeout(self.path().ack_timeout)
    }

    pub(crate) fn connect_params(&self, depths: Depths, private_data: Vec<u8>) -> ConnectParams {
        // A SEND to an end that never receives should fail at once, not stall.
        let patience = if self.receives == Receives::Off { 0 } else { 7 };
        ConnectParams {
            depths,
            private_data,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count.unwrap_or(patience),
            rnr_timer: codes::rnr_timer_code(self.rnr_timer),
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// Reads one of the named `choices`, in any case.
pub(crate) fn parse_choice<T: Copy>(text: &str, what: &str, choices: &[(T, &str)]) -> Result<T> {
    let found = choices
        .iter()
        .find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(choice, _)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(_, name)| name).collect();
        Error::invalid_input(format!(
            "{text:?} is not a {what}: use one of {}",
            names.join(", ")
        ))
    })
}
