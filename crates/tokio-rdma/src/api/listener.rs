//! The passive side: a stream of requests, each of which is answered on its own.

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::BoxFuture;
use futures::{Stream, StreamExt};
use tokio::net::ToSocketAddrs;

use crate::api::cm::{EventChannel, EventKind, Id, look_up};
use crate::api::connection::Connection;
use crate::api::device::Device;
use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::api::shared_region::SharedRegion;
use crate::base::error::{Error, ErrorKind, Result, explain};
use crate::link::{Depths, UNKNOWN_ADDR};
use crate::memory::Domain;

/// A stream of connection requests, from [`Endpoint::listen`].
///
/// No client can make it fail: it gives an error, and then ends, only if the device that it is
/// bound to is removed. Waiting on it is cancel-safe. Dropping it rejects the requests that it has
/// not given out, and leaves connections alone.
///
/// Removing a device can wait for its listeners to be polled and their requests to be answered, or
/// for them to be dropped.
#[derive(Debug)]
pub struct Listener {
    /// Gone with its device.
    id: Option<Id>,
    events: EventChannel,
    local_addr: SocketAddr,
}

impl Listener {
    pub(crate) async fn bind(endpoint: &Endpoint, addr: impl ToSocketAddrs) -> Result<Self> {
        let mut failure = None;
        for addr in look_up(addr).await? {
            match Self::bind_to(endpoint, addr).await {
                Ok(listener) => return Ok(listener),
                Err(error) => {
                    failure = Some(error.context(format_args!("cannot listen on {addr}")))
                }
            }
        }
        Err(failure.expect("a lookup gives at least one address"))
    }

    async fn bind_to(endpoint: &Endpoint, addr: SocketAddr) -> Result<Self> {
        let events = EventChannel::new(endpoint);
        let id = events.create_id().await?;
        id.bind(addr).await?;
        id.listen().await?;
        let local_addr = id.local_addr().unwrap_or(addr);
        if !addr.ip().is_unspecified() {
            endpoint.0.listening_ip.get_or_init(|| addr.ip());
        }
        tracing::debug!(%local_addr, "listening");
        Ok(Self {
            id: Some(id),
            events,
            local_addr,
        })
    }

    /// The address that it listens on, with the real port if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The stream's next request. It fails only if the listener's device has been removed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no request.
    pub async fn next_request(&mut self) -> Result<Request> {
        let request = self.next().await;
        request.unwrap_or_else(|| Err(self.device_removed()))
    }

    fn device_removed(&self) -> Error {
        let tried = format!("cannot listen on {} any more", self.local_addr);
        explain::device_removed().context(tried)
    }
}

impl Stream for Listener {
    type Item = Result<Request>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some(key) = self.id.as_ref().map(Id::key)
            && let Some(event) = ready!(self.events.poll_next_unpin(cx))
        {
            match (event.id() == key, event.into_kind()) {
                (_, EventKind::ConnectRequest(id)) => {
                    id.route().leave_channel();
                    // A request without a device is one whose device has just been removed.
                    if let Some(device) = id.device() {
                        return Poll::Ready(Some(Ok(Request { id, device })));
                    }
                }
                (true, EventKind::DeviceRemoval) => {
                    self.id = None;
                    return Poll::Ready(Some(Err(self.device_removed())));
                }
                _ => {}
            }
        }
        Poll::Ready(None)
    }
}

/// A peer's wish to connect. Dropping it rejects it.
///
/// Nothing here is authenticated: the peer says what it likes.
#[derive(Debug)]
pub struct Request {
    id: Id,
    device: Device,
}

impl Request {
    /// Where it comes from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.peer_addr().unwrap_or(UNKNOWN_ADDR)
    }

    /// The address that the peer connected to.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.local_addr().unwrap_or(UNKNOWN_ADDR)
    }

    /// The device that it arrived through.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The most that the peer will agree to, as seen from this end: `responder_resources` is the
    /// peer's `initiator_depth`, and the reverse.
    pub fn offered_depths(&self) -> Depths {
        self.id
            .offered_depths()
            .unwrap_or(Depths(Default::default()))
    }

    /// What the peer sent with it. InfiniBand and RoCE pad that with zeros to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        self.id.private_data()
    }

    /// Accepts it, with the endpoint's options, when the result is awaited.
    ///
    /// On iWARP the connecting end has to post first, so wait for its first message.
    pub fn accept(self) -> Accept {
        let options = self.id.route().endpoint.options();
        Accept {
            request: self,
            options,
        }
    }

    /// Like [`accept`](Self::accept), with `options` in place of the endpoint's.
    pub fn accept_with(self, options: &Options) -> Accept {
        Accept {
            request: self,
            options: options.clone(),
        }
    }

    /// Refuses it. The peer finds `data` in [`Error::reject_data`].
    ///
    /// On InfiniBand and RoCE `data` holds 148 bytes. With more, this fails and the request is
    /// rejected without any.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the request is still rejected, perhaps without the data.
    pub async fn reject(self, data: &[u8]) -> Result<()> {
        self.id.reject(data).await
    }

    async fn handshake(&mut self, options: &Options) -> Result<Connection> {
        let runtime = self.id.route().endpoint.runtime()?;
        let handshake = runtime.enter(async {
            self.id.accept(options).await?;
            self.id.established().await
        });
        let accepted = runtime.timeout(options.accept_timeout, handshake).await?;
        accepted.unwrap_or_else(|| {
            let message = format!(
                "timed out after {:?} (`Options::accept_timeout`): the peer has gone",
                options.accept_timeout
            );
            Err(Error::new(ErrorKind::TimedOut, message))
        })
    }
}

/// A request that is about to be accepted. Await it for the [`Connection`].
///
/// It borrows nothing, so it can move into a task of its own, where a slow client holds up no other.
///
/// # Cancel safety
///
/// Dropping it, or its future, rejects the request or abandons the handshake.
#[derive(Debug)]
#[must_use = "the request is rejected unless this is awaited"]
pub struct Accept {
    request: Request,
    options: Options,
}

impl Accept {
    /// Shares `region` with the peer, who finds it with [`Connection::offered_region`].
    /// See [`Options::offer`].
    pub fn offer(self, region: &SharedRegion) -> Self {
        Self {
            options: self.options.offer(region),
            ..self
        }
    }

    /// Sends `data` to the peer's application. See [`Options::private_data`].
    pub fn private_data(self, data: impl Into<Vec<u8>>) -> Self {
        Self {
            options: self.options.private_data(data),
            ..self
        }
    }

    /// Puts the connection into this trust domain instead of the endpoint's.
    pub fn domain(self, domain: &Domain) -> Self {
        Self {
            options: self.options.domain(domain),
            ..self
        }
    }
}

impl IntoFuture for Accept {
    type Output = Result<Connection>;
    type IntoFuture = BoxFuture<'static, Result<Connection>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self {
            mut request,
            options,
        } = self;
        Box::pin(async move {
            let peer = request.peer_addr();
            let accepted = request.handshake(&options).await;
            accepted.map_err(|error| error.context(format_args!("cannot accept {peer}")))
        })
    }
}
