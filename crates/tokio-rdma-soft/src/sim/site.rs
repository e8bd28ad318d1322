//! One host as the network sees it: its devices, its ports and its ids.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tokio_rdma_device::{Error, ErrorKind, Result, Watchers};

use super::Profile;
use super::fabric::Fabric;
use super::machine::Machine;
use super::rig::{Faults, Rig};
use crate::engine::{Device, Execution};
use crate::lock;
use crate::node::Node;

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

/// The state of one host, from its boot to its crash.
pub(super) struct Site {
    /// Counted from 1, and kept over a restart.
    pub(super) number: u16,
    pub(super) profile: Profile,
    /// By index. A removed device stays until it is restored.
    devices: Mutex<Vec<Arc<Device>>>,
    pub(super) watchers: Watchers,
    pub(super) rig: Arc<Rig>,
    pub(super) tables: Mutex<Tables>,
}

/// A port, and its address unless that is the wildcard.
pub(super) type Binding = (u16, Option<IpAddr>);

#[derive(Default)]
pub(super) struct Tables {
    pub(super) nodes: BTreeMap<u64, Weak<Node<Machine>>>,
    pub(super) listeners: BTreeMap<Binding, Listener>,
    ports_given: usize,
}

pub(super) struct Listener {
    pub(super) node: Weak<Node<Machine>>,
    /// The id of the only device through which it hears, unless its address is the wildcard.
    pub(super) device: Option<u64>,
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
        let site = Self {
            number,
            profile,
            devices: Mutex::default(),
            watchers: Watchers::default(),
            rig,
            tables: Mutex::default(),
        };
        let devices = (0..site.device_count()).map(|index| site.new_device(index, fabric));
        *lock(&site.devices) = devices.collect();
        site
    }

    fn device_count(&self) -> usize {
        self.profile.devices.max(1).into()
    }

    fn new_device(&self, index: usize, fabric: &Fabric) -> Arc<Device> {
        let mut info = self.profile.describe(index as u8, self.address(index));
        info.ports[0].active = !self.faults().port_down;
        let first_key = lock(&fabric.agenda).rng.u32(..);
        Device::new(info, Execution::Deferred, first_key, self.rig.clone())
    }

    /// All its devices by index, the removed ones too.
    pub(super) fn devices(&self) -> Vec<Arc<Device>> {
        lock(&self.devices).clone()
    }

    /// Puts a new device, with the same name and address, in the place of a removed one.
    pub(super) fn replace_device(&self, index: usize, fabric: &Fabric) {
        let successor = self.new_device(index, fabric);
        lock(&self.devices)[index] = successor;
    }

    pub(super) fn address(&self, device: usize) -> IpAddr {
        address(self.number, device as u8)
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        (0..self.device_count()).map(|device| self.address(device))
    }

    /// The device that has this address, unless it has been removed.
    pub(super) fn device_at(&self, ip: IpAddr) -> Option<Arc<Device>> {
        let devices = lock(&self.devices);
        let mut present = devices.iter().filter(|device| !device.is_removed());
        present
            .find(|device| lock(&device.port).addresses.contains(&ip))
            .cloned()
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
        let device = self.device_at(addr.ip())?.info.id;
        let tables = lock(&self.tables);
        let bindings = [(addr.port(), Some(addr.ip())), (addr.port(), None)];
        let mut listeners = bindings
            .iter()
            .filter_map(|binding| tables.listeners.get(binding));
        let hearing = listeners.find(|listener| listener.device.is_none_or(|own| own == device));
        hearing?.node.upgrade()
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
