//! The requests that have been posted and have not completed, with their local memory.
#![expect(unsafe_code, reason = "a post lends raw memory to the device")]

use std::collections::VecDeque;
use std::ops::Range;
use std::{io, ptr, slice};

use tokio_rdma_device::{
    Access, AtomicCap, Completion, Opcode, QueueSizes, Segment, SendFlags, SendRequest, Status,
    Transport,
};

use super::Device;
use super::completion::{CqProducer, Slots};
use super::domain::{Denied, Domain, PostedSegment};

#[derive(Debug)]
pub(super) struct WorkRequest {
    id: u64,
    pub(super) opcode: Opcode,
    pub(super) flags: SendFlags,
    pub(super) len: u32,
    /// A local error, with which the request completes once it is the oldest.
    pub(super) fault: Option<Status>,
    segments: Span,
    inline: Span,
}

/// The position and the length of one list in a [`Ring`].
#[derive(Clone, Copy, Debug)]
struct Span {
    start: u64,
    len: usize,
}

/// Lists that are freed in the order in which they were made.
#[derive(Debug)]
struct Ring<T> {
    items: VecDeque<T>,
    freed: u64,
}

impl<T: Copy> Ring<T> {
    fn push(&mut self, items: impl Iterator<Item = T>) -> Span {
        let before = self.items.len();
        self.items.extend(items);
        Span {
            start: self.freed + before as u64,
            len: self.items.len() - before,
        }
    }

    fn get(&self, span: Span) -> impl Iterator<Item = T> {
        self.items
            .range((span.start - self.freed) as usize..)
            .take(span.len)
            .copied()
    }

    fn free(&mut self, oldest: Span) {
        self.items.drain(..oldest.len);
        self.freed += oldest.len as u64;
    }
}

impl<T> Default for Ring<T> {
    fn default() -> Self {
        Self {
            items: VecDeque::new(),
            freed: 0,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct SendQueue {
    works: VecDeque<WorkRequest>,
    /// The number of the first of `works`.
    oldest: u64,
    /// How many of `works` are READs and atomics.
    fetches: u32,
    segments: Ring<PostedSegment>,
    inline: Ring<u8>,
    slots: Slots,
}

impl SendQueue {
    pub(super) fn oldest(&self) -> u64 {
        self.oldest
    }

    pub(super) fn front(&self) -> Option<&WorkRequest> {
        self.works.front()
    }

    pub(super) fn get_mut(&mut self, seq: u64) -> Option<&mut WorkRequest> {
        self.works.get_mut((seq - self.oldest) as usize)
    }

    /// Takes one request, or refuses it with the bare errno that a card's library gives.
    ///
    /// # Safety
    ///
    /// As for `QueuePair::post_send`.
    pub(super) unsafe fn push(
        &mut self,
        mut request: SendRequest,
        segments: &[Segment],
        sizes: &QueueSizes,
        device: &Device,
    ) -> io::Result<()> {
        let einval = || io::Error::from_raw_os_error(libc::EINVAL);
        if self.slots.taken(self.oldest + self.works.len() as u64) >= sizes.send.into() {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let Range { start, end } = request.segments;
        let segments = segments
            .get(start as usize..end as usize)
            .ok_or_else(einval)?;
        let len: u64 = segments.iter().map(|segment| u64::from(segment.len)).sum();
        let info = &device.info;
        let reads = matches!(request.opcode, Opcode::Read { .. });
        let atomic = request.opcode.fetches() && !reads;
        let inline = request.flags.contains(SendFlags::INLINE);
        if segments.len() > sizes.segments as usize
            || (reads && segments.len() > info.max_read_segments as usize)
            || segments.iter().any(|segment| segment.len == 0)
            || (inline && len > sizes.inline.into())
            || (atomic && info.atomic_cap == AtomicCap::None)
        {
            return Err(einval());
        }

        let injected = device.hooks.admit(&mut request)?;
        let fenced_read = reads && request.flags.contains(SendFlags::FENCE);
        let fault = if len > info.max_message.into() || (atomic && (len, segments.len()) != (8, 1))
        {
            Some(Status::LOC_LEN_ERR)
        } else if (inline && request.opcode.fetches())
            || (fenced_read && info.transport == Transport::Iwarp)
        {
            Some(Status::LOC_QP_OP_ERR)
        } else {
            injected
        };

        let (copied, lent) = match (fault, inline) {
            (Some(_), _) => (&[][..], &[][..]),
            (None, true) => (segments, &[][..]),
            (None, false) => (&[][..], segments),
        };
        let copied = copied.iter().flat_map(|segment| {
            let start = ptr::with_exposed_provenance::<u8>(segment.addr as usize);
            // SAFETY: the caller keeps what a request reads allocated and unchanged.
            unsafe { slice::from_raw_parts(start, segment.len as usize) }
        });
        // SAFETY: the caller lends them, and `complete` forgets them before it reports the request.
        let lent = lent
            .iter()
            .map(|&segment| unsafe { PostedSegment::new(segment) });
        self.works.push_back(WorkRequest {
            id: request.id,
            opcode: request.opcode,
            flags: request.flags,
            len: len as u32,
            fault,
            segments: self.segments.push(lent),
            inline: self.inline.push(copied.copied()),
        });
        if request.opcode.fetches() {
            self.fetches += 1;
            device.hooks.fetches_queued(self.fetches);
        }
        Ok(())
    }

    /// Ends the oldest request, and says whether there was one.
    pub(super) fn complete(&mut self, status: Status, producer: &mut CqProducer) -> bool {
        let Some(work) = self.works.pop_front() else {
            return false;
        };
        self.segments.free(work.segments);
        self.inline.free(work.inline);
        self.fetches -= u32::from(work.opcode.fetches());
        if status != Status::SUCCESS || work.flags.contains(SendFlags::SIGNALED) {
            let completion = Completion {
                id: work.id,
                status,
                ..Completion::default()
            };
            producer.push(completion, &self.slots, self.oldest);
        }
        self.oldest += 1;
        true
    }

    /// Fills `out` with the data of request `seq`, from `skip` bytes into it.
    pub(super) fn gather(
        &self,
        domain: &Domain,
        seq: u64,
        skip: u32,
        out: &mut [u8],
    ) -> Result<(), Denied> {
        let work = &self.works[(seq - self.oldest) as usize];
        for (out, byte) in out
            .iter_mut()
            .zip(self.inline.get(work.inline).skip(skip as usize))
        {
            *out = byte;
        }
        self.parts(work, skip, out.len())
            .try_for_each(|(segment, skip, part)| domain.gather(segment, skip, &mut out[part]))
    }

    /// Stores what the oldest request has fetched, from `skip` bytes into it.
    pub(super) fn scatter(&self, domain: &Domain, skip: u32, data: &[u8]) -> Result<(), Denied> {
        let work = self
            .front()
            .filter(|work| work.opcode.fetches())
            .ok_or(Denied)?;
        let right = match (domain.device.info.transport, work.opcode) {
            (Transport::Iwarp, Opcode::Read { .. }) => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            _ => Access::LOCAL_WRITE,
        };
        self.parts(work, skip, data.len())
            .try_for_each(|(segment, skip, part)| domain.scatter(segment, skip, &data[part], right))
    }

    /// Maps `len` bytes of a message, from `skip` on, to its segments: each with the offset in it,
    /// and the place among those bytes.
    fn parts(
        &self,
        work: &WorkRequest,
        skip: u32,
        len: usize,
    ) -> impl Iterator<Item = (PostedSegment, usize, Range<usize>)> {
        let (skip, mut end) = (skip as usize, 0);
        self.segments.get(work.segments).filter_map(move |segment| {
            let start = end;
            end += segment.len();
            let (from, to) = (start.max(skip), end.min(skip + len));
            (from < to).then(|| (segment, from - start, from - skip..to - skip))
        })
    }
}
