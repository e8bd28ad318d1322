//! The active side: tries the addresses of a name until one connects.

use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::ToSocketAddrs;

use super::resolve::{resolve, timed_out};
use super::{EventChannel, EventKind};
use crate::api::connection::Connection;
use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::base::error::{Error, ErrorKind, Result, explain};
use crate::base::mutex::Mutex;

/// How long an address that stays silent is tried alone, before the next is tried beside it.
const HEAD_START: Duration = Duration::from_secs(2);

pub(crate) async fn connect(
    endpoint: &Endpoint,
    addr: impl ToSocketAddrs,
    options: &Options,
) -> Result<Connection> {
    options.link.validate()?;
    let runtime = endpoint
        .runtime()
        .map_err(|error| error.context("cannot connect"))?;
    let began = runtime.now();
    let time_left = || {
        options
            .connect_timeout
            .saturating_sub(runtime.now() - began)
    };
    let peers = resolve(endpoint, addr, options).await?;
    let head_start = HEAD_START.min(time_left() / peers.len().try_into().unwrap_or(u32::MAX));

    let attempts: Vec<_> = peers.into_iter().map(Attempt::new).collect();
    let (mut untried, mut running) = (attempts.iter(), FuturesUnordered::new());
    let mut failure = None;
    loop {
        running.extend(untried.next().map(|attempt| attempt.run(endpoint, options)));
        let wait = match untried.len() {
            0 => time_left(),
            _ => time_left().min(head_start),
        };
        match runtime.timeout(wait, runtime.enter(running.next())).await? {
            Some(Some(Ok(connection))) => return Ok(connection),
            Some(Some(Err(error))) => failure = Some(more_telling(failure, error)),
            Some(None) => return Err(failure.expect("a name has at least one address")),
            None if untried.len() > 0 && !time_left().is_zero() => {}
            None => return Err(deadline_passed(&attempts, failure, options)),
        }
    }
}

/// Says what the first address that is still silent waits for, and how another one failed.
fn deadline_passed(attempts: &[Attempt], failure: Option<Error>, options: &Options) -> Error {
    let (peer, waiting_for) = attempts
        .iter()
        .find_map(|attempt| Some((attempt.peer, (*attempt.waiting_for.lock())?)))
        .expect("an attempt was running");
    let other = failure
        .map(|error| format!("; and {error}"))
        .unwrap_or_default();
    timed_out(options, &format!("{waiting_for}{other}"))
        .context(format_args!("cannot connect to {peer}"))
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

/// The handshake with one address.
struct Attempt {
    peer: SocketAddr,
    /// The step that it is at, in the words of a timeout's error. `None` once it has ended.
    waiting_for: Mutex<Option<&'static str>>,
}

impl Attempt {
    fn new(peer: SocketAddr) -> Self {
        let first = "a path to the peer: check that its host is up and on this fabric";
        Self {
            peer,
            waiting_for: Mutex::new(Some(first)),
        }
    }

    async fn run(&self, endpoint: &Endpoint, options: &Options) -> Result<Connection> {
        let result = self.handshake(endpoint, options).await;
        *self.waiting_for.lock() = None;
        result.map_err(|error| error.context(format_args!("cannot connect to {}", self.peer)))
    }

    async fn handshake(&self, endpoint: &Endpoint, options: &Options) -> Result<Connection> {
        let mut events = EventChannel::new(endpoint);
        let mut id = events.create_id().await?;
        id.resolve_addr(self.peer, options).await?;
        while let Some(event) = events.next().await {
            match event.into_kind() {
                EventKind::AddrResolved => id.resolve_route(options).await?,
                EventKind::RouteResolved => break,
                EventKind::DeviceRemoval => return Err(explain::device_removed()),
                other => other.error().cloned().map_or(Ok(()), Err)?,
            }
        }
        id.router().leave_channel();
        *self.waiting_for.lock() = Some("the local device to set the connection up");
        id.connect(options).await?;
        *self.waiting_for.lock() = Some(
            "the peer's answer: check that its host is up and on this fabric, and that its program \
             accepts requests",
        );
        id.established().await
    }
}
