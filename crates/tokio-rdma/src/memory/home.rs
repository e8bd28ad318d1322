//! The one device through which a region's atomics go.
//!
//! Under `ATOMIC_HCA`, atomics exclude each other only within one device.

use std::net::IpAddr;
use std::sync::Arc;

use tokio_rdma_device::{AtomicCap, Device};

use crate::base::capability::addresses;
use crate::base::error::{Error, ErrorKind, Result};

pub(super) struct Home {
    device: Arc<dyn Device>,
    /// The addresses that it had when it was last used. A device that later has one is its successor.
    addresses: Vec<IpAddr>,
}

/// On what terms a device may run atomics on the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DeviceRole {
    /// It is the home.
    Home,
    /// Both it and the home have `ATOMIC_GLOB`.
    Beside,
    /// It has taken the home's place, and may serve the region once the home has let go of it.
    Successor,
}

impl Home {
    pub(super) fn new(device: &Arc<dyn Device>) -> Self {
        Self {
            device: Arc::clone(device),
            addresses: addresses(&**device),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.device.info().name
    }

    pub(super) fn admit(&self, other: &dyn Device) -> Result<DeviceRole> {
        let (home, info) = (self.device.info(), other.info());
        if home.id == info.id {
            return Ok(DeviceRole::Home);
        }
        if home.atomic_cap == AtomicCap::Global && info.atomic_cap == AtomicCap::Global {
            return Ok(DeviceRole::Beside);
        }
        if self.is_succeeded_by(other) {
            return Ok(DeviceRole::Successor);
        }
        let message = format!(
            "the region's atomics go through {0}, and those through a second device, {1}, would \
             race with them: connect to an address of {0} (only ATOMIC_GLOB devices can share words)",
            home.name, info.name
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// A card that is reset comes back under its name, and a bond that fails over or is formed
    /// moves its addresses. Any other device is no successor, or a stray client that arrived during
    /// a reset would take the region from all the others.
    fn is_succeeded_by(&self, other: &dyn Device) -> bool {
        let has_an_old_address = |device| {
            addresses(device)
                .iter()
                .any(|ip| self.addresses.contains(ip))
        };
        match self.device.is_removed() {
            true => other.info().name == self.name() || has_an_old_address(other),
            false => has_an_old_address(other) && !has_an_old_address(&*self.device),
        }
    }
}
