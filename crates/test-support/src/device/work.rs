//! Work requests for the send queue.

use tokio_rdma_device::{Opcode, Remote, Segment, SendFlags};

/// A request, with its segments. It is signalled unless said otherwise.
#[derive(Clone, Debug)]
pub struct Work {
    pub(super) id: u64,
    pub(super) opcode: Opcode,
    pub(super) flags: SendFlags,
    pub(super) segments: Vec<Segment>,
}

impl Work {
    pub fn new(opcode: Opcode, segments: &[Segment]) -> Self {
        Self {
            id: 0xA1B2_C3D4_E5F6_0718,
            opcode,
            flags: SendFlags::SIGNALED,
            segments: segments.to_vec(),
        }
    }

    pub fn add(remote: Remote, addend: u64, prior: Segment) -> Self {
        Self::new(Opcode::FetchAdd { remote, addend }, &[prior])
    }

    pub fn swap(remote: Remote, expected: u64, new: u64, prior: Segment) -> Self {
        Self::new(
            Opcode::CompareSwap {
                remote,
                expected,
                new,
            },
            &[prior],
        )
    }

    pub fn read(remote: Remote, into: &[Segment]) -> Self {
        Self::new(Opcode::Read { remote }, into)
    }

    pub fn write(remote: Remote, from: &[Segment]) -> Self {
        let immediate = None;
        Self::new(Opcode::Write { remote, immediate }, from)
    }

    pub fn send(from: &[Segment]) -> Self {
        Self::new(Opcode::Send { immediate: None }, from)
    }

    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    pub fn with(mut self, flags: SendFlags) -> Self {
        self.flags |= flags;
        self
    }

    pub fn unsignalled(mut self) -> Self {
        self.flags -= SendFlags::SIGNALED;
        self
    }
}
