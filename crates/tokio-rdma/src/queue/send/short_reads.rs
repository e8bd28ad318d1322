//! Catches READs that succeed without their last packets, as Soft-RoCE's can on a bad link.
//!
//! That device fills a target from front to back, so a READ is whole if its last bytes have come. A
//! secret *mark* is put there before the post, and has to be gone at the completion. Eight bytes of
//! data are never the mark, but fewer may be. So no request is left with a last packet of fewer,
//! except one that is that short in all. Such a request is posted twice, the second time into its
//! result cell, which holds the opposite of the mark: the same data cannot look like both.

use std::collections::VecDeque;

use tokio_rdma_device::Segment;

use super::in_flight::InFlight;
use super::pieces::{Cursor, Piece, PieceLimits};
use super::slots::{Slot, SlotId, Slots};
use crate::memory::WORD;

/// Every packet but the last of a request carries a multiple of this.
const SMALLEST_MTU: u32 = 256;

/// The marks of one lane's READs that are in flight, oldest first.
#[derive(Debug, Default)]
pub(super) struct Marks {
    marks: VecDeque<Mark>,
    /// The last request was the first of two for the same bytes.
    is_repeat_due: bool,
}

#[derive(Clone, Copy, Debug)]
struct Mark {
    /// The request whose completion makes the check due.
    sequence: u64,
    slot: SlotId,
    /// Where it is in the payload.
    offset: usize,
    len: usize,
}

impl Marks {
    pub(super) fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    /// Like [`Cursor::next`], for the READ in `slot`, whose next request is to follow `in_flight`.
    #[inline(never)]
    pub(super) fn next_piece(
        &mut self,
        cursor: &mut Cursor,
        (id, slot): (SlotId, &mut Slot),
        mut limits: PieceLimits,
        in_flight: &InFlight,
        segments: &mut Vec<Segment>,
    ) -> Piece {
        let cut = |cursor: &mut Cursor, limits| {
            let mut segment = None;
            let piece = cursor.next(&slot.opcode, &slot.payload, limits, |it| segment = Some(it));
            (piece, segment)
        };
        // A mark has to lie in one buffer.
        limits.read_segments = 1;
        let longest = cut(&mut cursor.clone(), limits).0.len;
        if longest > SMALLEST_MTU && longest % SMALLEST_MTU < WORD as u32 {
            limits.bytes = longest - longest % SMALLEST_MTU;
        }
        let before = *cursor;
        let (mut piece, Some(mut segment)) = cut(cursor, limits) else {
            unreachable!("an empty READ needs no mark");
        };
        let len = WORD.min(piece.len as usize);
        let mark = Mark {
            sequence: in_flight.tail(),
            slot: id,
            offset: piece.start + piece.len as usize - len,
            len,
        };
        if self.is_repeat_due {
            segment = Segment {
                len: piece.len,
                ..in_flight.cell_segment(mark.sequence)
            };
            // These bytes have been counted once.
            piece.len = 0;
        } else {
            let secret = (!in_flight.blank()).to_ne_bytes();
            slot.payload.write_shared(mark.offset, &secret[..len]);
        }
        self.is_repeat_due = len < WORD && !self.is_repeat_due;
        if self.is_repeat_due {
            *cursor = before;
            piece.is_last = false;
        } else {
            self.marks.push_back(mark);
        }
        segments.push(segment);
        piece
    }

    /// Checks the READs up to the request `last`, which the device has completed. Gives the sequence
    /// number of the first that was cut short, if any.
    #[inline(never)]
    pub(super) fn first_short(
        &mut self,
        last: u64,
        slots: &mut Slots,
        in_flight: &InFlight,
    ) -> Option<u64> {
        let secret = (!in_flight.blank()).to_ne_bytes();
        while let Some(&mark) = self.marks.front().filter(|mark| mark.sequence <= last) {
            let payload = &mut slots[mark.slot].payload;
            let found = &mut [0; WORD][..mark.len];
            payload.read_shared(mark.offset, found);
            let repeat = in_flight.take_cell(mark.sequence);
            if *found == secret[..mark.len] {
                let Some(repeat) = repeat else {
                    return Some(mark.sequence);
                };
                payload.write_shared(mark.offset, &repeat.to_ne_bytes()[..mark.len]);
            }
            self.marks.pop_front();
        }
        None
    }
}
