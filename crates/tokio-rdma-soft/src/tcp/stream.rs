//! One TCP stream: frames in and out, through buffers of bounded size.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::Instant;

use mio::event::Event;
use mio::net::TcpStream;

use super::socket;
use crate::engine::{Connection, Phase, STALL_LIMIT};
use crate::wire::{self, Decoder, Violation};

/// Frames are gathered for one write until there are this many bytes.
const BATCH: usize = 128 * 1024;

/// Whether a short read proves that the socket is empty, which saves a read that would block.
const SHORT_READ_DRAINS: bool = cfg!(any(target_os = "linux", target_os = "macos"));

/// Why a stream is over.
pub(super) enum End {
    Closed,
    Truncated,
    Stalled,
    Violation(Violation),
    Io(io::Error),
}

impl End {
    /// Logs it, and tells the connection.
    pub(super) fn report(self, connection: &mut Connection) {
        if connection.phase() == Phase::Closed {
            return;
        }
        let peer = connection.peer.map(tracing::field::display);
        let errno = match self {
            Self::Closed => {
                tracing::debug!(peer, "the peer closed its socket");
                0
            }
            Self::Truncated => {
                tracing::warn!(
                    peer,
                    "closing a connection: the peer's last frame was truncated"
                );
                0
            }
            Self::Stalled => {
                tracing::warn!(
                    peer,
                    "closing a connection: the peer stalled inside a frame"
                );
                libc::ETIMEDOUT
            }
            Self::Violation(violation) => {
                tracing::warn!(peer, "closing a connection: {violation}");
                libc::EPROTO
            }
            Self::Io(error) => {
                tracing::debug!(peer, %error, "a connection's socket failed");
                match error.kind() {
                    io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => 0,
                    io::ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
                    _ => error.raw_os_error().unwrap_or(libc::EIO),
                }
            }
        };
        connection.abort(errno);
    }
}

pub(super) struct Stream {
    pub(super) socket: TcpStream,
    connected: bool,
    /// Why connecting failed at once.
    failure: Option<io::Error>,
    marked: bool,
    readable: bool,
    writable: bool,
    /// Whether the end of the stream is waiting to be read.
    hung_up: bool,
    decoder: Decoder,
    /// When the frame that has begun must be complete.
    frame_due: Option<Instant>,
    out: Vec<u8>,
    written: usize,
    /// Once the connection is closed, when to stop waiting for the peer to read and hang up.
    linger: Option<Instant>,
    shut_down: bool,
}

impl Stream {
    pub(super) fn accepted(socket: TcpStream) -> Self {
        Self {
            connected: true,
            readable: true,
            writable: true,
            ..Self::dialling(socket, None)
        }
    }

    pub(super) fn dialling(socket: TcpStream, failure: Option<io::Error>) -> Self {
        // Only a socket that has already failed refuses this, and the first read reports that.
        drop(socket.set_nodelay(true));
        Self {
            socket,
            connected: false,
            failure,
            marked: false,
            readable: false,
            writable: false,
            hung_up: false,
            decoder: Decoder::default(),
            frame_due: None,
            out: wire::preamble(),
            written: 0,
            linger: None,
            shut_down: false,
        }
    }

    pub(super) fn note(&mut self, event: &Event) {
        self.hung_up |= event.is_read_closed() || event.is_error();
        self.readable |= event.is_readable() || self.hung_up;
        self.writable |= event.is_writable() || self.hung_up;
    }

    /// Reads once and writes once, and says whether there is more to do at once.
    pub(super) fn round(
        &mut self,
        connection: &mut Connection,
        scratch: &mut [u8],
        now: Instant,
    ) -> Result<bool, End> {
        if !self.connected {
            self.connected = self.finish_dialling().map_err(End::Io)?;
        }
        if self.connected && self.readable {
            self.read(connection, scratch, now)?;
        }
        connection.expire(now);
        if self.frame_due.is_some_and(|due| due <= now) {
            return Err(End::Stalled);
        }
        let unfinished = self.flush(connection);
        if connection.phase() == Phase::Closed {
            if !self.connected || *self.linger.get_or_insert(now + STALL_LIMIT) <= now {
                return Err(End::Closed);
            }
            // Closing outright with input unread would reset the stream, and lose our last frames.
            if !unfinished && self.written == self.out.len() && !self.shut_down {
                self.shut_down = true;
                self.socket.shutdown(Shutdown::Write).map_err(End::Io)?;
            }
        }
        Ok(unfinished || (self.connected && self.readable))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.frame_due.into_iter().chain(self.linger).min()
    }

    fn finish_dialling(&mut self) -> io::Result<bool> {
        if let Some(error) = self.failure.take().or(self.socket.take_error()?) {
            return Err(error);
        }
        match self.socket.peer_addr() {
            // TCP lets a socket whose port happens to be the one it dials connect to itself.
            Ok(peer) if peer == self.socket.local_addr()? => {
                Err(io::ErrorKind::ConnectionRefused.into())
            }
            Ok(_) => Ok(true),
            // Still connecting, or it has just failed and an event will say so.
            Err(_) if !self.hung_up => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn read(
        &mut self,
        connection: &mut Connection,
        scratch: &mut [u8],
        now: Instant,
    ) -> Result<(), End> {
        let len = match self.socket.read(scratch) {
            Ok(0) if self.decoder.is_mid_frame() => return Err(End::Truncated),
            Ok(0) => return Err(End::Closed),
            Ok(len) => len,
            Err(error) => {
                match error.kind() {
                    io::ErrorKind::WouldBlock => self.readable = false,
                    io::ErrorKind::Interrupted => {}
                    _ => return Err(End::Io(error)),
                }
                return Ok(());
            }
        };
        self.readable = !SHORT_READ_DRAINS || self.hung_up || len == scratch.len();
        self.decoder
            .feed(&scratch[..len], |frame| {
                self.frame_due = None;
                connection.receive(frame)
            })
            .map_err(End::Violation)?;
        self.frame_due = (self.decoder.is_mid_frame()).then(|| {
            self.frame_due
                .unwrap_or_else(|| now + connection.stall_limit())
        });
        Ok(())
    }

    /// Writes once, and says whether there is more to do at once.
    pub(super) fn flush(&mut self, connection: &mut Connection) -> bool {
        if !self.connected || self.shut_down {
            return false;
        }
        if !self.marked
            && let Some(value) = connection.path.and_then(|path| path.type_of_service)
        {
            self.marked = true;
            socket::set_type_of_service(&self.socket, value);
        }
        if self.written == self.out.len() {
            self.out.clear();
            self.written = 0;
        }
        while self.out.len() < BATCH && connection.transmit(&mut self.out) {}
        if !self.writable || self.out.is_empty() {
            return false;
        }
        match self
            .socket
            .write(&self.out[self.written..])
            .map_err(|error| error.kind())
        {
            Ok(len) => {
                self.written += len;
                self.written < self.out.len() || self.out.len() >= BATCH
            }
            Err(io::ErrorKind::Interrupted) => true,
            Err(io::ErrorKind::WouldBlock) => {
                self.writable = false;
                false
            }
            // The peer's last answers may still be unread, so the next read reports the end.
            Err(_) => {
                (self.writable, self.readable, self.hung_up) = (false, true, true);
                true
            }
        }
    }
}
