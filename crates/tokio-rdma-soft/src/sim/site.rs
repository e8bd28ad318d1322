//! One host as the network sees it: its devices, its ports and its ids.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tokio_rdma_device::{Error, ErrorKind, Result};

use super::Profile;
use super::fabric::Fabric;
use super::machine::Machine;
use super::rig::{Faults, Rig};
use crate::engine::{Device, Execution};
use crate::lock;
use crate::node::Node;

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

pub(super) struct Site {
    /// Counted from 1, and kept over a restart.
    pub(super) number: u16,
    pub(super) profile: Profile,
    pub(super) devices: Vec<Arc<Device>>,
    pub(super) rig: Arc<Rig>,
    pub(super) tables: Mutex<Tables>,
}

/// A port, and its address unless that is the wildcard.
pub(super) type Binding = (u16, Option<IpAddr>);

#[derive(Default)]
pub(super) struct Tables {
    pub(super) nodes: BTreeMap<u64, Weak<Node<Machine>>>,
    pub(super) listeners: BTreeMap<Binding, Weak<Node<Machine>>>,
    ports_given: usize,
}

fn address(number: u16, device: u8) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    Ipv4Addr::new(10, device, high, low).into()
}

impl Site {
    pub(super) fn new(number: u16, profile: Profile, fabric: &Arc<Fabric>) -> Self {
        let rig = Arc::new(Rig {
            fabric: Arc::downgrade(fabric),
            max_locked_memory: profile.max_locked_memory,
            ..Rig::default()
        });
        let rng = &mut lock(&fabric.agenda).rng;
        let devices = (0..profile.devices.max(1))
            .map(|index| profile.describe(index, address(number, index)))
            .map(|info| Device::new(info, Execution::Deferred, rng.u32(..), rig.clone()))
            .collect();
        Self {
            number,
            profile,
            devices,
            rig,
            tables: Mutex::default(),
        }
    }

    pub(super) fn address(&self, device: usize) -> IpAddr {
        address(self.number, device as u8)
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        (0..self.devices.len()).map(|device| self.address(device))
    }

    /// The device that has this address, unless it has been removed.
    pub(super) fn device_at(&self, ip: IpAddr) -> Option<&Arc<Device>> {
        let index = self.addresses().position(|own| own == ip)?;
        Some(&self.devices[index]).filter(|device| !device.is_removed())
    }

    pub(super) fn faults(&self) -> MutexGuard<'_, Faults> {
        lock(&self.rig.faults)
    }

    pub(super) fn is_on_line(&self) -> bool {
        let faults = self.faults();
        !faults.crashed && !faults.port_down
    }

    /// Names the path between two hosts, the same from either end.
    pub(super) fn pair_with(&self, other: &Self) -> (u16, u16) {
        (self.number.min(other.number), self.number.max(other.number))
    }

    /// Its ids, oldest first.
    pub(super) fn nodes(&self) -> Vec<Arc<Node<Machine>>> {
        lock(&self.tables)
            .nodes
            .values()
            .filter_map(Weak::upgrade)
            .collect()
    }

    pub(super) fn listener_at(&self, addr: SocketAddr) -> Option<Arc<Node<Machine>>> {
        let tables = lock(&self.tables);
        let bindings = [(addr.port(), Some(addr.ip())), (addr.port(), None)];
        bindings
            .iter()
            .find_map(|binding| tables.listeners.get(binding)?.upgrade())
    }
}

impl Tables {
    /// Refuses a binding that overlaps a listener's.
    pub(super) fn check_free(&self, (port, ip): Binding) -> Result<()> {
        let mut taken = self
            .listeners
            .range((port, None)..)
            .take_while(|((other, _), _)| *other == port);
        if taken.any(|((_, other), _)| ip.is_none() || other.is_none() || ip == *other) {
            let message =
                format!("another listener has port {port}: stop it, or choose another port");
            return Err(Error::new(ErrorKind::AddrInUse, message));
        }
        Ok(())
    }

    /// The next port in turn on which nothing listens.
    pub(super) fn ephemeral_port(&mut self) -> Option<u16> {
        EPHEMERAL_PORTS.into_iter().find_map(|_| {
            let port = EPHEMERAL_PORTS.start() + (self.ports_given % EPHEMERAL_PORTS.len()) as u16;
            self.ports_given += 1;
            self.check_free((port, None)).is_ok().then_some(port)
        })
    }
}
