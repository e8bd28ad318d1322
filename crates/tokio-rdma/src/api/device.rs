//! Devices and what they can do.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use tokio_rdma_device::{self as dev, PortInfo};

/// An RDMA device, from [`Endpoint::devices`](crate::Endpoint::devices) or a connection.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn dev::Device>);

/// How far a device's atomics are atomic. It prints as `ibv_devinfo` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicCap {
    /// It has no atomics.
    None,
    /// They are atomic among operations through this one device.
    Hca,
    /// They are atomic against CPUs and other devices too.
    Global,
}

/// The protocol family of a device, which decides what can be ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand and RoCE.
    InfiniBand,
    /// iWARP.
    Iwarp,
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// An InfiniBand subnet.
    InfiniBand,
    /// Ethernet, for RoCE or iWARP.
    Ethernet,
    /// TCP or memory, for the software device.
    Virtual,
}

/// One port of a [`Device`], as it was when [`Device::ports`] was called.
#[derive(Clone, Debug)]
pub struct Port(PortInfo);

impl Device {
    /// Such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0.info().name
    }

    /// Whether it is a card, and not Soft-RoCE, Soft-iWARP or this crate's software device.
    pub fn is_hardware(&self) -> bool {
        self.0.info().engine == dev::Engine::Hardware
    }

    /// Its protocol family.
    pub fn transport(&self) -> Transport {
        match self.0.info().transport {
            dev::Transport::InfiniBand => Transport::InfiniBand,
            dev::Transport::Iwarp => Transport::Iwarp,
        }
    }

    /// Its `atomic_cap`.
    pub fn atomic_cap(&self) -> AtomicCap {
        match self.0.info().atomic_cap {
            dev::AtomicCap::None => AtomicCap::None,
            dev::AtomicCap::Hca => AtomicCap::Hca,
            dev::AtomicCap::Global => AtomicCap::Global,
        }
    }

    /// The highest `initiator_depth` of one connection (`max_qp_init_rd_atom`).
    pub fn max_initiator_depth(&self) -> u8 {
        self.0.info().max_initiator_depth
    }

    /// The highest `responder_resources` of one connection (`max_qp_rd_atom`).
    pub fn max_responder_resources(&self) -> u8 {
        self.0.info().max_responder_resources
    }

    /// The longest SEND in bytes. A longer READ or WRITE is split.
    pub fn max_message_size(&self) -> usize {
        self.0.info().max_message as usize
    }

    /// Its ports as they are now.
    pub fn ports(&self) -> Vec<Port> {
        self.0.ports().into_iter().map(Port).collect()
    }
}

impl Port {
    /// Counted from 1.
    pub fn number(&self) -> u8 {
        self.0.number
    }

    /// Whether its state is `PORT_ACTIVE`.
    pub fn is_active(&self) -> bool {
        self.0.active
    }

    /// What it is plugged into.
    pub fn link_layer(&self) -> LinkLayer {
        match self.0.link_layer {
            dev::LinkLayer::InfiniBand => LinkLayer::InfiniBand,
            dev::LinkLayer::Ethernet => LinkLayer::Ethernet,
            dev::LinkLayer::Virtual => LinkLayer::Virtual,
        }
    }

    /// The active MTU in bytes.
    pub fn mtu(&self) -> usize {
        self.0.mtu as usize
    }

    /// The network interface that gives it addresses.
    pub fn interface(&self) -> Option<&str> {
        self.0.interface.as_deref()
    }

    /// The addresses at which peers can reach it, IPv4 first, without link-local ones.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.0.addresses
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

impl fmt::Display for AtomicCap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "ATOMIC_NONE",
            Self::Hca => "ATOMIC_HCA",
            Self::Global => "ATOMIC_GLOB",
        })
    }
}
