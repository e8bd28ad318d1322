//! Which requests of a batch need a fence to take effect in order.
//!
//! A fenced request starts once all earlier READs and atomics have completed. That ends pipelining,
//! so it is set only where the transport would otherwise allow overtaking.

use tokio_rdma_device::Transport;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::verb::Verb;

/// What may still be under way when the next request of a batch starts.
#[derive(Debug)]
pub(super) struct Fences {
    transport: Transport,
    read: bool,
    atomic: bool,
    /// A WRITE or SEND that no READ has followed.
    placement: bool,
}

impl Fences {
    pub(super) fn new(transport: Transport) -> Self {
        Self {
            transport,
            read: false,
            atomic: false,
            placement: false,
        }
    }

    /// Whether the next request needs a fence. It fails if even that would not order it.
    pub(super) fn next(&mut self, verb: Verb) -> Result<bool> {
        let fence = match (self.transport, verb) {
            // The specification orders a READ after an atomic, but card makers advise the fence.
            (Transport::InfiniBand, Verb::Read) => self.atomic,
            (Transport::InfiniBand, _) => self.read || self.atomic,
            // This would take a fence, and Soft-iWARP fails a READ that has one.
            (Transport::Iwarp, Verb::Read) if self.read || self.atomic => {
                return Err(unordered("a READ after a READ"));
            }
            (Transport::Iwarp, Verb::Read) => false,
            (Transport::Iwarp, Verb::Send) => self.read || self.atomic,
            (Transport::Iwarp, _) if self.placement => {
                return Err(unordered(&format!("{verb} after a WRITE or a SEND")));
            }
            (Transport::Iwarp, _) => self.read || self.atomic,
        };
        self.read = (self.read && !fence) || verb == Verb::Read;
        self.atomic = (self.atomic && !fence) || verb == Verb::Atomic;
        self.placement = !verb.fetches();
        Ok(fence)
    }
}

fn unordered(what: &str) -> Error {
    let message = format!(
        "iWARP cannot order {what}: put a READ between two WRITEs, and await one READ before the next"
    );
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Verb::{Atomic, Read, Send, Write};

    /// `F` for a fence and `-` for none, or nothing if the batch is refused.
    fn plan(transport: Transport, verbs: &[Verb]) -> Option<String> {
        let mut fences = Fences::new(transport);
        verbs
            .iter()
            .map(|&verb| Some(if fences.next(verb).ok()? { 'F' } else { '-' }))
            .collect()
    }

    #[test]
    fn infiniband_pairs_follow_the_ordering_table() {
        let row = |first| {
            [Send, Write, Read, Atomic]
                .map(|second| plan(Transport::InfiniBand, &[first, second]).unwrap())
        };
        assert_eq!(row(Send), ["--"; 4]);
        assert_eq!(row(Write), ["--"; 4]);
        assert_eq!(row(Read), ["-F", "-F", "--", "-F"]);
        assert_eq!(row(Atomic), ["-F"; 4]);
    }

    #[test]
    fn one_fence_covers_all_that_came_before_it() {
        let verbs = [Read, Read, Write, Write, Atomic, Read, Read, Send, Send];
        assert_eq!(plan(Transport::InfiniBand, &verbs).unwrap(), "--F--F-F-");
    }

    #[test]
    fn iwarp_never_fences_a_read_and_refuses_what_it_cannot_order() {
        let plan = |verbs: &[Verb]| plan(Transport::Iwarp, verbs);
        assert_eq!(
            plan(&[Write, Send, Send, Read, Write, Read, Send]).unwrap(),
            "----F-F"
        );
        assert_eq!(
            [[Write, Write], [Send, Write], [Read, Read]].map(|verbs| plan(&verbs)),
            [None, None, None]
        );
    }
}
