//! Making sockets, and saying why that failed.

use std::io;
use std::net::SocketAddr;

use mio::net::{TcpListener, TcpStream};
use socket2::{Domain, SockRef, Socket, Type};
use tokio_rdma_device::{Error, ErrorKind, Result};

fn new(addr: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Binds a socket, and gives its address too, with the port that the system chose.
pub(super) fn bind(addr: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = new(addr)?;
    // On Windows this would let another socket take the port while it is in use.
    socket.set_reuse_address(cfg!(not(windows)))?;
    socket.bind(&addr.into())?;
    let local = socket.local_addr()?.as_socket().unwrap_or(addr);
    Ok((socket, local))
}

pub(super) fn listen(socket: Socket) -> io::Result<TcpListener> {
    // The system lowers this to its own limit.
    socket.listen(i32::from(u16::MAX))?;
    Ok(TcpListener::from_std(socket.into()))
}

/// Starts to connect. If the network refuses at once, that error is returned with the socket, so
/// that it becomes an event just as a later refusal would.
pub(super) fn connect(
    bound: Option<Socket>,
    destination: SocketAddr,
) -> Result<(TcpStream, Option<io::Error>)> {
    let action = || format!("connect to {destination}");
    let socket = bound
        .map_or_else(|| new(destination), Ok)
        .map_err(|os| explain(&action(), os))?;
    let failure = match socket.connect(&destination.into()) {
        Ok(()) => None,
        Err(os) if os.raw_os_error() == Some(libc::EINPROGRESS) => None,
        Err(os) if os.kind() == io::ErrorKind::WouldBlock => None,
        Err(os) if os.kind() == io::ErrorKind::AddrNotAvailable => {
            let message = format!(
                "cannot {}: no local address or port is free; close some connections, or widen \
                 the system's range of ephemeral ports (on Linux, net.ipv4.ip_local_port_range)",
                action()
            );
            return Err(Error::new(ErrorKind::Exhausted, message).with_os(os));
        }
        Err(os) => Some(os),
    };
    Ok((TcpStream::from_std(socket.into()), failure))
}

/// Marks the stream's packets, where the system can.
pub(super) fn set_type_of_service(stream: &TcpStream, value: u8) {
    let socket = SockRef::from(stream);
    let result = match stream.local_addr() {
        #[cfg(any(target_os = "linux", target_os = "macos", target_os = "freebsd"))]
        Ok(SocketAddr::V6(_)) => socket.set_tclass_v6(value.into()),
        _ => socket.set_tos_v4(value.into()),
    };
    if let Err(error) = result {
        tracing::warn!(%error, "cannot set the type of service");
    }
}

/// The error for having failed to do `action`.
pub(super) fn explain(action: &str, os: io::Error) -> Error {
    let (kind, cause) = match (os.raw_os_error(), os.kind()) {
        (Some(libc::EMFILE), _) => (
            ErrorKind::Exhausted,
            "the process is out of file descriptors, and the software device needs one for each \
             connection; raise `ulimit -n`",
        ),
        (Some(libc::ENFILE), _) => (
            ErrorKind::Exhausted,
            "the system is out of file descriptors; raise its limit (on Linux, fs.file-max)",
        ),
        (Some(libc::ENOBUFS | libc::ENOSPC), _) | (_, io::ErrorKind::OutOfMemory) => (
            ErrorKind::Exhausted,
            "the system has no room for another socket; close some connections, or raise its \
             limits (on Linux, net.ipv4.tcp_mem and fs.epoll.max_user_watches)",
        ),
        (_, io::ErrorKind::WouldBlock) => (
            ErrorKind::Exhausted,
            "the process may start no more threads; raise `ulimit -u`",
        ),
        (_, io::ErrorKind::AddrInUse) => (
            ErrorKind::AddrInUse,
            "it is in use by another program or listener; stop that, or choose another port",
        ),
        (_, io::ErrorKind::AddrNotAvailable) => (
            ErrorKind::AddrNotAvailable,
            "the address is not one of this host's",
        ),
        (_, io::ErrorKind::PermissionDenied) => (
            ErrorKind::PermissionDenied,
            "the system does not allow it; ports below 1024 need privileges",
        ),
        _ => return Error::new(ErrorKind::Other, format!("cannot {action}: {os}")).with_os(os),
    };
    Error::new(kind, format!("cannot {action}: {cause}")).with_os(os)
}
