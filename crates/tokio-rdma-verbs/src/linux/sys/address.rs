//! Socket addresses, to and from C.
#![expect(unsafe_code, reason = "a sockaddr is read according to its family")]

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::bindings::sockaddr;

/// Room for either kind of address, as librdmacm takes them.
#[repr(C)]
pub union CAddress {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl CAddress {
    /// The connection manager knows nothing of IPv4-mapped addresses, so they become IPv4.
    pub fn new(addr: SocketAddr) -> Self {
        let port = addr.port().to_be();
        match addr.ip().to_canonical() {
            IpAddr::V4(ip) => Self {
                v4: libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: port,
                    sin_addr: libc::in_addr {
                        s_addr: ip.to_bits().to_be(),
                    },
                    sin_zero: [0; 8],
                },
            },
            IpAddr::V6(ip) => {
                let (sin6_flowinfo, sin6_scope_id) = match addr {
                    SocketAddr::V6(addr) => (addr.flowinfo(), addr.scope_id()),
                    SocketAddr::V4(_) => (0, 0),
                };
                Self {
                    v6: libc::sockaddr_in6 {
                        sin6_family: libc::AF_INET6 as _,
                        sin6_port: port,
                        sin6_flowinfo,
                        sin6_addr: libc::in6_addr {
                            s6_addr: ip.octets(),
                        },
                        sin6_scope_id,
                    },
                }
            }
        }
    }

    pub fn as_mut_ptr(&mut self) -> *mut sockaddr {
        (&raw mut *self).cast()
    }
}

/// The address, if it is of an IP family.
///
/// # Safety
///
/// `addr` must point to an aligned socket address that is as long as its family says.
pub unsafe fn read(addr: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the family comes first in every address, and says which type the rest has.
    unsafe {
        match i32::from((*addr).sa_family) {
            libc::AF_INET => {
                let v4 = addr.cast::<libc::sockaddr_in>().read();
                let ip = v4.sin_addr.s_addr.to_ne_bytes();
                Some((ip, u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = addr.cast::<libc::sockaddr_in6>().read();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Some(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(text: &str) -> String {
        let mut addr = CAddress::new(text.parse().unwrap());
        // SAFETY: a `CAddress` is a whole address.
        unsafe { read(addr.as_mut_ptr().cast()) }
            .unwrap()
            .to_string()
    }

    #[test]
    fn addresses_survive_and_mapped_ones_become_ipv4() {
        for text in ["192.0.2.1:7471", "[2001:db8::1]:1", "[fe80::1%3]:258"] {
            assert_eq!(round_trip(text), text);
        }
        assert_eq!(round_trip("[::ffff:192.0.2.1]:80"), "192.0.2.1:80");
    }
}
