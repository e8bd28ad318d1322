//! The client's side.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::net::ToSocketAddrs;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::handle::{Handle, OpenLocks};
use super::reconnect::{Link, keep_connected};
use super::session::Session;
use super::wire::{Incarnation, malformed};
use super::{Counter, Entry, Kind, MAX_OBJECTS, Region, check_name};
use crate::api::connection::Connection;
use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::base::error::{Error, ErrorKind, Result};
use crate::sync;

/// A connection to a [`Directory`](super::Directory), which opens its objects by name.
///
/// Clones are the same client, and each handle holds one. The connection closes with the last.
///
/// # Cancel safety
///
/// Dropping the future of an `open` method or of `list` changes nothing.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    link: watch::Sender<Link>,
    reconnector: Option<AbortHandle>,
    closed: AtomicBool,
    open_locks: OpenLocks,
    timeout: Duration,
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
    /// Whether to connect again, to the same IP address and port, whenever the connection ends. The
    /// default is false. The first attempt to connect is never repeated.
    ///
    /// Attempts go on in the background for as long as the client lives, with random pauses that
    /// grow from 20 ms to 2 s. Handles keep working: an operation that was not applied waits for the
    /// new connection, up to the [timeout](Self::timeout). One whose [outcome](Error::outcome) is
    /// unknown fails, and is never repeated.
    pub fn reconnect(self, reconnect: bool) -> Self {
        Self { reconnect, ..self }
    }

    /// How long opening and listing wait for the owner, and how long any call waits for a new
    /// connection. The default is 10 s.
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
        let link = watch::Sender::new(Link {
            session: Arc::new(Session::connect(&self.endpoint, addr, &self.options).await?),
            failure: None,
        });
        let reconnector = self.reconnect.then(|| {
            tokio::spawn(keep_connected(link.clone(), self.endpoint, self.options)).abort_handle()
        });
        Ok(Client(Arc::new(Inner {
            link,
            reconnector,
            closed: AtomicBool::new(false),
            open_locks: Default::default(),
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

    /// Opens the counter called `name`. See [cancel safety](Self#cancel-safety).
    pub async fn open_counter(&self, name: &str) -> Result<Counter> {
        Ok(Counter::new(self.open(name, Kind::Counter).await?, 0, 0))
    }

    /// Opens the lock called `name`, without taking it. See [cancel safety](Self#cancel-safety).
    ///
    /// All of this client's handles to one lock share one queue, as clones do.
    pub async fn open_lock(&self, name: &str) -> Result<sync::Mutex> {
        let handle = self.open(name, Kind::Lock).await?;
        handle.into_mutex(&self.0.open_locks)
    }

    /// Opens the region called `name`. See [cancel safety](Self#cancel-safety).
    pub async fn open_region(&self, name: &str) -> Result<Region> {
        Region::new(self.open(name, Kind::Region).await?)
    }

    async fn open(&self, name: &str, kind: Kind) -> Result<Arc<Handle>> {
        check_name(name)?;
        let opening = self.consult(|session| async move {
            Ok((session.open(name, kind, None).await?, session.incarnation))
        });
        let (binding, incarnation) = opening.await?;
        let source = Some((self.clone(), incarnation));
        Ok(Handle::new(name, kind, binding, source))
    }

    /// What is published, in the order of the names' bytes. See [cancel safety](Self#cancel-safety).
    ///
    /// A name that is published or withdrawn meanwhile may or may not be in it.
    pub async fn list(&self) -> Result<Vec<Entry>> {
        let listing = self.consult(|session| async move {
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
        self.0.link.borrow().session.connection.clone()
    }

    /// Stops reconnecting and [closes](Connection::close) the connection, for all clones and handles.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, closing goes on without it.
    pub async fn close(&self) -> Result<()> {
        self.0.reconnector.iter().for_each(AbortHandle::abort);
        self.0.closed.store(true, Ordering::Relaxed);
        // Wakes those who wait for a new connection.
        self.0.link.send_modify(|_| {});
        self.connection().close().await
    }

    pub(super) fn reconnects(&self) -> bool {
        self.0.reconnector.is_some() && !self.0.closed.load(Ordering::Relaxed)
    }

    /// The latest life of the owner that it has met.
    pub(super) fn incarnation(&self) -> Incarnation {
        self.0.link.borrow().session.incarnation
    }

    /// Runs `ask`, which changes no object, until a connection lasts for it or the time is up.
    pub(super) async fn consult<T, F>(&self, ask: impl Fn(Arc<Session>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let attempts = async {
            let mut link = self.0.link.subscribe();
            loop {
                let usable =
                    |link: &Link| !self.reconnects() || !link.session.connection.is_closed();
                let _ = link.wait_for(usable).await;
                let session = Arc::clone(&link.borrow().session);
                match ask(Arc::clone(&session)).await {
                    Err(error)
                        if error.kind() != ErrorKind::InvalidData
                            && session.connection.is_closed()
                            && self.reconnects() => {}
                    result => return result,
                }
            }
        };
        let finished = timeout(self.0.timeout, attempts).await;
        finished.unwrap_or_else(|_| Err(self.timed_out()))
    }

    fn timed_out(&self) -> Error {
        let link = self.0.link.borrow();
        let connection = &link.session.connection;
        let waiting_for = match (&link.failure, connection.is_closed()) {
            (Some(failure), _) => format!("a new connection: {failure}"),
            (None, true) => "a new connection: check that its host is up".into(),
            (None, false) => "an answer: its device is up, but its program is stalled".into(),
        };
        let message = format!(
            "the owner at {} kept this end waiting {:?} (`ClientBuilder::timeout`) for {waiting_for}",
            connection.peer_addr(),
            self.0.timeout
        );
        Error::new(ErrorKind::TimedOut, message)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.reconnector.iter().for_each(AbortHandle::abort);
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
