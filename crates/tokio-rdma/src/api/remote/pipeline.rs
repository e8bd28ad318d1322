//! Many independent operations in one call.

use std::{fmt, iter, mem};

use futures::future::{join, join_all};
use tokio_rdma_device::Opcode;

use super::atomic::exchanged;
use super::{Output, RemoteAtomicU64, RemoteRegion};
use crate::api::connection::{Connection, Failure, Route, Source, Step, Submission};
use crate::base::error::{Error, Result};
use crate::memory::{Buffer, BufferError, Payload};
use crate::queue::{Finished, Operation};

/// Any number of atomics and READs on one connection, which one task runs in one call.
///
/// It keeps the device as busy as many tasks would, without the cost of waking a task for each
/// operation. Unlike those of a [`Batch`](crate::Batch), the operations are independent: they take
/// effect in any order, and each succeeds or fails by itself. Adds are not combined.
///
/// A [`Counter`](crate::names::Counter) joins through [`AtomicWord::remote`](crate::AtomicWord::remote).
///
/// ```
#[doc = doc_connected!()]
/// let region = client.offered_region()?;
/// let words: Vec<_> = (0..500).map(|i| region.atomic_u64(8 * i)).collect::<Result<_, _>>()?;
///
/// let mut pipeline = client.pipeline();
/// for word in &words {
///     pipeline.fetch_add(word, 1);
/// }
/// for result in pipeline.run().await {
///     assert_eq!(result?.prior(), Some(0));
/// }
/// # Ok(()) }
/// ```
#[must_use = "a pipeline does nothing until it is run"]
pub struct Pipeline<'a> {
    connection: &'a Connection,
    /// One for each operation. It is `None` for a mistake, and for a READ unless that is found ready.
    opcodes: Vec<Option<Opcode>>,
    /// The operations that are not plain atomics.
    others: Vec<Other>,
}

/// A READ, or a mistake that waits to be reported.
struct Other {
    position: usize,
    opcode: Result<Opcode>,
    payload: Payload,
}

impl<'a> Pipeline<'a> {
    pub(crate) fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            opcodes: Vec::new(),
            others: Vec::new(),
        }
    }

    /// Adds a [`RemoteAtomicU64::fetch_add`].
    #[inline]
    pub fn fetch_add(&mut self, word: &'a RemoteAtomicU64, value: u64) -> &mut Self {
        self.push_atomic(word, word.add(value))
    }

    /// Adds a [`RemoteAtomicU64::fetch_sub`].
    #[inline]
    pub fn fetch_sub(&mut self, word: &'a RemoteAtomicU64, value: u64) -> &mut Self {
        self.fetch_add(word, value.wrapping_neg())
    }

    /// Adds a [`RemoteAtomicU64::load`].
    #[inline]
    pub fn load(&mut self, word: &'a RemoteAtomicU64) -> &mut Self {
        self.fetch_add(word, 0)
    }

    /// Adds a [`RemoteAtomicU64::compare_exchange`].
    #[inline]
    pub fn compare_exchange(
        &mut self,
        word: &'a RemoteAtomicU64,
        current: u64,
        new: u64,
    ) -> &mut Self {
        self.push_atomic(word, word.exchange(current, new))
    }

    /// Adds a [`RemoteRegion::read`].
    pub fn read(&mut self, region: &'a RemoteRegion, offset: usize, buffer: Buffer) -> &mut Self {
        let opcode = region.read_opcode(offset, buffer.len());
        self.push_other(&region.connection, opcode, Payload::One(buffer))
    }

    #[inline(always)]
    fn push_atomic(&mut self, word: &RemoteAtomicU64, opcode: Opcode) -> &mut Self {
        let connection = self.connection;
        if !word.connection.is(connection) || connection.0.link.atomic_refusal.is_some() {
            return self.push_other(&word.connection, Ok(opcode), Payload::None);
        }
        self.opcodes.push(Some(opcode));
        self
    }

    fn push_other(
        &mut self,
        through: &Connection,
        opcode: Result<Opcode>,
        payload: Payload,
    ) -> &mut Self {
        let opcode = match through.is(self.connection) {
            true => opcode,
            false => Err(Error::invalid_input(
                "its handle belongs to another connection: use a pipeline for each",
            )),
        };
        self.others.push(Other {
            position: self.opcodes.len(),
            opcode,
            payload,
        });
        self.opcodes.push(None);
        self
    }

    /// Runs the operations, and gives the result of each, in the order in which they were added.
    /// Each error has its own [outcome](Error::outcome), and that of a READ has its buffer.
    ///
    /// The pipeline is then empty, and can be filled again.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the operations that have been posted run, and the others do not.
    pub async fn run(&mut self) -> Vec<Result<Output, BufferError>> {
        let connection = self.connection;
        let mut opcodes = mem::take(&mut self.opcodes);
        let (mut reads, mut unready, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for Other {
            position,
            opcode,
            mut payload,
        } in mem::take(&mut self.others)
        {
            let route = |opcode| connection.route(opcode, payload.size(), Source::Buffers(1));
            match opcode.and_then(|opcode| Ok((opcode, route(opcode)?))) {
                Ok((opcode, Route::InPlace)) if payload.find_keys(&connection.0.link.pd) => {
                    opcodes[position] = Some(opcode);
                    reads.push(Operation {
                        payload,
                        ..Operation::bare(opcode)
                    });
                }
                // One that needs a registration or a bounce buffer runs beside the others.
                Ok((opcode, route)) => unready.push(async move {
                    let mut step = [Step::new(opcode, route, payload)];
                    let result = connection.run(&mut step, Submission::Single).await;
                    (position, result, step[0].take_payload())
                }),
                Err(cause) => failures.push((position, Failure::Refused(cause), payload)),
            }
        }

        let (mut reads, mut rest) = (reads.into_iter(), opcodes.iter());
        let operations = iter::from_fn(|| match rest.find_map(|&opcode| opcode)? {
            Opcode::Read { .. } => reads.next(),
            atomic => Some(Operation::bare(atomic)),
        });
        // The results of READs and of failures are filled in afterwards, outside the queue's lock.
        let placeholder = || Ok(Output::Prior(0));
        let (mut results, mut unusual) = (Vec::with_capacity(opcodes.len()), Vec::new());
        let collect = |finished: Finished| {
            while opcodes[results.len()].is_none() {
                results.push(placeholder());
            }
            results.push(match (opcodes[results.len()], finished.result) {
                (Some(Opcode::FetchAdd { .. }), Ok(prior)) => Ok(Output::Prior(prior)),
                (Some(Opcode::CompareSwap { expected, .. }), Ok(prior)) => {
                    Ok(Output::Exchanged(exchanged(prior, expected)))
                }
                _ => {
                    unusual.push((results.len(), finished));
                    placeholder()
                }
            });
        };
        let ready = connection.0.link.queue.execute_each(operations, collect);
        let ((), mut ended) = join(ready, join_all(unready)).await;
        results.resize_with(opcodes.len(), placeholder);

        ended.extend(
            unusual
                .into_iter()
                .map(|(position, Finished { result, payload })| {
                    (position, result.map(drop).map_err(Failure::Ended), payload)
                }),
        );
        for (position, result, payload) in ended {
            match result {
                Ok(()) => results[position] = Ok(Output::Buffer(payload.into_one())),
                Err(failure) => failures.push((position, failure, payload)),
            }
        }
        for (position, failure, payload) in failures {
            let error = connection.fail("pipeline", failure).await;
            let error = error.context(format_args!("operation {position}"));
            results[position] = Err(BufferError::new(error, payload.into_one()));
        }
        opcodes.clear();
        self.opcodes = opcodes;
        results
    }
}

impl fmt::Debug for Pipeline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("connection", self.connection)
            .field("operations", &self.opcodes.len())
            .finish()
    }
}
