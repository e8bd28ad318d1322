//! The kernel's notices that links, addresses or RDMA devices have changed.
//!
//! Soft-RoCE raises no event of verbs or of the connection manager when it is being deleted, and a
//! device that is not open raises none at all. These notices cover both cases.
#![expect(unsafe_code, reason = "it opens netlink sockets")]

use std::fs::File;
use std::io::{self, Read};
use std::mem;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use libc::c_int;

/// How many messages are read at a time, so that a flood holds up nothing else.
const MESSAGES_PER_TURN: usize = 32;

/// A subscription to one kind of notice. It says that something changed, and not what.
pub struct Notices {
    socket: File,
    /// Whether a message is about something that this crate uses.
    is_relevant: fn(&[u8]) -> bool,
}

impl Notices {
    /// Changes of network interfaces and of their addresses.
    pub fn of_interfaces() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        Self::subscribe(libc::NETLINK_ROUTE, groups as u32, |_| true)
    }

    /// The uevents of RDMA devices. A container with a user namespace of its own gets none.
    pub fn of_devices() -> io::Result<Self> {
        const FROM_KERNEL: u32 = 1;
        const CLASS: &[u8] = b"/infiniband";
        Self::subscribe(libc::NETLINK_KOBJECT_UEVENT, FROM_KERNEL, |message| {
            message.windows(CLASS.len()).any(|part| part == CLASS)
        })
    }

    fn subscribe(protocol: c_int, groups: u32, is_relevant: fn(&[u8]) -> bool) -> io::Result<Self> {
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the descriptor is new, so the file is its only owner. The address is all
        // integers, and is passed with its own size.
        unsafe {
            let socket = match libc::socket(libc::AF_NETLINK, kind, protocol) {
                -1 => return Err(io::Error::last_os_error()),
                fd => File::from_raw_fd(fd),
            };
            let mut addr: libc::sockaddr_nl = mem::zeroed();
            (addr.nl_family, addr.nl_groups) = (libc::AF_NETLINK as _, groups);
            let size = size_of_val(&addr) as _;
            if libc::bind(socket.as_raw_fd(), (&raw const addr).cast(), size) != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(Self {
                socket,
                is_relevant,
            })
        }
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Reads the messages that are waiting, and says whether any of them matters.
    pub fn read(&self) -> io::Result<bool> {
        // A longer message is cut short, and a uevent starts with the device's path.
        let mut message = [0; 1024];
        let mut changed = false;
        for _ in 0..MESSAGES_PER_TURN {
            match (&self.socket).read(&mut message) {
                Ok(len) => changed |= (self.is_relevant)(&message[..len]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // The socket overflowed, so anything may have happened.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => changed = true,
                Err(error) => return Err(error),
            }
        }
        Ok(changed)
    }
}
