//! Operations that take effect in order.

use std::{fmt, mem};

use tokio_rdma_device::{Opcode, SendFlags};

use super::fences::Fences;
use super::{Keeper, Output, Outputs, RemoteAtomicU64, RemoteRegion, exchanged, request};
use crate::api::connection::{Connection, Failure, Source, Step};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::verb::Verb;
use crate::memory::{Buffer, BufferError, Payload};
use crate::queue::{Few, count_pieces};

/// Operations on one connection that go out in one post and take effect in order.
///
/// The library sets the fences that the transport needs for that, and no others. A batch is not a
/// transaction: operations of other connections can come between its steps. Up to four operations
/// need no allocation, and the most is the [send queue's depth](crate::Options::send_queue_depth).
/// Atomics that [go by message](RemoteAtomicU64::goes_by_message) share a batch only with each other.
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
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a> {
    connection: &'a Connection,
    steps: Few<Step>,
    /// Those of its handles, which may be dropped before it runs.
    keepers: Few<Keeper>,
    fences: Fences,
    /// How many of the steps, and the one that is being added, are atomics that go by message.
    relayed: usize,
    /// The first mistake, which waits here for `run` so that the builder's calls can be chained.
    /// With it are the buffers of the mistaken operation and of all that follow.
    refusal: Option<(Error, Vec<Buffer>)>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            steps: Few::new(),
            keepers: Few::new(),
            fences: Fences::new(connection.device().0.info().transport),
            relayed: 0,
            refusal: None,
        }
    }

    fn push(
        mut self,
        through: &Connection,
        opcode: Result<Opcode>,
        payload: Payload,
        source: Source,
    ) -> Self {
        if self.refusal.is_none() {
            match self.check(through, opcode, payload.size(), source) {
                Ok(mut step) => {
                    step.payload = payload;
                    self.steps.push(step);
                    return self;
                }
                Err(error) => {
                    let error = error.context(format_args!("operation {}", self.steps.len()));
                    self.refusal = Some((error, Vec::new()));
                }
            }
        }
        if let (Some((_, buffers)), Payload::One(buffer)) = (&mut self.refusal, payload) {
            buffers.push(buffer);
        }
        self
    }

    /// Makes the next step, without its payload.
    fn check(
        &mut self,
        through: &Connection,
        opcode: Result<Opcode>,
        size: usize,
        source: Source,
    ) -> Result<Step> {
        if !through.is(self.connection) {
            return Err(Error::invalid_input(
                "its handle belongs to another connection, and nothing is ordered between two",
            ));
        }
        let opcode = opcode?;
        if (1..=self.steps.len()).contains(&self.relayed) {
            let message = "the batch's atomics go by message, since a card has none, and nothing \
                           orders them with its other operations: await those separately";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let is_fenced = self.fences.next(Verb::of(&opcode))?;
        let route = self.connection.route(opcode, size, source)?;
        let mut step = Step::new(opcode, route, Payload::None);
        step.flags.set(SendFlags::FENCE, is_fenced);
        Ok(step)
    }

    fn push_atomic(mut self, word: &RemoteAtomicU64, opcode: Opcode) -> Self {
        self.keepers.extend(word.keeper.clone());
        self.relayed += usize::from(word.goes_by_message());
        self.push(
            &word.connection,
            word.admit(opcode),
            Payload::None,
            Source::Buffers(0),
        )
    }

    fn push_transfer(
        mut self,
        region: &RemoteRegion,
        opcode: Result<Opcode>,
        buffer: Buffer,
        source: Source,
    ) -> Self {
        self.keepers.extend(region.keeper.clone());
        self.push(&region.connection, opcode, Payload::One(buffer), source)
    }

    /// Adds a [`RemoteAtomicU64::fetch_add`]. It is never combined with other adds.
    pub fn fetch_add(self, word: &RemoteAtomicU64, value: u64) -> Self {
        self.push_atomic(word, word.opcode(request::fetch_add(value)))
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
        self.push_atomic(word, word.opcode(request::compare_exchange(current, new)))
    }

    /// Adds a [`RemoteRegion::read`].
    pub fn read(self, region: &RemoteRegion, offset: usize, buffer: Buffer) -> Self {
        let opcode = region.read_opcode(offset, buffer.len());
        self.push_transfer(region, opcode, buffer, Source::Buffers(1))
    }

    /// Adds a [`RemoteRegion::write`].
    pub fn write(self, region: &RemoteRegion, offset: usize, buffer: Buffer) -> Self {
        let opcode = region.write_opcode(offset, buffer.len(), None);
        self.push_transfer(region, opcode, buffer, Source::Buffers(1))
    }

    /// Adds a [`RemoteRegion::write_slice`]. Its output is the pooled buffer that held the copy.
    pub fn write_slice(self, region: &RemoteRegion, offset: usize, data: &[u8]) -> Self {
        let (opcode, copy) = match self.connection.buffer(data.len()) {
            Ok(mut copy) => {
                copy.copy_from_slice(data);
                (region.write_opcode(offset, data.len(), None), copy)
            }
            Err(error) => (Err(error), Buffer::default()),
        };
        self.push_transfer(region, opcode, copy, Source::Slice)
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
        self.push_transfer(region, opcode, buffer, Source::Buffers(1))
    }

    /// Adds a [`Connection::send`].
    pub fn send(self, buffer: Buffer) -> Self {
        let connection = self.connection;
        self.push(
            connection,
            Ok(Opcode::Send { immediate: None }),
            Payload::One(buffer),
            Source::Buffers(1),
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
        let Err(failure) = self.execute().await else {
            return Ok(Outputs(self.steps.iter_mut().map(Output::take).collect()));
        };
        let outputs = self.steps.iter_mut().map(Output::take);
        let mut buffers: Vec<_> = outputs.filter_map(Output::into_buffer).collect();
        buffers.extend(self.refusal.into_iter().flat_map(|(_, buffers)| buffers));
        let error = self.connection.fail("batch", failure).await;
        Err(BufferError::new(error, buffers))
    }

    /// Leaves each buffer in its step, whatever happens.
    async fn execute(&mut self) -> Result<(), Failure> {
        if let Some((error, _)) = &self.refusal {
            return Err(error.clone().into());
        }
        let requests = self.request_count()?;
        if self.relayed == 0 {
            return self.connection.run_batch(&mut self.steps, requests).await;
        }
        Box::pin(self.connection.relay_batch(&mut self.steps, requests)).await
    }

    /// How many send slots it takes, if the send queue has that many.
    fn request_count(&self) -> Result<u32> {
        let limits = &self.connection.0.link.limits;
        let counts = self
            .steps
            .iter()
            .map(|step| count_pieces(step.opcode, &step.payload, limits.piece));
        let requests: usize = counts.sum();
        if requests <= limits.depth as usize {
            return Ok(requests as u32);
        }
        let message = format!(
            "it takes {requests} requests, and the send queue holds {}: shorten it, or raise \
             `Options::send_queue_depth`",
            limits.depth
        );
        Err(Error::new(ErrorKind::TooLong, message))
    }
}

impl<'a> fmt::Debug for Batch<'a> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verbs = self.steps.iter().map(|step| Verb::of(&step.opcode));
        f.debug_struct("Batch")
            .field("connection", self.connection)
            .field("operations", &verbs.collect::<Vec<_>>())
            .field("mistake", &self.refusal.as_ref().map(|(error, _)| error))
            .finish()
    }
}

impl Output {
    /// Takes the result out of `step`.
    fn take(step: &mut Step) -> Self {
        match step.opcode {
            Opcode::FetchAdd { .. } => Self::Prior(step.prior),
            Opcode::CompareSwap { expected, .. } => {
                Self::Exchanged(exchanged(step.prior, expected))
            }
            _ => Self::Buffer(mem::take(&mut step.payload).into_one()),
        }
    }
}
