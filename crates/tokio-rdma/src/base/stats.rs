//! The counts of what connections have done.

use tokio_rdma_device::Completion;

use crate::base::error::ErrorKind;
use crate::base::verb::Verb;

/// Counts since a connection or an endpoint was made. Keeping them takes no lock or atomic of its own.
///
/// With the feature `metrics`, each count also goes to the counter `tokio_rdma_<field>_total`,
/// labelled with `device`, every few seconds and when a connection ends. Errors go to
/// `tokio_rdma_errors_total` at once, labelled with `kind` as well.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Atomics, READs, WRITEs and SENDs that were submitted. Each step of a loop or a batch counts.
    pub operations: u64,
    /// Work requests that the device was given, keep-alives included.
    pub requests: u64,
    /// Calls that posted a chain of requests.
    pub posts: u64,
    /// Adds that left as part of another add's request.
    pub combined: u64,
    /// Times that operations had to wait for room in the send queue.
    pub queue_waits: u64,
    /// Bytes of completed READs.
    pub bytes_read: u64,
    /// Bytes of completed WRITEs.
    pub bytes_written: u64,
    /// Bytes of completed SENDs.
    pub bytes_sent: u64,
    /// Bytes of the messages that arrived.
    pub bytes_received: u64,
    /// Messages that arrived, notices of a WRITE with immediate data included.
    pub messages_received: u64,
    /// Sorted by kind.
    errors: Vec<(ErrorKind, u64)>,
}

impl Stats {
    /// How many [`counts`](Self::counts) there are.
    pub(crate) const COUNTS: usize = 10;

    /// How many operations failed, for each kind of error that has occurred. One that a reconnecting
    /// client tries again counts only if its caller gets an error.
    pub fn errors(&self) -> impl Iterator<Item = (ErrorKind, u64)> + '_ {
        self.errors.iter().copied()
    }

    pub(crate) fn count_errors(&mut self, kind: ErrorKind, count: u64) {
        match self
            .errors
            .binary_search_by_key(&(kind as u32), |&(kind, _)| kind as u32)
        {
            Ok(at) => self.errors[at].1 += count,
            Err(at) => self.errors.insert(at, (kind, count)),
        }
    }

    #[inline]
    pub(crate) fn count_bytes(&mut self, verb: Verb, len: u32) {
        *match verb {
            Verb::Atomic => return,
            Verb::Read => &mut self.bytes_read,
            Verb::Write | Verb::WriteWithImmediate => &mut self.bytes_written,
            Verb::Send => &mut self.bytes_sent,
            Verb::Receive => &mut self.bytes_received,
        } += u64::from(len);
    }

    pub(crate) fn count_message(&mut self, completion: &Completion) {
        self.messages_received += 1;
        if !completion.written {
            self.count_bytes(Verb::Receive, completion.len);
        }
    }

    /// Each plain count, with the name of its metric.
    pub(crate) fn counts(&mut self) -> [(&'static str, &mut u64); Self::COUNTS] {
        [
            ("tokio_rdma_operations_total", &mut self.operations),
            ("tokio_rdma_requests_total", &mut self.requests),
            ("tokio_rdma_posts_total", &mut self.posts),
            ("tokio_rdma_combined_total", &mut self.combined),
            ("tokio_rdma_queue_waits_total", &mut self.queue_waits),
            ("tokio_rdma_bytes_read_total", &mut self.bytes_read),
            ("tokio_rdma_bytes_written_total", &mut self.bytes_written),
            ("tokio_rdma_bytes_sent_total", &mut self.bytes_sent),
            ("tokio_rdma_bytes_received_total", &mut self.bytes_received),
            (
                "tokio_rdma_messages_received_total",
                &mut self.messages_received,
            ),
        ]
    }

    pub(crate) fn add(&mut self, mut other: Self) {
        for ((_, sum), (_, count)) in self.counts().into_iter().zip(other.counts()) {
            *sum += *count;
        }
        other
            .errors()
            .for_each(|(kind, count)| self.count_errors(kind, count));
    }
}
