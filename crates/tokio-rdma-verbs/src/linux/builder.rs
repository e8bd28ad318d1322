//! Posts chains of atomics through `ibv_wr_*`, which writes them straight into the send queue. On
//! mlx5 that takes a third fewer instructions than `ibv_post_send`, and ibv_wr_post(3) lets the two
//! take turns.
#![expect(unsafe_code, reason = "it posts through the provider's functions")]

use tokio_rdma_device::{Opcode, PostError, Segment, SendRequest};

use super::error;
use super::sys::{self, Raw, api, ibv_qp, ibv_qp_ex};

/// A queue pair that has each function that [`post`](Self::post) calls.
#[derive(Debug)]
pub(super) struct Builder(Raw<ibv_qp_ex>);

impl Builder {
    /// There is none unless the queue pair has atomics in its list of operations.
    ///
    /// # Safety
    ///
    /// The queue pair must be alive, and created with such a list. Of any other, `ibv_qp_to_qp_ex` may
    /// read past the end: siw's and erdma's are shorter than it assumes.
    pub unsafe fn of(pair: Raw<ibv_qp>) -> Option<Self> {
        // SAFETY: the caller vouches for the queue pair, and the call gives the same one or null.
        let pair = unsafe { api().ibv_qp_to_qp_ex?(pair.get()) };
        let builder = Self(Raw::new(pair)?);
        // SAFETY: as above. These fields are in every version of the struct.
        let is_complete = unsafe {
            (*pair).wr_start.is_some()
                && (*pair).wr_atomic_fetch_add.is_some()
                && (*pair).wr_atomic_cmp_swp.is_some()
                && (*pair).wr_set_sge.is_some()
                && (*pair).wr_complete.is_some()
                && (*pair).wr_abort.is_some()
        };
        is_complete.then_some(builder)
    }

    /// Posts all of `requests` or none. It gives `None`, and has posted none, unless all are atomics.
    ///
    /// # Safety
    ///
    /// The queue pair must be alive, and the chain be as `QueuePair::post_send` demands.
    #[inline]
    pub unsafe fn post(
        &mut self,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Option<Result<(), PostError>> {
        let (Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. }) = requests.first()?.opcode
        else {
            return None;
        };
        let pair = self.0.get();
        // Each call reads its function anew, since mlx5 changes one with the queue pair's state.
        macro_rules! call {
            ($function:ident $(, $argument:expr)*) => {
                (*pair).$function.unwrap_unchecked()(pair $(, $argument)*)
            };
        }
        // SAFETY: `of` has found each function, and the caller vouches for the queue pair, its room
        // and the memory. `wr_start` takes a lock, which both ways out release.
        let status = unsafe {
            call!(wr_start);
            for request in requests {
                ((*pair).wr_id, (*pair).wr_flags) = (request.id, request.flags.bits().into());
                let range = request.segments.start as usize..request.segments.end as usize;
                let cell = match (request.opcode, segments.get(range)) {
                    (Opcode::FetchAdd { remote, addend }, Some([cell])) => {
                        call!(wr_atomic_fetch_add, remote.rkey, remote.addr, addend);
                        cell
                    }
                    (
                        Opcode::CompareSwap {
                            remote,
                            expected,
                            new,
                        },
                        Some([cell]),
                    ) => {
                        call!(wr_atomic_cmp_swp, remote.rkey, remote.addr, expected, new);
                        cell
                    }
                    _ => {
                        call!(wr_abort);
                        return None;
                    }
                };
                call!(wr_set_sge, cell.lkey, cell.addr, cell.len);
            }
            call!(wr_complete)
        };
        Some(sys::check(status).map_err(|error| PostError {
            posted: 0,
            error: error::of_queue(error),
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::mem;

    use libc::c_int;
    use tokio_rdma_device::{Remote, SendFlags};

    use super::*;

    /// Stands in for a queue pair.
    #[repr(C)]
    struct Fake {
        pair: ibv_qp_ex,
        calls: Vec<String>,
        status: c_int,
    }

    fn note(pair: *mut ibv_qp_ex, call: impl FnOnce(u64, u32) -> String) -> c_int {
        // SAFETY: `post` passes a `Fake`, and does not touch it during the call.
        let fake = unsafe { &mut *pair.cast::<Fake>() };
        fake.calls.push(call(fake.pair.wr_id, fake.pair.wr_flags));
        fake.status
    }

    extern "C" fn start(pair: *mut ibv_qp_ex) {
        note(pair, |_, _| "start".into());
    }

    extern "C" fn add(pair: *mut ibv_qp_ex, rkey: u32, addr: u64, addend: u64) {
        note(pair, |id, flags| {
            format!("{id}/{flags}: {rkey}@{addr} += {addend}")
        });
    }

    extern "C" fn swap(pair: *mut ibv_qp_ex, rkey: u32, addr: u64, expected: u64, new: u64) {
        note(pair, |id, flags| {
            format!("{id}/{flags}: {rkey}@{addr} {expected} to {new}")
        });
    }

    extern "C" fn set_segment(pair: *mut ibv_qp_ex, lkey: u32, addr: u64, len: u32) {
        note(pair, |_, _| format!("{len} into {lkey}@{addr}"));
    }

    extern "C" fn complete(pair: *mut ibv_qp_ex) -> c_int {
        note(pair, |_, _| "complete".into())
    }

    extern "C" fn abort(pair: *mut ibv_qp_ex) {
        note(pair, |_, _| "abort".into());
    }

    /// Posts `opcodes`, with room for the results of two. Gives the outcome and the provider's calls.
    fn post(opcodes: &[Opcode], status: c_int) -> (Option<Result<(), PostError>>, Vec<String>) {
        let pair = ibv_qp_ex {
            wr_start: Some(start),
            wr_atomic_fetch_add: Some(add),
            wr_atomic_cmp_swp: Some(swap),
            wr_set_sge: Some(set_segment),
            wr_complete: Some(complete),
            wr_abort: Some(abort),
            // SAFETY: the struct is all integers and pointers.
            ..unsafe { mem::zeroed() }
        };
        let calls = Vec::new();
        let mut fake = Fake {
            pair,
            calls,
            status,
        };
        let request = |(index, &opcode): (u32, _)| SendRequest {
            id: index.into(),
            opcode,
            flags: [SendFlags::FENCE, SendFlags::SIGNALED][index as usize % 2],
            segments: index..index + 1,
        };
        let requests = Vec::from_iter((0..).zip(opcodes).map(request));
        let cells = [80, 88].map(|addr| Segment {
            addr,
            len: 8,
            lkey: 9,
        });
        let mut builder = Builder(Raw::new((&raw mut fake).cast()).unwrap());
        // SAFETY: these functions touch no segment.
        let posted = unsafe { builder.post(&requests, &cells) };
        (posted, fake.calls)
    }

    const WORD: Remote = Remote { addr: 64, rkey: 7 };
    const ADD: Opcode = Opcode::FetchAdd {
        remote: WORD,
        addend: 3,
    };
    const READ: Opcode = Opcode::Read { remote: WORD };

    #[test]
    fn each_atomic_has_its_own_id_flags_and_cell() {
        let (remote, expected, new) = (WORD, 4, 5);
        let (posted, calls) = post(
            &[
                ADD,
                Opcode::CompareSwap {
                    remote,
                    expected,
                    new,
                },
            ],
            0,
        );
        posted.unwrap().unwrap();
        assert_eq!(
            calls.join(", "),
            "start, 0/1: 7@64 += 3, 8 into 9@80, 1/2: 7@64 4 to 5, 8 into 9@88, complete"
        );
    }

    #[test]
    fn any_other_chain_is_taken_back_or_never_begun() {
        let chains: [(&[Opcode], _); 4] = [
            (&[], None),
            (&[READ, ADD], None),
            (&[ADD, READ], Some("abort")),
            (&[ADD; 3], Some("abort")),
        ];
        for (chain, last_call) in chains {
            let (posted, calls) = post(chain, 0);
            assert!(posted.is_none());
            assert_eq!(calls.last().map(String::as_str), last_call);
        }
    }

    #[test]
    fn a_chain_that_fails_has_posted_nothing() {
        let failure = post(&[ADD; 2], libc::EINVAL).0.unwrap().unwrap_err();
        assert_eq!(
            (failure.posted, failure.error.raw_os_error()),
            (0, Some(libc::EINVAL))
        );
    }
}
