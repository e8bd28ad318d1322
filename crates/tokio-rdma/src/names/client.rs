//! The client's side.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::ToSocketAddrs;
use tokio::sync::watch;

use super::handle::{Handle, Opener};
use super::reconnect::{ClientStatus, KnownOwner, keep_connected};
use super::session::{Session, SessionConfig};
use super::wire::malformed;
use super::{Entry, Kind, MAX_OBJECTS, check_name, random_id};
use crate::api::cm::resolve;
use crate::api::connection::Connection;
use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::base::error::ErrorKind::{InvalidData, OwnerRestarted, Withdrawn};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::base::runtime::{Runtime, Task};
use crate::sync::OpenLocks;

/// How long [`Client::close`] waits for each [`CloseDelay`] to be dropped.
const LONGEST_CLOSE_DELAY: Duration = Duration::from_secs(1);

/// A connection to a [`Directory`](super::Directory), which opens its objects by name.
///
/// Clones are the same client, and each handle holds one. The connection closes with the last.
///
/// # Cancel safety
///
/// Dropping the future of an `open` method or of `list` changes nothing.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<ClientState>);

pub(crate) struct ClientState {
    pub(crate) open_locks: OpenLocks,
    status: watch::Sender<ClientStatus>,
    /// Dropping it stops the reconnecting.
    reconnector: Mutex<Option<Task<()>>>,
    /// Each of its receivers is a [`CloseDelay`].
    close_delays: watch::Sender<()>,
    runtime: Runtime,
    timeout: Duration,
}

/// Held by background work that [`Client::close`] should not cut off half-way.
pub(crate) struct CloseDelay {
    _receiver: watch::Receiver<()>,
}

/// Makes a [`Client`] with other settings than the defaults.
///
/// ```
#[doc = doc_directory!()]
/// let client = Client::builder(&endpoint).reconnect(true).connect(owner).await?;
/// let orders = client.open_counter("orders").await?;
///
/// client.connection().close().await?;
/// assert_eq!(orders.fetch_add(1).await?, 0);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    endpoint: Endpoint,
    options: Options,
    reconnect: bool,
    timeout: Duration,
}

impl ClientBuilder {
    /// Whether to connect again whenever the connection ends. The default is false. The first attempt
    /// to connect is never repeated.
    ///
    /// Each attempt tries all addresses that the name had at first, starting with the last that worked.
    ///
    /// Attempts go on in the background for as long as the client lives, with random pauses that
    /// grow from 20 ms to 2 s. Handles keep working: an operation that was not applied waits for the
    /// new connection, up to the [timeout](Self::timeout). One whose [outcome](Error::outcome) is
    /// unknown fails, and is never repeated. It cannot take effect after a later operation has
    /// succeeded, unless the owner runs version 0.1.0.
    pub fn reconnect(self, reconnect: bool) -> Self {
        Self { reconnect, ..self }
    }

    /// How long opening and listing wait for an owner that answers nothing, and how long any call
    /// waits for a new connection. The default is 10 s.
    ///
    /// The time that a request spends behind others of the same client does not count.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The settings of the connection, in place of the endpoint's. The client sets the private data
    /// and the receive pool itself, and offers no region.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Connects, as [`Client::connect`] does.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the handshake.
    pub async fn connect(self, addr: impl ToSocketAddrs) -> Result<Client> {
        if self.timeout.is_zero() {
            let message = "`ClientBuilder::timeout` is 0, and must be more";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let config = SessionConfig {
            endpoint: self.endpoint,
            options: self.options,
            client: self.reconnect.then(random_id).transpose()?,
            timeout: self.timeout,
        };
        let addrs = resolve(&config.endpoint, addr, &config.options).await?;
        let session = Session::connect(&config, &addrs, 0).await?;
        let runtime = session.connection.runtime().clone();
        let status = watch::Sender::new(ClientStatus {
            owner: KnownOwner::of(&session),
            session: Arc::new(session),
            failure: None,
            reconnects: self.reconnect,
        });
        let reconnector = self.reconnect.then(|| {
            let reconnecting = keep_connected(status.clone(), config, addrs);
            runtime.spawn(reconnecting).abort_on_drop()
        });
        Ok(Client(Arc::new(ClientState {
            open_locks: OpenLocks::default(),
            status,
            reconnector: Mutex::new(reconnector),
            close_delays: watch::Sender::new(()),
            runtime,
            timeout: self.timeout,
        })))
    }
}

impl Client {
    /// Connects to the directory at `addr`. A peer that serves none is an error of kind
    /// [`InvalidData`](ErrorKind::InvalidData).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the handshake.
    pub async fn connect(endpoint: &Endpoint, addr: impl ToSocketAddrs) -> Result<Self> {
        Self::builder(endpoint).connect(addr).await
    }

    /// Starts a client with other settings, such as one that reconnects.
    pub fn builder(endpoint: &Endpoint) -> ClientBuilder {
        ClientBuilder {
            endpoint: endpoint.clone(),
            options: endpoint.options(),
            reconnect: false,
            timeout: Duration::from_secs(10),
        }
    }

    pub(crate) async fn open(&self, name: &str, kind: Kind) -> Result<Arc<Handle>> {
        check_name(name)?;
        let opening = self.with_session(|session, owner| async move {
            Ok((session.open(name, kind, None).await?, owner))
        });
        let (binding, owner) = opening.await?;
        let opener = Opener::Client(self.clone(), owner);
        Ok(Handle::new(name, kind, binding, opener))
    }

    /// What is published, in the order of the names' bytes. See [cancel safety](Self#cancel-safety).
    ///
    /// A name that is published or withdrawn meanwhile may or may not be in it.
    pub async fn list(&self) -> Result<Vec<Entry>> {
        let listing = self.with_session(|session, _| async move {
            let mut all: Vec<Entry> = Vec::new();
            loop {
                let (page, more) = session.page(all.last().map_or("", Entry::name)).await?;
                let names = all.last().into_iter().chain(&page).map(Entry::name);
                if !names.is_sorted_by(|a, b| a < b) || (more && page.is_empty()) {
                    return Err(malformed("its listing does not move forward"));
                }
                all.extend(page);
                if all.len() > MAX_OBJECTS {
                    return Err(malformed("it lists more names than a directory holds"));
                }
                if !more {
                    return Ok(all);
                }
            }
        });
        listing.await
    }

    /// The latest connection, for its addresses, device, depths and statistics.
    ///
    /// Its messages belong to the client: do not send or receive on it.
    pub fn connection(&self) -> Connection {
        self.0.status.borrow().session.connection.clone()
    }

    /// Stops reconnecting and [closes](Connection::close) the connection, for all clones and handles.
    ///
    /// If a call for a lock has just been dropped, this first waits up to a second for its place in
    /// the queue to be given up, so that others do not wait for its lease.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, closing goes on without it.
    pub async fn close(&self) -> Result<()> {
        // This also wakes those who wait for a new connection.
        (self.0.status).send_modify(|status| status.reconnects = false);
        drop(self.0.reconnector.lock().take());
        let (connection, delays) = (self.connection(), self.0.close_delays.clone());
        if delays.is_closed() || connection.is_closed() {
            return connection.close().await;
        }
        let closing = self.0.runtime.spawn(async move {
            let _ = tokio::time::timeout(LONGEST_CLOSE_DELAY, delays.closed()).await;
            connection.close().await
        });
        closing.await?
    }

    pub(crate) fn delay_close(&self) -> CloseDelay {
        let _receiver = self.0.close_delays.subscribe();
        CloseDelay { _receiver }
    }

    pub(super) fn reconnects(&self) -> bool {
        self.0.status.borrow().reconnects
    }

    /// Runs `ask`, which changes no object, again and again until a connection lasts for it.
    pub(super) async fn with_session<T, F>(
        &self,
        ask: impl Fn(Arc<Session>, Arc<KnownOwner>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let runtime = &self.0.runtime;
        let is_usable =
            |status: &ClientStatus| !status.reconnects || !status.session.connection.is_closed();
        let mut status = self.0.status.subscribe();
        let mut cut_off_at = None;
        loop {
            if !is_usable(&status.borrow()) {
                let since = *cut_off_at.get_or_insert_with(|| runtime.now());
                let left = self.0.timeout.saturating_sub(runtime.now() - since);
                let usable = async { drop(status.wait_for(is_usable).await) };
                let in_time = runtime.timeout(left, usable).await?;
                in_time.ok_or_else(|| self.not_reconnected())?;
            }
            let (session, owner) = {
                let status = status.borrow();
                (Arc::clone(&status.session), Arc::clone(&status.owner))
            };
            match ask(Arc::clone(&session), owner).await {
                Err(error)
                    if !matches!(error.kind(), InvalidData | Withdrawn | OwnerRestarted)
                        && session.connection.is_closed()
                        && self.reconnects() => {}
                result => return result,
            }
        }
    }

    fn not_reconnected(&self) -> Error {
        let status = self.0.status.borrow();
        let why =
            (status.failure.as_ref()).map_or("check that its host is up".into(), Error::to_string);
        let message = format!(
            "the owner at {} kept this end waiting {:?} (`ClientBuilder::timeout`) for a new \
             connection: {why}",
            status.session.connection.peer_addr(),
            self.0.timeout
        );
        Error::new(ErrorKind::TimedOut, message)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("connection", &self.connection())
            .field("reconnects", &self.reconnects())
            .finish()
    }
}
