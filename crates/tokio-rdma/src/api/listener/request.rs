//! A request to connect, and the answer to it.

use std::net::SocketAddr;

use futures::future::BoxFuture;

use crate::api::cm::Id;
use crate::api::connection::Connection;
use crate::api::device::Device;
use crate::api::options::Options;
use crate::api::shared_region::SharedRegion;
use crate::base::error::{Error, ErrorKind, Result};
use crate::link::{Depths, UNKNOWN_ADDR};
use crate::memory::Domain;

/// A peer's request to connect. Dropping it rejects it.
///
/// Nothing here is authenticated: the peer says what it likes.
#[derive(Debug)]
pub struct Request {
    id: Id,
    device: Device,
}

impl Request {
    /// Gives `None`, which rejects the request, if its device has been removed since it arrived.
    pub(super) fn new(id: Id) -> Option<Self> {
        id.router().leave_channel();
        let device = id.device().filter(|device| !device.0.is_removed())?;
        Some(Self { id, device })
    }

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
        let options = self.id.router().endpoint.options();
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
        let runtime = self.id.router().endpoint.runtime()?;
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
