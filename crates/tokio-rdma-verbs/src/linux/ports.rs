//! Which network interfaces, and so which addresses, lead to a port.
#![expect(unsafe_code, reason = "it walks the list from getifaddrs")]

use std::ffi::CStr;
use std::net::IpAddr;
use std::path::Path;
use std::{fs, ptr};

use tokio_rdma_device::Transport;

use super::address;

/// A GID table has up to thousands of entries and fills from the start, so this many empty ones in
/// a row are taken for its end.
const LONGEST_GAP: usize = 32;

/// The interfaces of the port whose sysfs folder is `port`, its own before its VLANs.
pub(super) fn interfaces(port: &Path, net: &Path, transport: Transport) -> Vec<String> {
    let mut names = Vec::new();
    let (mut index, mut end) = (0, LONGEST_GAP);
    while index < end {
        if let Some(name) = read(&port.join(format!("gid_attrs/ndevs/{index}"))) {
            end = index + 1 + LONGEST_GAP;
            if !names.contains(&name) {
                names.push(name);
            }
        }
        index += 1;
    }
    if names.is_empty() {
        names = by_hardware_address(port, net, transport).unwrap_or_default();
    }
    names
}

/// IPoIB's 20-byte hardware address ends in the port's GID, and an iWARP GID starts with the MAC.
fn by_hardware_address(port: &Path, net: &Path, transport: Transport) -> Option<Vec<String>> {
    let digits = |path: &Path| read(path).map(|text| text.replace(':', ""));
    let gid = digits(&port.join("gids/0"))?;
    let guid = gid.get(16..)?;
    let entries = fs::read_dir(net).ok()?.flatten();
    let matching = entries.filter(|entry| {
        digits(&entry.path().join("address")).is_some_and(|address| match transport {
            Transport::InfiniBand => address.len() == 40 && address.ends_with(guid),
            Transport::Iwarp => address.len() == 12 && gid.starts_with(&address),
        })
    });
    let mut names: Vec<_> = matching
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    Some(names)
}

fn read(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The addresses of this host's interfaces.
pub(super) struct HostAddresses(Vec<(String, IpAddr)>);

impl HostAddresses {
    pub fn query() -> Self {
        let mut found = Vec::new();
        let mut list = ptr::null_mut();
        // SAFETY: on success the list, its names and its addresses are valid until `freeifaddrs`.
        unsafe {
            if libc::getifaddrs(&raw mut list) != 0 {
                let error = std::io::Error::last_os_error();
                tracing::warn!(%error, "cannot list the addresses of this host");
                return Self(found);
            }
            let mut next = list;
            while let Some(entry) = next.as_ref() {
                if !entry.ifa_addr.is_null()
                    && let Some(addr) = address::read(entry.ifa_addr)
                {
                    let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
                    found.push((label.into_owned(), addr.ip()));
                }
                next = entry.ifa_next;
            }
            libc::freeifaddrs(list);
        }
        Self(found)
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|&(_, own)| own == ip)
    }

    /// Those on `interfaces`, IPv4 first, without link-local IPv6 ones.
    pub fn on(&self, interfaces: &[String]) -> Vec<IpAddr> {
        // The label of an alias is `eth0:1`.
        let owns = |label: &str| {
            interfaces
                .iter()
                .any(|name| label.split(':').next() == Some(name))
        };
        let owned = self.0.iter().filter(|(label, _)| owns(label));
        let mut addresses: Vec<_> = owned.map(|&(_, ip)| ip).collect();
        addresses.retain(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
        addresses.sort_by_key(IpAddr::is_ipv6);
        addresses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interfaces_in(files: &[(&str, &str)], transport: Transport) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        interfaces(root.path(), &root.path().join("net"), transport)
    }

    #[test]
    fn roce_names_its_interfaces_in_a_table_with_gaps() {
        let files = [
            ("gid_attrs/ndevs/0", "eth0"),
            ("gid_attrs/ndevs/30", "eth0"),
            ("gid_attrs/ndevs/60", "eth0.5"),
        ];
        assert_eq!(
            interfaces_in(&files, Transport::InfiniBand),
            ["eth0", "eth0.5"]
        );
    }

    #[test]
    fn ipoib_and_iwarp_are_found_by_hardware_address() {
        let ipoib = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:bc";
        let (ours, other) = (format!("{ipoib}:d1"), format!("{ipoib}:d2"));
        let mut files = [
            ("gids/0", "fe80:0000:0000:0000:0002:c903:000a:bcd1"),
            ("net/ib0/address", &ours),
            ("net/ib1/address", &other),
            ("net/eth0/address", "52:54:00:12:34:56"),
        ];
        assert_eq!(interfaces_in(&files, Transport::InfiniBand), ["ib0"]);
        files[0].1 = "5254:0012:3456:0000:0000:0000:0000:0000";
        assert_eq!(interfaces_in(&files, Transport::Iwarp), ["eth0"]);
    }

    #[test]
    fn addresses_come_ipv4_first_and_without_link_local_ones() {
        let all = [
            ("eth0", "2001:db8::1"),
            ("eth0", "fe80::1"),
            ("eth01", "192.0.2.9"),
            ("eth0:1", "192.0.2.1"),
        ];
        let host = HostAddresses(
            all.map(|(name, ip)| (name.into(), ip.parse().unwrap()))
                .into(),
        );
        assert_eq!(
            format!("{:?}", host.on(&["eth0".into()])),
            "[192.0.2.1, 2001:db8::1]"
        );
    }
}
