//! The device's thread, which serves each connection that is ready.

use std::collections::{BTreeMap, HashMap};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::task::Wake;
use std::time::{Duration, Instant};
use std::{io, mem};

use mio::event::Event;
use mio::{Events, Interest, Poll, Token};

use super::stream::{End, Stream};
use super::{Socket, Tcp, TcpLink, socket};
use crate::engine::{Connection, Phase};
use crate::lock;
use crate::node::{Node, State};
use crate::timers::Timers;

pub(super) const WAKER: Token = Token(usize::MAX);

/// The most bytes to read from one stream in one round.
const READ_LIMIT: usize = 256 * 1024;
/// The most streams to accept from one listener in one round.
const ACCEPT_LIMIT: usize = 64;
/// The most accepted streams whose request has yet to come.
const HALF_OPEN_LIMIT: usize = 256;
/// How long such a stream is kept, at that limit, before a newer one may replace it.
const HALF_OPEN_GRACE: Duration = Duration::from_millis(500);
/// How long a listener that cannot accept waits before it tries again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Reactor {
    tcp: Arc<Tcp>,
    poll: Poll,
    watched: HashMap<Token, Arc<Node<Tcp>>>,
    /// By serial, so oldest first, with the time when each was accepted.
    half_open: BTreeMap<u64, (Instant, Arc<Node<Tcp>>)>,
    timers: Timers<Tcp>,
    scratch: Box<[u8]>,
}

pub(super) fn token(node: &Node<Tcp>) -> Token {
    Token(node.serial as usize)
}

impl Reactor {
    pub(super) fn new(tcp: Arc<Tcp>, poll: Poll) -> Self {
        Self {
            tcp,
            poll,
            watched: HashMap::new(),
            half_open: BTreeMap::new(),
            timers: Timers::default(),
            scratch: vec![0; READ_LIMIT].into(),
        }
    }

    pub(super) fn run(mut self) {
        let mut events = Events::with_capacity(1024);
        let mut scheduled = Vec::new();
        loop {
            let timeout = self.prepare_to_sleep();
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return tracing::error!(%error, "the software device has stopped");
                }
                _ => {}
            }
            let mut inbox = lock(&self.tcp.inbox);
            inbox.asleep = false;
            mem::swap(&mut inbox.nodes, &mut scheduled);
            drop(inbox);

            for event in &events {
                if let Some(node) = self.watched.get(&event.token()).cloned() {
                    self.round(&node, Some(event));
                }
            }
            for node in scheduled.drain(..) {
                node.unschedule();
                self.round(&node, None);
            }
            let now = Instant::now();
            while let Some(node) = self.timers.pop(now) {
                node.with(|state| state.alarm = None);
                node.wake();
            }
        }
    }

    /// How long to wait for sockets.
    fn prepare_to_sleep(&self) -> Option<Duration> {
        let mut inbox = lock(&self.tcp.inbox);
        inbox.asleep = inbox.nodes.is_empty();
        if !inbox.asleep {
            return Some(Duration::ZERO);
        }
        Some(
            self.timers
                .next()?
                .saturating_duration_since(Instant::now()),
        )
    }

    fn round(&mut self, node: &Arc<Node<Tcp>>, event: Option<&Event>) {
        let now = Instant::now();
        let (request, listening, has_events) = node.with(|state| {
            self.serve(node, state, event, now);
            let origin = match &state.link.socket {
                Socket::Stream { origin, .. } => Some(origin),
                _ => None,
            };
            let connection = &mut state.connection;
            let request = connection
                .request
                .take()
                .filter(|_| connection.phase() == Phase::Requested);
            (
                request.map(|greeting| (origin.and_then(|origin| origin.upgrade()), greeting)),
                connection.phase() == Phase::Listening,
                !connection.events.is_empty(),
            )
        });
        if let Some((listener, greeting)) = request {
            node.announce(listener, greeting);
        }
        if listening {
            self.accept(node, now);
        }
        // The sink is not ours, and its panic must not take every connection with it.
        if has_events && panic::catch_unwind(AssertUnwindSafe(|| node.deliver_events())).is_err() {
            node.wake_by_ref();
        }
    }

    fn serve(
        &mut self,
        node: &Arc<Node<Tcp>>,
        state: &mut State<Tcp>,
        event: Option<&Event>,
        now: Instant,
    ) {
        let State {
            connection, link, ..
        } = state;
        let mut stream_deadline = None;
        let round = self.watch(node, link).and_then(|()| {
            let Socket::Stream { stream, .. } = &mut link.socket else {
                connection.expire(now);
                return Ok(false);
            };
            if let Some(event) = event {
                stream.note(event);
            }
            let unfinished = stream.round(connection, &mut self.scratch, now)?;
            stream_deadline = stream.deadline();
            Ok(unfinished)
        });
        match round {
            Ok(false) => {}
            Ok(true) => node.wake_by_ref(),
            Err(end) => {
                end.report(connection);
                link.close(&self.tcp);
            }
        }

        let linked = link.source().is_some();
        if !linked && mem::take(&mut link.watched) {
            self.watched.remove(&token(node));
        }
        // A stream that has timed out counts until its socket has gone.
        if !linked || !matches!(connection.phase(), Phase::Incoming | Phase::Closed) {
            self.half_open.remove(&node.serial);
        }
        let deadline = connection
            .deadline(now)
            .into_iter()
            .chain(stream_deadline)
            .min();
        if !linked || state.alarm_misses(deadline) {
            self.timers.set(node, state, deadline);
        }
    }

    /// Registers a new socket with the poller.
    fn watch(&mut self, node: &Arc<Node<Tcp>>, link: &mut TcpLink) -> Result<(), End> {
        if link.watched || link.source().is_none() {
            return Ok(());
        }
        // A listener is registered by `listen` itself, so that its caller gets any error.
        if let Socket::Stream { stream, .. } = &mut link.socket {
            let interest = Interest::READABLE | Interest::WRITABLE;
            if let Err(os) = self
                .tcp
                .registry
                .register(&mut stream.socket, token(node), interest)
            {
                let error = socket::explain("watch a connection's socket", os);
                tracing::error!("{error}");
                return Err(End::Io(io::Error::other(error)));
            }
        }
        link.watched = true;
        self.watched.insert(token(node), Arc::clone(node));
        Ok(())
    }

    fn accept(&mut self, node: &Arc<Node<Tcp>>, now: Instant) {
        for _ in 0..ACCEPT_LIMIT {
            let accepted = match self.make_room(now) {
                true => node.with(|state| accept_one(&mut state.link)),
                false => Err(Pause),
            };
            match accepted {
                Ok(Some((socket, peer))) => {
                    let Ok(local) = socket.local_addr() else {
                        continue;
                    };
                    let connection =
                        Connection::incoming(Arc::clone(&self.tcp.device), local, peer);
                    let (stream, origin) = (Stream::accepted(socket), Arc::downgrade(node));
                    let link = TcpLink {
                        socket: Socket::Stream { stream, origin },
                        watched: false,
                    };
                    let incoming = self.tcp.node(connection, link);
                    self.half_open
                        .insert(incoming.serial, (now, Arc::clone(&incoming)));
                    self.round(&incoming, None);
                }
                Ok(None) => return,
                Err(Pause) => {
                    return node
                        .with(|state| self.timers.set(node, state, Some(now + ACCEPT_PAUSE)));
                }
            }
        }
        node.wake_by_ref();
    }

    /// Whether one more stream may be half open, if need be in place of the oldest.
    fn make_room(&mut self, now: Instant) -> bool {
        if self.half_open.len() < HALF_OPEN_LIMIT {
            return true;
        }
        let oldest = self.half_open.first_entry();
        let Some(oldest) = oldest.filter(|oldest| oldest.get().0 + HALF_OPEN_GRACE <= now) else {
            return false;
        };
        oldest.remove().1.change(|State { connection, link, .. }| {
            tracing::warn!(
                peer = connection.peer.map(tracing::field::display),
                "closing a connection: it is the oldest of {HALF_OPEN_LIMIT} that have sent no request"
            );
            connection.abort(libc::ETIMEDOUT);
            link.close(&self.tcp);
        });
        true
    }
}

/// Accepting cannot go on now, and no event will say when it can.
struct Pause;

fn accept_one(
    link: &mut TcpLink,
) -> Result<Option<(mio::net::TcpStream, std::net::SocketAddr)>, Pause> {
    let Socket::Listener { listener, failing } = &mut link.socket else {
        return Ok(None);
    };
    match listener.accept() {
        Ok(accepted) => {
            *failing = false;
            Ok(Some(accepted))
        }
        Err(os) if os.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(os) => {
            // A peer that has left before it was accepted is no fault of the listener's.
            if os.kind() != io::ErrorKind::ConnectionAborted && !mem::replace(failing, true) {
                tracing::warn!("{}", socket::explain("accept a connection", os));
            }
            Err(Pause)
        }
    }
}
