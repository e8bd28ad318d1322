//! The half of a queue pair that sends requests and takes their answers.

use std::time::{Duration, Instant};

use tokio_rdma_device::{Opcode, SendFlags, Status};

use super::completion::CqProducer;
use super::domain::Domain;
use super::send_queue::SendQueue;
use crate::wire::{Answer, Frame, Request, Response, Violation};

/// The `rnr_retry_count` that never runs out.
const ENDLESS: u8 = 7;

/// The limits that the handshake agreed for a requester.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Limits {
    pub(super) depth: u8,
    pub(super) ack_timeout: Duration,
    pub(super) retry_count: u8,
    pub(super) rnr_retry_count: u8,
}

/// Why a requester cannot go on.
pub(super) enum Stop {
    /// The oldest request ends with this status.
    Failed(Status),
    Violation(Violation),
}

#[derive(Debug, Default)]
pub(super) struct Requester {
    pub(super) queue: SendQueue,
    pub(super) limits: Limits,
    /// The first request that has not been sent in full, and how many of its bytes have.
    next: u64,
    sent: u32,
    /// The READs and atomics in flight, and how many bytes of the oldest have arrived.
    fetching: u8,
    fetched: u32,
    /// How often the peer had no receive for the oldest request.
    not_ready: u8,
    /// The wait before that request is sent again.
    pause: Option<Duration>,
    /// ACK timeouts since the last answer.
    silences: u8,
    timer: Option<Instant>,
}

impl Requester {
    /// Appends one frame, if one may leave.
    pub(super) fn transmit(&mut self, domain: &Domain, out: &mut Vec<u8>) -> Result<bool, Status> {
        let (seq, is_oldest) = (self.next, self.next == self.queue.oldest());
        let Some(work) = self.queue.get_mut(seq) else {
            return Ok(false);
        };
        if let Some(status) = work.fault {
            return if is_oldest { Err(status) } else { Ok(false) };
        }
        let (opcode, len) = (work.opcode, work.len);
        if self.pause.is_some()
            // If the peer refuses this request again, it discards whatever was sent behind it.
            || (self.not_ready > 0 && !is_oldest)
            || (work.flags.contains(SendFlags::FENCE) && self.fetching > 0)
            || (opcode.fetches() && self.fetching >= self.limits.depth)
        {
            return Ok(false);
        }

        let frame = Frame::Request(match self.sent {
            0 => Request::Start {
                seq,
                opcode,
                len,
                data: &[],
            },
            _ => Request::More { data: &[] },
        });
        if opcode.fetches() {
            frame.encode(out);
            self.fetching += 1;
            self.next += 1;
            return Ok(true);
        }
        let (start, piece) = (out.len(), domain.device.piece().min(len - self.sent));
        let room = frame.encode_with_room(out, piece as usize);
        if self.queue.gather(domain, seq, self.sent, room).is_err() {
            out.truncate(start);
            if let Some(work) = self.queue.get_mut(seq) {
                work.fault = Some(Status::LOC_PROT_ERR);
            }
            return self.transmit(domain, out);
        }
        self.sent += piece;
        if self.sent == len {
            (self.next, self.sent) = (seq + 1, 0);
        }
        Ok(true)
    }

    pub(super) fn receive(
        &mut self,
        Response { seq, answer }: Response<'_>,
        domain: &Domain,
        producer: &mut CqProducer,
    ) -> Result<(), Stop> {
        let unexpected = |what| Err(Stop::Violation(Violation::Unexpected(what)));
        let begun =
            seq < self.next || (seq == self.next && (self.sent > 0 || answer == Answer::Ack));
        if seq < self.queue.oldest() || !begun {
            return unexpected("an answer to a request that is not outstanding");
        }
        while self.queue.oldest() < seq {
            if self.queue.front().is_some_and(|work| work.opcode.fetches()) {
                return unexpected("an acknowledgement in place of a READ's or an atomic's result");
            }
            self.succeed(producer);
        }
        if self.pause.is_none() {
            (self.timer, self.silences) = (None, 0);
        }

        match (
            answer,
            self.queue.front().map(|work| (work.opcode, work.len)),
        ) {
            (Answer::Ack, _) => Ok(()),
            (Answer::Refused(status), _) => Err(Stop::Failed(status)),
            (Answer::Data(data), Some((Opcode::Read { .. }, len)))
                if data.len() <= (len - self.fetched) as usize =>
            {
                self.store(data, len, domain, producer)
            }
            (
                Answer::Prior(value),
                Some((Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. }, len)),
            ) => self.store(&value.to_ne_bytes(), len, domain, producer),
            (Answer::NotReady(timer), Some((opcode, _))) if opcode.needs_receive() => {
                let limit = self.limits.rnr_retry_count;
                if limit != ENDLESS && self.not_ready >= limit {
                    return Err(Stop::Failed(Status::RNR_RETRY_EXC_ERR));
                }
                self.not_ready = self.not_ready.saturating_add(1);
                self.pause = Some(rnr_pause(timer));
                // The peer has discarded this request and all after it.
                (self.next, self.sent, self.fetching) = (seq, 0, 0);
                Ok(())
            }
            _ => unexpected("an answer that does not fit its request"),
        }
    }

    fn store(
        &mut self,
        data: &[u8],
        len: u32,
        domain: &Domain,
        producer: &mut CqProducer,
    ) -> Result<(), Stop> {
        self.queue
            .scatter(domain, self.fetched, data)
            .map_err(|_| Stop::Failed(Status::LOC_PROT_ERR))?;
        self.fetched += data.len() as u32;
        if self.fetched == len {
            self.fetched = 0;
            self.fetching -= 1;
            self.succeed(producer);
        }
        Ok(())
    }

    fn succeed(&mut self, producer: &mut CqProducer) {
        self.not_ready = 0;
        self.queue.complete(Status::SUCCESS, producer);
    }

    /// Counts timeouts one by one, so that a process that was suspended for long loses only one.
    pub(super) fn expire(&mut self, now: Instant) -> Result<(), Status> {
        if self.timer.take_if(|timer| *timer <= now).is_none() || self.pause.take().is_some() {
            return Ok(());
        }
        self.silences += 1;
        if self.silences > self.limits.retry_count {
            Err(Status::RETRY_EXC_ERR)
        } else {
            Ok(())
        }
    }

    pub(super) fn deadline(&mut self, now: Instant) -> Option<Instant> {
        // At depth 0 a READ or an atomic never leaves, so on a card nothing times it out.
        self.queue
            .front()
            .filter(|work| self.limits.depth > 0 || !work.opcode.fetches())?;
        let wait = self.pause.unwrap_or(self.limits.ack_timeout);
        Some(*self.timer.get_or_insert(now + wait))
    }
}

/// The time that a `min_rnr_timer` code stands for.
fn rnr_pause(code: u8) -> Duration {
    let tens_of_micros = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_micros)
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_codes_stand_for_the_times_of_ibv_modify_qp() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 31].map(|code| super::rnr_pause(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 491_520]);
    }
}
