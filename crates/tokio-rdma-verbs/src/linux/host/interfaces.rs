//! The network interfaces of this process's network namespace.
#![expect(unsafe_code, reason = "it walks the list from getifaddrs")]

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::{fs, io, ptr, slice};

use crate::linux::sys::address;

/// The addresses of all interfaces, each with the name of its interface.
#[derive(Debug, Default)]
pub struct Interfaces {
    pub ips: Vec<(String, IpAddr)>,
    /// MAC addresses have 6 bytes, and those of IPoIB have 20.
    pub hardware: Vec<(String, Vec<u8>)>,
}

impl Interfaces {
    pub fn query() -> io::Result<Self> {
        let (mut found, mut list) = (Self::default(), ptr::null_mut());
        // SAFETY: on success the list, its names and its addresses are valid until `freeifaddrs`.
        unsafe {
            if libc::getifaddrs(&raw mut list) != 0 {
                return Err(io::Error::last_os_error());
            }
            let mut next = list;
            while let Some(entry) = next.as_ref() {
                next = entry.ifa_next;
                if entry.ifa_addr.is_null() {
                    continue;
                }
                // The label of an alias is `eth0:1`.
                let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
                let name = label.split(':').next().unwrap_or_default().to_owned();
                if let Some(addr) = address::read(entry.ifa_addr) {
                    found.ips.push((name, addr.ip()));
                } else if i32::from((*entry.ifa_addr).sa_family) == libc::AF_PACKET {
                    found
                        .hardware
                        .push((name, hardware_address(entry.ifa_addr.cast())));
                }
            }
            libc::freeifaddrs(list);
        }
        Ok(found)
    }

    pub fn has_ip(&self, ip: IpAddr) -> bool {
        self.ips.iter().any(|&(_, own)| own == ip)
    }

    pub fn has_interface(&self, name: &str) -> bool {
        self.hardware.iter().any(|(own, _)| own == name)
    }
}

/// # Safety
///
/// `link` must come from `getifaddrs`, which leaves room after it for an address of up to 24 bytes.
unsafe fn hardware_address(link: *const libc::sockaddr_ll) -> Vec<u8> {
    // SAFETY: the bytes that `sll_halen` counts start at `sll_addr`, and may run past its end.
    unsafe {
        let len = usize::from((*link).sll_halen).min(24);
        slice::from_raw_parts((&raw const (*link).sll_addr).cast(), len).to_vec()
    }
}

/// The address that the routing table would send from, to reach `destination`. Nothing is sent.
pub fn source_for(mut destination: SocketAddr) -> io::Result<SocketAddr> {
    destination.set_ip(destination.ip().to_canonical());
    let socket = match destination {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    }?;
    socket.connect(destination)?;
    socket.local_addr()
}

/// Whether the interface belongs to a VRF. Sysfs does not give the kind of a master, but a VRF is
/// the only one that has both these flags.
pub fn is_in_vrf(name: &str) -> bool {
    const VRF: i32 = libc::IFF_MASTER | libc::IFF_NOARP;
    let flags = fs::read_to_string(format!("/sys/class/net/{name}/master/flags"));
    let flags = flags.map(|flags| i32::from_str_radix(flags.trim().trim_start_matches("0x"), 16));
    matches!(flags, Ok(Ok(flags)) if flags & VRF == VRF)
}
