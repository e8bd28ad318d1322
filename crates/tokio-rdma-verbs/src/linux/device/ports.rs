//! The state of a device's ports, and the interfaces and addresses that lead to them.
#![expect(unsafe_code, reason = "it queries ports and GID tables")]

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::{fs, io, mem};

use tokio_rdma_device::{LinkLayer, PortInfo, Transport};

use super::list::Listed;
use crate::linux::host::interfaces::Interfaces;
use crate::linux::sys::{self, Raw, api};

type Gid = [u8; 16];

/// How the GIDs of a port relate to its network interfaces.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Addressing {
    /// Each IP address is a GID. So is a link-local address that is made from the MAC address.
    Roce,
    /// The hardware address of an IPoIB interface ends in the GUID, as the first GID does.
    Ipoib,
    /// The only GID starts with the MAC address.
    Iwarp,
}

/// The attributes of each port of an open device.
pub fn attributes(
    context: Raw<sys::ibv_context>,
    count: u8,
) -> io::Result<Vec<sys::ibv_port_attr>> {
    // SAFETY: the struct is all integers, and starts with the older one that the query writes.
    let query = |number| unsafe {
        let mut port: sys::ibv_port_attr = mem::zeroed();
        sys::check((api().ibv_query_port)(
            context.get(),
            number,
            (&raw mut port).cast(),
        ))?;
        Ok(port)
    };
    (1..=count).map(query).collect()
}

/// Describes the `count` ports of `device`, which is open as `context`.
pub fn query(
    context: Raw<sys::ibv_context>,
    device: &Listed,
    count: u8,
    host: &Interfaces,
) -> io::Result<Vec<PortInfo>> {
    let attributes = attributes(context, count)?;
    let tables = gid_tables(context, &attributes);
    let ports = (1..=count).zip(&attributes).zip(tables);
    let describe = |((number, port), gids): ((u8, &sys::ibv_port_attr), Vec<Gid>)| {
        let is_ethernet = u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        let (link_layer, addressing) = match (device.transport, is_ethernet) {
            (Some(Transport::Iwarp), _) => (LinkLayer::Ethernet, Addressing::Iwarp),
            (_, true) => (LinkLayer::Ethernet, Addressing::Roce),
            (_, false) => (LinkLayer::InfiniBand, Addressing::Ipoib),
        };
        let (interface, addresses) = match gids.is_empty() {
            true => (interface_in_sysfs(&device.sysfs, number, host), Vec::new()),
            false => locate(addressing, &gids, host),
        };
        PortInfo {
            number,
            active: port.state == sys::IBV_PORT_ACTIVE,
            link_layer,
            mtu: 128 << port.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            megabits_per_second: speed(port.active_speed, port.active_width),
            interface,
            addresses,
        }
    };
    Ok(ports.map(describe).collect())
}

/// The GIDs that are in use on each port. A table can have holes of any size.
fn gid_tables(context: Raw<sys::ibv_context>, ports: &[sys::ibv_port_attr]) -> Vec<Vec<Gid>> {
    let mut tables = vec![Vec::new(); ports.len()];
    // SAFETY: GIDs and their entries are all integers, and each query is told how much room it has.
    unsafe {
        let room = ports
            .iter()
            .map(|port| port.gid_tbl_len.max(0) as usize)
            .sum();
        let mut entries = vec![mem::zeroed::<sys::ibv_gid_entry>(); room];
        let size = size_of::<sys::ibv_gid_entry>();
        let count = api()
            ._ibv_query_gid_table
            .map(|query| query(context.get(), entries.as_mut_ptr(), room, 0, size))
            .and_then(|count| usize::try_from(count).ok());
        for ((number, port), table) in (1..=u8::MAX).zip(ports).zip(&mut tables) {
            if let Some(count) = count {
                let own = entries
                    .iter()
                    .take(count)
                    .filter(|it| it.port_num == number.into());
                table.extend(own.map(|entry| entry.gid.raw));
                continue;
            }
            // An older library has only this call, which costs a system call for each entry.
            table.extend((0..port.gid_tbl_len).filter_map(|index| {
                let mut gid: sys::ibv_gid = mem::zeroed();
                let status = (api().ibv_query_gid)(context.get(), number, index, &raw mut gid);
                (status == 0 && gid.raw != Gid::default()).then_some(gid.raw)
            }));
        }
    }
    tables
}

/// The interface of a port that has `gids`, and its addresses: IPv4 first, and no link-local ones.
///
/// Interfaces are found by their addresses and never by name. The names that the kernel gives with
/// the GIDs can be those of another network namespace, whose `eth0` is not ours.
fn locate(
    addressing: Addressing,
    gids: &[Gid],
    host: &Interfaces,
) -> (Option<String>, Vec<IpAddr>) {
    let first = &gids[0];
    let is_port = |address: &[u8]| match (addressing, address) {
        (Addressing::Roce, &[a, b, c, d, e, f]) => first[8..] == [a ^ 2, b, c, 0xff, 0xfe, d, e, f],
        (Addressing::Ipoib, _) => address.len() == 20 && address.ends_with(&first[8..]),
        (Addressing::Iwarp, _) => address.len() == 6 && first.starts_with(address),
        _ => false,
    };
    let by_hardware = || host.hardware.iter().filter(|(_, address)| is_port(address));
    let leads_here = |(name, ip): &&(String, IpAddr)| match (addressing, *ip) {
        (_, IpAddr::V6(ip)) if ip.is_unicast_link_local() => false,
        (Addressing::Roce, ip) => gids
            .iter()
            .any(|&gid| Ipv6Addr::from(gid).to_canonical() == ip),
        _ => by_hardware().any(|(own, _)| own == name),
    };
    let mut own: Vec<_> = host.ips.iter().filter(leads_here).collect();
    own.sort_by_key(|(_, ip)| ip.is_ipv6());
    let with_address = own.first().map(|(name, _)| name);
    let interface = with_address.or_else(|| by_hardware().map(|(name, _)| name).next());
    (interface.cloned(), own.iter().map(|&&(_, ip)| ip).collect())
}

/// The interface of a port that has no GID, as a RoCE port has none while its interface is off.
fn interface_in_sysfs(device: &Path, port: u8, host: &Interfaces) -> Option<String> {
    let read = |path: &Path| Some(fs::read_to_string(path).ok()?.trim().to_owned());
    let of_card = || {
        let mut interfaces = fs::read_dir(device.join("device/net")).ok()?.flatten();
        let index = Some((port - 1).to_string());
        let own = interfaces.find(|entry| read(&entry.path().join("dev_port")) == index)?;
        own.file_name().into_string().ok()
    };
    let name = read(&device.join("parent")).or_else(of_card);
    name.filter(|name| host.has_interface(name))
}

/// Megabits a second, from the codes of `ibv_port_attr`, or 0 for a code that is not known.
fn speed(active_speed: u8, active_width: u8) -> u32 {
    let of_lane = match active_speed {
        1 => 2_500,
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 0,
    };
    let lanes = match active_width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    };
    of_lane * lanes
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: [u8; 6] = [0x52, 0x54, 0, 0x12, 0x34, 0x56];
    const GID_OF_MAC: &str = "fe80::5054:ff:fe12:3456";

    fn host() -> Interfaces {
        let ipoib = |guid: u8| [&[0; 12][..], &[0, 2, 0xc9, 3, 0, 0, 0, guid]].concat();
        let ips = [
            ("eth0", "2001:db8::1"),
            ("eth0", GID_OF_MAC),
            ("eth0", "192.0.2.1"),
            ("eth1", "192.0.2.9"),
            ("ib0", "198.51.100.1"),
            ("ib1", "198.51.100.2"),
        ];
        Interfaces {
            ips: ips
                .map(|(name, ip)| (name.into(), ip.parse().unwrap()))
                .into(),
            hardware: vec![
                ("eth0".into(), MAC.into()),
                ("ib0".into(), ipoib(1)),
                ("ib1".into(), ipoib(2)),
            ],
        }
    }

    fn located(addressing: Addressing, gids: &[&str]) -> String {
        let parse = |gid: &&str| gid.parse::<Ipv6Addr>().unwrap().octets();
        let gids: Vec<_> = gids.iter().map(parse).collect();
        let (interface, addresses) = locate(addressing, &gids, &host());
        format!("{} {addresses:?}", interface.as_deref().unwrap_or("none"))
    }

    #[test]
    fn a_roce_port_has_the_addresses_that_are_its_gids() {
        let all = [GID_OF_MAC, "2001:db8::1", "::ffff:192.0.2.1"];
        assert_eq!(
            located(Addressing::Roce, &all),
            "eth0 [192.0.2.1, 2001:db8::1]"
        );
        assert_eq!(located(Addressing::Roce, &all[..1]), "eth0 []");
    }

    #[test]
    fn a_container_gets_its_own_addresses_and_not_those_of_the_host() {
        let of_host = ["fe80::5054:ff:fe00:1", "::ffff:192.0.2.50"];
        assert_eq!(located(Addressing::Roce, &of_host), "none []");
        let with_macvlan = [&of_host[..], &["::ffff:192.0.2.9"]].concat();
        assert_eq!(located(Addressing::Roce, &with_macvlan), "eth1 [192.0.2.9]");
    }

    #[test]
    fn ipoib_and_iwarp_are_found_by_hardware_address() {
        assert_eq!(
            located(Addressing::Ipoib, &["fe80::2:c903:0:2"]),
            "ib1 [198.51.100.2]"
        );
        assert_eq!(
            located(Addressing::Iwarp, &["5254:12:3456::"]),
            "eth0 [192.0.2.1, 2001:db8::1]"
        );
    }

    #[test]
    fn a_port_without_gids_is_found_in_sysfs() {
        let card = tempfile::tempdir().unwrap();
        for (name, index) in [("ib0", "0\n"), ("ib1", "1\n"), ("moved", "2\n")] {
            let folder = card.path().join("device/net").join(name);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("dev_port"), index).unwrap();
        }
        let interface = |port| interface_in_sysfs(card.path(), port, &host());
        assert_eq!([interface(2), interface(3)], [Some("ib1".into()), None]);
    }
}
