//! The active side's way from a name to a connection.

use std::net::SocketAddr;

use futures::StreamExt;
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::time::timeout;

use super::{EventChannel, EventKind};
use crate::api::connection::Connection;
use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::base::error::{Error, ErrorKind, Result, explain};

pub(crate) async fn connect(
    endpoint: &Endpoint,
    addr: impl ToSocketAddrs,
    options: &Options,
) -> Result<Connection> {
    options.link.validate()?;
    // Where a deadline finds it.
    let (mut trying, mut waiting_for) = (None, "the name lookup: check the resolver");
    let attempts = async {
        let mut failure: Option<Error> = None;
        for peer in look_up(addr).await? {
            trying = Some(peer);
            match connect_to(endpoint, peer, options, &mut waiting_for).await {
                Ok(connection) => return Ok(connection),
                Err(error) => {
                    failure = Some(more_telling(failure, error.context(tried(Some(peer)))))
                }
            }
        }
        Err(failure.expect("a lookup gives at least one address"))
    };
    timeout(options.connect_timeout, attempts)
        .await
        .unwrap_or_else(|_| {
            let message = format!(
                "timed out after {:?} (`Options::connect_timeout`) waiting for {waiting_for}",
                options.connect_timeout
            );
            Err(Error::new(ErrorKind::TimedOut, message).context(tried(trying)))
        })
}

fn tried(peer: Option<SocketAddr>) -> String {
    peer.map_or("cannot connect".into(), |peer| {
        format!("cannot connect to {peer}")
    })
}

/// Of the failures at two addresses of one name, the one that got further.
fn more_telling(earlier: Option<Error>, later: Error) -> Error {
    let progress = |error: &Error| match error.kind() {
        ErrorKind::AddrNotAvailable => 0,
        ErrorKind::Unreachable => 1,
        ErrorKind::NotListening => 2,
        _ => 3,
    };
    earlier
        .filter(|earlier| progress(earlier) >= progress(&later))
        .unwrap_or(later)
}

/// At least one address.
pub(crate) async fn look_up(addr: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found = lookup_host(addr).await.map_err(|os| {
        let kind = match os.kind() {
            std::io::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            _ => ErrorKind::Unreachable,
        };
        let message = format!(
            "cannot look the address up ({os}): write it as HOST:PORT, with a host that resolves"
        );
        Error::new(kind, message).with_source(os)
    })?;
    let found: Vec<_> = found.collect();
    match found.is_empty() {
        true => Err(Error::invalid_input("the name has no address")),
        false => Ok(found),
    }
}

async fn connect_to(
    endpoint: &Endpoint,
    peer: SocketAddr,
    options: &Options,
    waiting_for: &mut &str,
) -> Result<Connection> {
    *waiting_for = "a path to the peer: check that its host is up and on this fabric";
    let mut events = EventChannel::new(endpoint);
    let mut id = events.create_id().await?;
    id.resolve_addr(peer, options).await?;
    while let Some(event) = events.next().await {
        match event.into_kind() {
            EventKind::AddrResolved => id.resolve_route(options).await?,
            EventKind::RouteResolved => break,
            EventKind::DeviceRemoval => return Err(explain::device_removed()),
            other => other.error().cloned().map_or(Ok(()), Err)?,
        }
    }
    id.route().leave_channel();
    *waiting_for = "the local device to set the connection up";
    id.connect(options).await?;
    *waiting_for = "the peer's answer: check that its host is up and on this fabric, and that its \
                    program accepts requests";
    id.established().await
}
