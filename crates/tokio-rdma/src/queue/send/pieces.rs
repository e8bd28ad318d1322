//! Cuts a transfer into requests that the device can take.

use tokio_rdma_device::{Opcode, Segment};

use crate::memory::Payload;

/// The most that one request can carry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PieceLimits {
    pub(crate) bytes: u32,
    pub(crate) segments: u32,
    pub(crate) read_segments: u32,
}

/// How far a transfer has been cut.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cursor {
    buffer: usize,
    offset: usize,
    done: usize,
}

/// One request of a transfer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    /// How far into the transfer it starts.
    pub(super) start: usize,
    pub(super) len: u32,
    pub(super) is_last: bool,
}

impl Piece {
    /// Turns the opcode of the whole transfer into that of this piece.
    #[inline(always)]
    pub(super) fn aim(self, opcode: &mut Opcode) {
        if let Opcode::Read { remote } | Opcode::Write { remote, .. } = opcode {
            remote.addr += self.start as u64;
        }
        if let (Opcode::Write { immediate, .. }, false) = (opcode, self.is_last) {
            // The peer is to hear of the WRITE once, when all of it is there.
            *immediate = None;
        }
    }
}

impl Cursor {
    /// Cuts the next piece, and hands its segments to `emit`. After the last it starts afresh.
    #[inline(always)]
    pub(super) fn next(
        &mut self,
        opcode: &Opcode,
        payload: &Payload,
        limits: PieceLimits,
        mut emit: impl FnMut(Segment),
    ) -> Piece {
        let mut segments = match opcode {
            Opcode::Read { .. } => limits.read_segments,
            _ => limits.segments,
        };
        let (start, total) = (self.done, payload.size());
        let mut room = limits.bytes;
        while self.done < total && room > 0 && segments > 0 {
            let Some(segment) = payload.segment(self.buffer, self.offset, room) else {
                (self.buffer, self.offset) = (self.buffer + 1, 0);
                continue;
            };
            self.offset += segment.len as usize;
            self.done += segment.len as usize;
            room -= segment.len;
            segments -= 1;
            emit(segment);
        }
        let is_last = self.done == total;
        if is_last {
            *self = Self::default();
        }
        Piece {
            start,
            len: limits.bytes - room,
            is_last,
        }
    }
}

/// How many requests an operation takes.
pub(crate) fn count_pieces(opcode: Opcode, payload: &Payload, limits: PieceLimits) -> usize {
    let mut cursor = Cursor::default();
    let mut count = 1;
    while !cursor.next(&opcode, payload, limits, drop).is_last {
        count += 1;
    }
    count
}

#[cfg(test)]
mod tests {
    use tokio_rdma_device::Remote;

    use super::*;
    use crate::memory::Buffer;

    #[test]
    fn pieces_cover_the_buffers_once_and_in_order_within_the_limits() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let buffers: Vec<_> = (0..rng.usize(..6))
                .map(|_| Buffer::from_owner(vec![0; rng.usize(..20)]))
                .collect();
            let wanted: Vec<_> = buffers
                .iter()
                .flat_map(|b| b.iter().map(|byte| &raw const *byte as u64))
                .collect();
            let payload = Payload::Many(buffers.into());
            let limits = PieceLimits {
                bytes: rng.u32(1..30),
                segments: rng.u32(1..4),
                read_segments: 1,
            };
            let write = |addr, immediate| Opcode::Write {
                remote: Remote { addr, rkey: 1 },
                immediate,
            };

            let (mut cursor, mut covered, mut pieces) = (Cursor::default(), Vec::new(), 0);
            loop {
                let (start, mut segments) = (covered.len(), 0);
                let mut opcode = write(1000, Some(7));
                let piece = cursor.next(&opcode, &payload, limits, |segment| {
                    covered.extend(segment.addr..segment.addr + u64::from(segment.len));
                    segments += 1;
                });
                piece.aim(&mut opcode);
                pieces += 1;
                assert!(piece.len <= limits.bytes && segments <= limits.segments);
                assert_eq!(piece.len as usize, covered.len() - start);
                assert_eq!(
                    opcode,
                    write(1000 + start as u64, piece.is_last.then_some(7))
                );
                if piece.is_last {
                    break;
                }
            }
            assert_eq!(covered, wanted);
            assert_eq!(count_pieces(write(0, None), &payload, limits), pieces);
        }
    }
}
