//! From an id that knows its device to a [`Connection`], on either side.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures::FutureExt;
use futures::channel::oneshot;
use tokio::runtime::Handle;
use tokio_rdma_device::{CmId, Greeting, Transport};
use tracing::Instrument;

use super::link::Link;
use super::negotiate::{Position, fetch_limit};
use super::supervisor::Supervisor;
use super::{Connection, Depths, Inner, UNKNOWN_ADDR};
use crate::device::require_atomics;
use crate::error::explain;
use crate::{Descriptor, Device, Endpoint, Error, ErrorKind, Options, Result};

/// The two events of an id that its connection needs to hear of.
#[derive(Debug)]
pub(crate) struct Signals {
    pub(crate) established: oneshot::Receiver<Greeting>,
    pub(crate) ended: oneshot::Receiver<Ending>,
}

/// The first event that ends a connection.
#[derive(Debug)]
pub(crate) struct Ending {
    pub(crate) cause: Error,
    /// It is the completion queue that has failed.
    pub(crate) ends_shard: bool,
}

/// A request or an accept that has been sent.
#[derive(Debug)]
pub(crate) struct Handshake {
    link: Link,
    id: Arc<dyn CmId>,
    signals: Signals,
    position: Position,
    /// On the passive side, what the peer asked for.
    request: Option<Greeting>,
    options: Options,
    /// The runtime that drives the link's shard.
    runtime: Handle,
}

impl Handshake {
    /// Accepts `request`, or connects if there is none.
    pub(crate) async fn begin(
        endpoint: &Endpoint,
        id: &Arc<dyn CmId>,
        signals: Signals,
        options: &Options,
        request: Option<&Greeting>,
    ) -> Result<Self> {
        options.validate()?;
        let device = id.device().ok_or_else(|| {
            Error::invalid_input("the id has no device yet: resolve its address and route first")
        })?;
        let position = Position::new(options, device.info());
        let limits = device.info().transport.private_data_limits();
        let (depths, message, limit) = match request {
            Some(request) => (
                position.agree(request.depths)?.depths,
                "accept",
                limits.accept,
            ),
            None => (position.offer()?, "connect request", limits.connect),
        };
        let offer_len = options.offer.as_ref().map_or(0, |_| Descriptor::SIZE);
        check_private_data(message, offer_len + options.private_data.len(), limit)?;

        let scope = options
            .domain
            .as_ref()
            .unwrap_or(&endpoint.0.domain)
            .on(&device)
            .await?;
        let mut private_data = match &options.offer {
            Some(region) => region.expose(&scope).await?.to_bytes().to_vec(),
            None => Vec::new(),
        };
        private_data.extend_from_slice(&options.private_data);
        let link = Link::open(endpoint, id, scope, options).await?;

        let params = options.connect_params(depths, private_data);
        let sent = match request {
            Some(_) => {
                id.set_path(options.path())
                    .await
                    .map_err(Error::from_device)?;
                id.accept(params)
            }
            None => id.connect(params),
        };
        sent.await.map_err(Error::from_device)?;
        Ok(Self {
            link,
            id: Arc::clone(id),
            signals,
            position,
            request: request.cloned(),
            options: options.clone(),
            runtime: Handle::current(),
        })
    }

    /// Waits for the peer. Cancel-safe.
    pub(crate) async fn wait(&mut self) -> Result<Greeting> {
        let Signals { established, ended } = &mut self.signals;
        poll_fn(|cx| {
            // A connection that has ended since it was established may still hold messages.
            if let Poll::Ready(Ok(greeting)) = established.poll_unpin(cx) {
                return Poll::Ready(Ok(greeting));
            }
            let ending = std::task::ready!(ended.poll_unpin(cx));
            Poll::Ready(Err(
                ending.map_or_else(|_| explain::device_removed(), |end| end.cause)
            ))
        })
        .await
    }

    /// Makes the connection from what [`wait`](Self::wait) gave.
    pub(crate) fn finish(self, reply: Result<Greeting>) -> Result<Connection> {
        let Self {
            mut link,
            id,
            signals,
            position,
            request,
            mut options,
            runtime,
        } = self;
        let is_passive = request.is_some();
        let reply = reply?;
        let peer = request.unwrap_or(reply);
        let agreement = position.agree(peer.depths)?;
        let agreed = agreement.depths.initiator_depth;
        // The reply overwrites the active side's depths, upward too.
        let configured = if is_passive {
            agreed
        } else {
            peer.depths.initiator_depth
        };
        link.queue.limit_fetches(fetch_limit(agreed, configured));

        let device = link.scope.device();
        if is_passive && device.transport == Transport::Iwarp {
            options.keep_alive = None;
        }
        let connection = Connection(Arc::new(Inner {
            queue: Arc::clone(&link.queue),
            scope: Arc::clone(&link.scope),
            limits: link.limits,
            atomic_refusal: require_atomics(device).err().or(agreement.refusal.clone()),
            read_refusal: agreement.refusal,
            receives: options.receives,
            device: Device(Arc::clone(link.scope.raw_device())),
            depths: Depths(agreement.depths),
            local_addr: id.local_addr().unwrap_or(UNKNOWN_ADDR),
            peer_addr: id.peer_addr().unwrap_or(UNKNOWN_ADDR),
            private_data: peer.private_data,
            closed: Arc::clone(&link.closed),
            jitter_count: Default::default(),
            _account: Arc::clone(&link.account),
        }));
        let span = tracing::debug_span!(
            parent: None,
            "connection",
            local = %connection.local_addr(),
            peer = %connection.peer_addr(),
            device = device.name,
        );
        span.in_scope(|| tracing::debug!(depths = %connection.depths(), "established"));
        link.cause = explain::runtime_gone();
        runtime.spawn(
            Supervisor::new(link, signals.ended, &options)
                .run()
                .instrument(span),
        );
        Ok(connection)
    }
}

pub(crate) fn check_private_data(message: &str, len: usize, limit: usize) -> Result<()> {
    if len <= limit {
        return Ok(());
    }
    let text = format!(
        "the private data is {len} bytes long, any offered region's descriptor included, and the \
         limit for the {message} is {limit}: send the rest as a message"
    );
    Err(Error::new(ErrorKind::TooLong, text))
}
