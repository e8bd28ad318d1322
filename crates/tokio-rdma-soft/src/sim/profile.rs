//! The kinds of host that a network can have.

use std::net::IpAddr;

use tokio_rdma_device::{AtomicCap, DeviceInfo, Engine, Transport};

use crate::engine::describe;

/// What a host's devices are like. The fields are those of [`DeviceInfo`], and each is brought
/// into the range that it has there.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "`DeviceInfo` explains them")]
pub struct Profile {
    /// How many devices the host has, each with an address of its own; at least 1.
    pub devices: u8,
    /// iWARP has no atomics, whatever `atomic_cap` says.
    pub transport: Transport,
    pub atomic_cap: AtomicCap,
    pub max_initiator_depth: u8,
    pub max_responder_resources: u8,
    pub max_queue_depth: u32,
    pub max_segments: u32,
    pub max_read_segments: u32,
    pub max_completions: u32,
    pub completion_vectors: u32,
    pub max_message: u32,
    /// The host's `RLIMIT_MEMLOCK`, to which registrations and queues are charged.
    pub max_locked_memory: usize,
    /// Has the last word on the description of each device, which it is given with its index.
    pub adjust: fn(u8, &mut DeviceInfo),
}

impl Default for Profile {
    /// One InfiniBand device with `ATOMIC_HCA` and generous limits.
    fn default() -> Self {
        Self {
            devices: 1,
            transport: Transport::InfiniBand,
            atomic_cap: AtomicCap::Hca,
            max_initiator_depth: 128,
            max_responder_resources: 128,
            max_queue_depth: 1 << 15,
            max_segments: 32,
            max_read_segments: 32,
            max_completions: 1 << 22,
            completion_vectors: 1,
            max_message: 1 << 30,
            max_locked_memory: usize::MAX,
            adjust: |_, _| {},
        }
    }
}

impl Profile {
    /// An iWARP device, whose READs have one segment.
    pub fn iwarp() -> Self {
        Self {
            transport: Transport::Iwarp,
            max_read_segments: 1,
            ..Self::default()
        }
    }

    pub(super) fn describe(&self, index: u8, address: IpAddr) -> DeviceInfo {
        let mut info = DeviceInfo {
            transport: self.transport,
            atomic_cap: match self.transport {
                Transport::InfiniBand => self.atomic_cap,
                Transport::Iwarp => AtomicCap::None,
            },
            max_initiator_depth: self.max_initiator_depth.min(254),
            max_responder_resources: self.max_responder_resources.min(254),
            max_queue_depth: self.max_queue_depth.max(1),
            max_segments: self.max_segments.max(1),
            max_read_segments: self.max_read_segments.min(self.max_segments).max(1),
            max_completions: self.max_completions.max(1),
            completion_vectors: self.completion_vectors.max(1),
            max_message: self.max_message.max(8),
            ..describe(format!("sim{index}"), Engine::Simulated, address)
        };
        (self.adjust)(index, &mut info);
        info
    }
}
