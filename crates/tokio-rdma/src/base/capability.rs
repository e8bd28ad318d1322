//! Checks of what a device can do.

use std::net::IpAddr;

use tokio_rdma_device::{self as dev, DeviceInfo};

use crate::base::error::{Error, ErrorKind, Result};

/// The first address of an active port.
pub(crate) fn reachable_ip(device: &DeviceInfo) -> Option<IpAddr> {
    device
        .ports
        .iter()
        .filter(|port| port.active)
        .find_map(|port| port.addresses.first().copied())
}

/// Checks that connections through `device` can carry atomics.
pub(crate) fn require_atomics(device: &DeviceInfo) -> Result<()> {
    let why = match (device.atomic_cap, device.transport) {
        (dev::AtomicCap::None, _) => "its atomic_cap is ATOMIC_NONE",
        (_, dev::Transport::Iwarp) => {
            "whatever its atomic_cap, iWARP's connection manager never grants the right to them"
        }
        _ => return Ok(()),
    };
    let message = format!(
        "device {} cannot do atomics: {why}; use an InfiniBand or RoCE device that has them, or \
         keep to READ, WRITE and SEND",
        device.name
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}
