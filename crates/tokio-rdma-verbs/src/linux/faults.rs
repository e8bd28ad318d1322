//! Known faults of a device or of its provider library, as read in their source.

use std::path::Path;

use tokio_rdma_device::Transport;

use super::device::quirks::{BROADCOM, HUAWEI, INTEL};
use super::device::{GUID_CURE, VerbsDevice};
use super::host::interfaces;
use super::sys;
use crate::Fault;

/// A bug of one vendor's provider library.
struct Bug {
    vendor: u32,
    /// The first release of rdma-core that has it, and the first that does not.
    releases: std::ops::Range<u32>,
    effect: &'static str,
}

const BUGS: [Bug; 5] = [
    Bug {
        vendor: BROADCOM,
        releases: 0..47,
        effect: "fetch-and-add adds the wrong amount",
    },
    Bug {
        vendor: BROADCOM,
        releases: 47..57,
        effect: "small WRITEs and SENDs can arrive corrupted",
    },
    Bug {
        vendor: INTEL,
        releases: 0..44,
        effect: "a SEND with immediate data arrives empty",
    },
    Bug {
        vendor: HUAWEI,
        releases: 0..55,
        effect: "a fence does not wait for the data of a READ",
    },
    Bug {
        vendor: HUAWEI,
        releases: 0..61,
        effect: "a request can keep bits of an earlier one once the queue wraps",
    },
];

pub fn of(device: &VerbsDevice) -> Vec<Fault> {
    let mut faults = Vec::new();
    if !device.has_guid {
        faults.push(Fault::NoGuid { cure: GUID_CURE });
    }
    if let Some(installed) = sys::library_path().as_deref().and_then(release_of) {
        faults.extend(bugs(
            device.info.card_vendor,
            device.info.transport,
            installed,
        ));
    }
    let names = device
        .current_ports()
        .into_iter()
        .filter_map(|port| port.interface);
    let in_vrf = names.filter(|name| interfaces::is_in_vrf(name));
    faults.extend(in_vrf.map(|interface| Fault::InVrf { interface }));
    faults
}

fn bugs(vendor: Option<u32>, transport: Transport, installed: u32) -> impl Iterator<Item = Fault> {
    // Intel's cards have immediate data on RoCE only, and the other vendors have no iWARP.
    let vendor = vendor.filter(|_| transport == Transport::InfiniBand);
    BUGS.iter()
        .filter(move |bug| Some(bug.vendor) == vendor && bug.releases.contains(&installed))
        .map(move |bug| Fault::OldLibrary {
            installed,
            fixed_in: bug.releases.end,
            effect: bug.effect,
        })
}

/// The release of rdma-core, which is 44 for `libibverbs.so.1.14.44.0`. No call gives it.
fn release_of(library: &Path) -> Option<u32> {
    let versions = library
        .file_name()?
        .to_str()?
        .strip_prefix("libibverbs.so.1.")?;
    versions.split('.').nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_card_is_warned_up_to_its_least_release_and_no_further() {
        let count = |vendor, transport, release| bugs(Some(vendor), transport, release).count();
        for (vendor, least) in [(BROADCOM, 57), (INTEL, 44), (HUAWEI, 61)] {
            for release in 28..70 {
                let is_warned = count(vendor, Transport::InfiniBand, release) > 0;
                assert_eq!(is_warned, release < least, "{vendor:#x} with {release}");
            }
        }
        assert_eq!(count(HUAWEI, Transport::InfiniBand, 54), 2);
        assert_eq!(count(INTEL, Transport::Iwarp, 28), 0);
    }

    #[test]
    fn the_release_is_read_from_the_librarys_name() {
        let release = |name: &str| release_of(&Path::new("/usr/lib").join(name));
        assert_eq!(release("libibverbs.so.1.14.44.0"), Some(44));
        assert_eq!(release("libibverbs.so.1.8.28.0"), Some(28));
        assert_eq!(release("libibverbs.so.1"), None);
        assert_eq!(release("my-program"), None);
    }
}
