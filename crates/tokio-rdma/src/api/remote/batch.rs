//! Operations that take effect in order.

use tokio_rdma_device::{Opcode, SendFlags};

use super::atomic::exchanged;
use super::fences::Fences;
use super::{Keeper, Output, Outputs, RemoteAtomicU64, RemoteRegion};
use crate::api::connection::{Connection, Failure, restore};
use crate::base::error::{Error, ErrorKind, Outcome, Result};
use crate::base::verb::Verb;
use crate::memory::{Buffer, BufferError, Payload};
use crate::queue::{Few, Finished, Operation};

/// Operations on one connection that go out in one post and take effect in order.
///
/// The library sets the fences that the transport needs for that, and no others. A batch is not a
/// transaction: operations of other connections can come between its steps. Up to four operations
/// need no allocation, and the most is the [send queue's depth](crate::Options::send_queue_depth).
///
/// ```
#[doc = doc_connected!()]
/// let log = client.offered_region()?;
/// let tail = log.atomic_u64(0)?;
///
/// // Whoever sees the new tail also sees the record.
/// let outputs = client.batch().write_slice(&log, 64, b"entry").fetch_add(&tail, 5).run().await?;
/// assert_eq!(outputs[1].prior(), Some(0));
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a> {
    connection: &'a Connection,
    steps: Few<Step>,
    /// Those of its handles, which may be dropped before it runs.
    keepers: Few<Keeper>,
}

#[derive(Debug)]
struct Step {
    /// A mistake waits here for `run`, so that the builder's calls can be chained.
    opcode: Result<Opcode>,
    payload: Payload,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            steps: Few::new(),
            keepers: Few::new(),
        }
    }

    fn push(mut self, through: &Connection, opcode: Result<Opcode>, payload: Payload) -> Self {
        let opcode = match through.is(self.connection) {
            true => opcode,
            false => Err(Error::invalid_input(
                "its handle belongs to another connection, and nothing is ordered between two",
            )),
        };
        self.steps.push(Step { opcode, payload });
        self
    }

    fn push_atomic(mut self, word: &RemoteAtomicU64, opcode: Opcode) -> Self {
        self.keepers.extend(word.keeper.clone());
        self.push(&word.connection, Ok(opcode), Payload::None)
    }

    fn push_transfer(
        mut self,
        region: &RemoteRegion,
        opcode: Result<Opcode>,
        buffer: Buffer,
    ) -> Self {
        self.keepers.extend(region.keeper.clone());
        self.push(&region.connection, opcode, Payload::One(buffer))
    }

    /// Adds a [`RemoteAtomicU64::fetch_add`]. It is never combined with other adds.
    pub fn fetch_add(self, word: &RemoteAtomicU64, value: u64) -> Self {
        self.push_atomic(word, word.add(value))
    }

    /// Adds a [`RemoteAtomicU64::fetch_sub`].
    pub fn fetch_sub(self, word: &RemoteAtomicU64, value: u64) -> Self {
        self.fetch_add(word, value.wrapping_neg())
    }

    /// Adds a [`RemoteAtomicU64::load`].
    pub fn load(self, word: &RemoteAtomicU64) -> Self {
        self.fetch_add(word, 0)
    }

    /// Adds a [`RemoteAtomicU64::compare_exchange`]. Later operations run whether or not it matches.
    pub fn compare_exchange(self, word: &RemoteAtomicU64, current: u64, new: u64) -> Self {
        self.push_atomic(word, word.exchange(current, new))
    }

    /// Adds a [`RemoteRegion::read`].
    pub fn read(self, region: &RemoteRegion, offset: usize, buffer: Buffer) -> Self {
        let opcode = region.read_opcode(offset, buffer.len());
        self.push_transfer(region, opcode, buffer)
    }

    /// Adds a [`RemoteRegion::write`].
    pub fn write(self, region: &RemoteRegion, offset: usize, buffer: Buffer) -> Self {
        let opcode = region.write_opcode(offset, buffer.len(), None);
        self.push_transfer(region, opcode, buffer)
    }

    /// Adds a [`RemoteRegion::write_slice`]. Its output is the pooled buffer that held the copy.
    pub fn write_slice(self, region: &RemoteRegion, offset: usize, data: &[u8]) -> Self {
        match self.connection.buffer(data.len()) {
            Ok(mut buffer) => {
                buffer.copy_from_slice(data);
                self.write(region, offset, buffer)
            }
            Err(error) => self.push_transfer(region, Err(error), Buffer::default()),
        }
    }

    /// Adds a [`RemoteRegion::write_with_immediate`].
    pub fn write_with_immediate(
        self,
        region: &RemoteRegion,
        offset: usize,
        buffer: Buffer,
        immediate: u32,
    ) -> Self {
        let opcode = region.write_opcode(offset, buffer.len(), Some(immediate));
        self.push_transfer(region, opcode, buffer)
    }

    /// Adds a [`Connection::send`].
    pub fn send(self, buffer: Buffer) -> Self {
        let connection = self.connection;
        self.push(
            connection,
            Ok(Opcode::Send { immediate: None }),
            Payload::One(buffer),
        )
    }

    /// Runs the operations, and gives the result of each.
    ///
    /// If any of them is wrong, or the transport cannot order them, none is posted. If the outcome
    /// of a failure is unknown, the batch may have run up to any point. Either way the error has
    /// the buffers, in order.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the batch is withdrawn whole or runs whole.
    pub async fn run(mut self) -> Result<Outputs, BufferError<Vec<Buffer>>> {
        let failure = match self.execute().await {
            Ok(priors) => {
                return Ok(Outputs(
                    self.steps
                        .into_iter()
                        .zip(priors)
                        .map(Output::new)
                        .collect(),
                ));
            }
            Err(failure) => failure,
        };
        let transfers = self.steps.into_iter().filter(|step| !step.is_atomic());
        let buffers = transfers.map(|step| step.payload.into_one()).collect();
        Err(BufferError::new(
            self.connection.fail("batch", failure).await,
            buffers,
        ))
    }

    /// Leaves each buffer in its step, whatever happens.
    async fn execute(&mut self) -> Result<Few<u64>, Failure> {
        let mut operations = Few::new();
        let requests = match self.prepare(&mut operations).await {
            Ok(requests) => requests,
            Err(cause) => {
                self.settle(operations.into_iter().map(Operation::refused));
                return Err(cause.into());
            }
        };
        let finished = self
            .connection
            .0
            .link
            .queue
            .execute_all(operations, requests)
            .await;
        let results = self.settle(finished);
        let untouched = results
            .iter()
            .all(|result| *result == Err(Outcome::NotApplied));
        let outcome = if untouched {
            Outcome::NotApplied
        } else {
            Outcome::Unknown
        };
        results
            .into_iter()
            .map(|result| result.map_err(|_| Failure::Ended(outcome)))
            .collect()
    }

    /// Fills `operations`, and says how many send slots they take.
    async fn prepare(&mut self, operations: &mut Few<Operation>) -> Result<u32> {
        let (connection, limits) = (self.connection, &self.connection.0.link.limits);
        let mut fences = Fences::new(connection.device().0.info().transport);
        let mut requests = 0;
        for (index, step) in self.steps.iter_mut().enumerate() {
            let prepared = async {
                let opcode = step.opcode.clone()?;
                let fenced = fences.next(Verb::of(&opcode))?;
                let mut operation = connection.prepare(opcode, &mut step.payload).await?;
                operation.flags.set(SendFlags::FENCE, fenced);
                Ok::<_, Error>(operation)
            };
            let operation = prepared
                .await
                .map_err(|error| error.context(format_args!("operation {index}")))?;
            requests += operation.request_count(limits);
            operations.push(operation);
        }
        u32::try_from(requests).ok().filter(|&requests| requests <= limits.depth).ok_or_else(|| {
            let message = format!(
                "it takes {requests} requests, and the send queue holds {}: shorten it, or raise \
                 `Options::send_queue_depth`",
                limits.depth
            );
            Error::new(ErrorKind::TooLong, message)
        })
    }

    fn settle(
        &mut self,
        finished: impl IntoIterator<Item = Finished>,
    ) -> Few<Result<u64, Outcome>> {
        let settle = |(step, Finished { result, payload }): (&mut Step, Finished)| {
            restore(&mut step.payload, payload, result.is_ok());
            result
        };
        self.steps.iter_mut().zip(finished).map(settle).collect()
    }
}

impl Step {
    fn is_atomic(&self) -> bool {
        matches!(self.payload, Payload::None)
            && self
                .opcode
                .as_ref()
                .map_or(true, |opcode| Verb::of(opcode) == Verb::Atomic)
    }
}

impl Output {
    fn new((step, prior): (Step, u64)) -> Self {
        match step.opcode {
            Ok(Opcode::FetchAdd { .. }) => Self::Prior(prior),
            Ok(Opcode::CompareSwap { expected, .. }) => Self::Exchanged(exchanged(prior, expected)),
            _ => Self::Buffer(step.payload.into_one()),
        }
    }
}
