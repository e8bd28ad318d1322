//! One end of a connection: its queue pair, its memory and its completions.
#![expect(unsafe_code, reason = "a post lends raw memory to the device")]

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_rdma_device::{
    Access, Completion, CompletionQueue, Memory, Opcode, PostError, ProtectionDomain, QueuePair,
    QueuePairSpec, QueueSizes, Registration, Remote, Segment, SendFlags, SendRequest, Status,
};

use crate::rig::{Id, PATIENCE, QUIET};

pub const SIZES: QueueSizes = QueueSizes {
    send: 32,
    receive: 8,
    segments: 3,
    inline: 64,
};

/// Registered memory that is never freed, so that no test can leave a device a dangling address.
pub struct Buffer {
    memory: Arc<Memory>,
    pub registration: Box<dyn Registration>,
}

impl Buffer {
    pub async fn new(domain: &dyn ProtectionDomain, content: &[u8], access: Access) -> Self {
        let memory = Arc::new(Memory::zeroed(content.len()).unwrap());
        memory.leak();
        memory.write(0, content).unwrap();
        let registration = domain.register(Arc::clone(&memory), access).await.unwrap();
        Self {
            memory,
            registration,
        }
    }

    pub fn remote(&self, offset: u64) -> Remote {
        Remote {
            addr: self.memory.addr() + offset,
            rkey: self.registration.rkey(),
        }
    }

    pub fn part(&self, offset: u64, len: u32) -> Segment {
        Segment {
            addr: self.memory.addr() + offset,
            len,
            lkey: self.registration.lkey(),
        }
    }

    pub fn whole(&self) -> Segment {
        self.part(0, self.memory.len().try_into().unwrap())
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.memory.len()];
        self.memory.read(0, &mut bytes).unwrap();
        bytes
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(*self.bytes()[offset..].first_chunk().unwrap())
    }

    pub fn fill(&self, byte: u8) {
        self.memory
            .write(0, &vec![byte; self.memory.len()])
            .unwrap();
    }

    /// Deregisters, and gives the memory to look at.
    pub async fn deregister(self) -> Arc<Memory> {
        self.registration.deregister().await.unwrap();
        self.memory
    }
}

/// A request, with its segments. It is signalled unless said otherwise.
#[derive(Clone)]
pub struct Work {
    id: u64,
    opcode: Opcode,
    flags: SendFlags,
    segments: Vec<Segment>,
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

pub struct End {
    pub id: Id,
    pub domain: Arc<dyn ProtectionDomain>,
    pub queue: Arc<dyn CompletionQueue>,
    pub queue_pair: Box<dyn QueuePair>,
}

impl End {
    pub async fn new(id: Id) -> Self {
        Self::with_completion_queue_of(id, 256).await
    }

    pub async fn with_completion_queue_of(id: Id, capacity: u32) -> Self {
        let device = id.cm.device().expect("the id knows its device");
        let domain = device.create_domain().await.unwrap();
        let queue = device.create_completion_queue(capacity, 0).await.unwrap();
        let spec = QueuePairSpec {
            domain: Arc::clone(&domain),
            completions: Arc::clone(&queue),
            sizes: SIZES,
        };
        let queue_pair = id.cm.create_queue_pair(spec).await.unwrap();
        Self {
            id,
            domain,
            queue,
            queue_pair,
        }
    }

    /// A buffer that the peer cannot touch.
    pub async fn private(&self, content: &[u8]) -> Buffer {
        Buffer::new(&*self.domain, content, Access::LOCAL_WRITE).await
    }

    /// A buffer with every right.
    pub async fn shared(&self, content: &[u8]) -> Buffer {
        Buffer::new(&*self.domain, content, Access::all()).await
    }

    pub fn try_post(&mut self, chain: impl IntoIterator<Item = Work>) -> Result<(), PostError> {
        let (mut requests, mut segments) = (Vec::new(), Vec::new());
        for work in chain {
            let start = segments.len() as u32;
            segments.extend(work.segments);
            requests.push(SendRequest {
                id: work.id,
                opcode: work.opcode,
                flags: work.flags,
                segments: start..segments.len() as u32,
            });
        }
        // SAFETY: segments come from a `Buffer`, which is never freed, and which the cases look at
        // only while no request can write it.
        unsafe { self.queue_pair.post_send(&requests, &segments) }
    }

    #[track_caller]
    pub fn post(&mut self, chain: impl IntoIterator<Item = Work>) {
        self.try_post(chain).unwrap();
    }

    pub fn try_receive(&mut self, id: u64, segment: Option<Segment>) -> std::io::Result<()> {
        // SAFETY: as in `try_post`.
        unsafe { self.queue_pair.post_receive(id, segment) }
    }

    #[track_caller]
    pub fn receive(&mut self, id: u64, segment: Segment) {
        self.try_receive(id, Some(segment)).unwrap();
    }

    /// Posts one request, and says how it ended.
    pub async fn run(&mut self, work: Work) -> Status {
        let id = work.id;
        self.post([work]);
        let completion = self.completion().await;
        assert_eq!(completion.id, id);
        completion.status
    }

    pub fn poll(&self) -> Option<Completion> {
        let mut one = [Completion::default()];
        (self.queue.poll(&mut one).unwrap() == 1).then_some(one[0])
    }

    pub async fn notified_within(&self, time: Duration) -> bool {
        let notified = timeout(time, poll_fn(|cx| self.queue.poll_notified(cx))).await;
        notified.map(Result::unwrap).is_ok()
    }

    async fn completion_within(&self, time: Duration) -> Option<Completion> {
        loop {
            if let Some(completion) = self.poll() {
                return Some(completion);
            }
            self.queue.arm().unwrap();
            if let Some(completion) = self.poll() {
                return Some(completion);
            }
            if !self.notified_within(time).await {
                assert_eq!(self.poll(), None, "an entry came without its notification");
                return None;
            }
        }
    }

    pub async fn completion(&self) -> Completion {
        self.completion_within(PATIENCE)
            .await
            .expect("no completion came")
    }

    /// The ids and statuses of the next `count` completions.
    pub async fn outcomes(&self, count: usize) -> Vec<(u64, Status)> {
        let mut outcomes = Vec::new();
        for _ in 0..count {
            let completion = self.completion().await;
            outcomes.push((completion.id, completion.status));
        }
        outcomes
    }

    pub async fn assert_no_completion(&self) {
        assert_eq!(self.completion_within(QUIET).await, None);
    }
}

/// Bytes with no short period, so that a misplaced packet shows.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (1 + i % 251 + i / 251) as u8).collect()
}
