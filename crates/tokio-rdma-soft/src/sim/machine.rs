//! One host as its own programs see it: a provider, and the carrier of its connections.

use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use tokio_rdma_device::{
    self as api, CmId, Error, ErrorKind, EventSink, Pending, Provider, Result, Watcher,
};

use super::fabric::Fabric;
use super::round::SimLink;
use super::site::{Binding, Listener, Site};
use crate::engine::{Connection, Hooks, Phase};
use crate::handles::Id;
use crate::lock;
use crate::node::{Carrier, Node, State};

pub(super) struct SimProvider(pub(super) Arc<Machine>);

impl Provider for SimProvider {
    fn devices(&self) -> Vec<Arc<dyn api::Device>> {
        let devices = self.0.site.devices().into_iter();
        let present = devices.filter(|device| !device.is_removed());
        present.map(|device| device as _).collect()
    }

    fn on_change(&self, watcher: Weak<dyn Watcher>) {
        self.0.site.watchers.add(watcher);
    }

    fn has_loopback(&self) -> bool {
        false
    }

    fn create_id(&self, sink: EventSink) -> Pending<Arc<dyn CmId>> {
        let id = Id::adopt(self.0.node(Connection::default()));
        id.set_sink(sink);
        Pending::ready(Ok(id))
    }
}

impl fmt::Debug for SimProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimProvider")
            .field(&self.0.site.address(0))
            .finish()
    }
}

/// The carrier of one host's connections.
pub(super) struct Machine {
    pub(super) fabric: Arc<Fabric>,
    pub(super) site: Arc<Site>,
}

/// Keeps an id in its host's table for as long as it exists.
pub(super) struct Membership(Arc<Site>, u64);

impl Drop for Membership {
    fn drop(&mut self) {
        lock(&self.0.tables).nodes.remove(&self.1);
    }
}

impl Machine {
    pub(super) fn node(self: &Arc<Self>, connection: Connection) -> Arc<Node<Self>> {
        let serial = self.fabric.serials.fetch_add(1, Ordering::Relaxed);
        let link = SimLink::new(Membership(Arc::clone(&self.site), serial));
        let node = Node::new(Arc::clone(self), serial, connection, link);
        lock(&self.site.tables)
            .nodes
            .insert(serial, Arc::downgrade(&node));
        node
    }
}

/// To the kernel's connection manager, a loopback address is one more wildcard.
fn binding(addr: SocketAddr) -> Binding {
    (
        addr.port(),
        Some(addr.ip()).filter(|ip| !ip.is_unspecified() && !ip.is_loopback()),
    )
}

impl Carrier for Machine {
    type Link = SimLink;

    fn hooks(&self) -> Arc<dyn Hooks> {
        self.site.rig.clone()
    }

    fn bind(node: &Arc<Node<Self>>, state: &mut State<Self>, mut addr: SocketAddr) -> Result<()> {
        let site = &node.carrier.site;
        let device = binding(addr).1.map(|ip| {
            site.device_at(ip).ok_or_else(|| {
                let message =
                    format!("cannot bind to {addr}: no device of this host has that address");
                Error::new(ErrorKind::AddrNotAvailable, message)
            })
        });
        let device = device.transpose()?;
        let mut tables = lock(&site.tables);
        if addr.port() == 0 {
            addr.set_port(tables.ephemeral_port().ok_or_else(|| {
                Error::new(
                    ErrorKind::Exhausted,
                    "listeners have taken every ephemeral port",
                )
            })?);
        }
        tables.check_free(binding(addr))?;
        (state.connection.local, state.connection.device) = (Some(addr), device);
        Ok(())
    }

    fn listen(node: &Arc<Node<Self>>, state: &mut State<Self>) -> Result<()> {
        let binding = binding(state.connection.local.expect("a bound id has an address"));
        let mut tables = lock(&node.carrier.site.tables);
        tables.check_free(binding)?;
        let listener = Listener {
            node: Arc::downgrade(node),
            device: state
                .connection
                .device
                .as_ref()
                .map(|device| device.info.id),
        };
        tables.listeners.insert(binding, listener);
        state.link.binding = Some(binding);
        Ok(())
    }

    fn resolve(
        &self,
        State { connection, .. }: &mut State<Self>,
        to: SocketAddr,
    ) -> Result<(), i32> {
        let destination = binding(to).1.ok_or(libc::ENODEV)?;
        if !lock(&self.fabric.topology).sites.contains_key(&destination) {
            return Err(libc::ETIMEDOUT);
        }
        let site = &self.site;
        let (ip, device) = match connection.local.and_then(|local| binding(local).1) {
            Some(ip) => site.device_at(ip).map(|device| (ip, device)),
            None => [destination]
                .into_iter()
                .chain(site.addresses())
                .find_map(|ip| Some((ip, site.device_at(ip)?))),
        }
        .ok_or(libc::ENODEV)?;
        if site.faults().port_down {
            return Err(libc::ENETUNREACH);
        }
        let port = match connection.local {
            Some(local) => local.port(),
            None => lock(&site.tables)
                .ephemeral_port()
                .ok_or(libc::EADDRNOTAVAIL)?,
        };
        connection.local = Some(SocketAddr::new(ip, port));
        connection.device = Some(device);
        Ok(())
    }

    fn dial(&self, _: &mut State<Self>, _: SocketAddr) -> Result<()> {
        // The request finds its listener when it arrives.
        Ok(())
    }

    fn follow_up(node: &Arc<Node<Self>>, state: &mut State<Self>) -> bool {
        let closed = state.connection.phase() == Phase::Closed;
        if let Some(binding) = state.link.binding.take_if(|_| closed) {
            lock(&node.carrier.site.tables).listeners.remove(&binding);
        }
        true
    }

    fn schedule(&self, node: Arc<Node<Self>>) {
        self.fabric.schedule(node);
    }
}
