//! Many independent operations in one call.

use std::ops::Range;
use std::{fmt, mem};

use futures::future::{OptionFuture, join3};
use futures::{StreamExt, stream};
use tokio_rdma_device::{Opcode, Remote, SendFlags};

use super::{Output, RemoteAtomicU64, RemoteRegion, exchanged, request};
use crate::api::connection::{Connection, Failure, Route, Source, Step};
use crate::api::relay::Path;
use crate::api::shared_region::SharedRegion;
use crate::base::error::{Error, Result};
use crate::base::in_place::push_with;
use crate::memory::{Access, Buffer, BufferError, Payload, Role};
use crate::queue::{Finished, Sink};

/// How many transfers may wait for a registration or a bounce buffer at once.
const UNREADY_AT_ONCE: usize = 16;

/// Any number of atomics, READs and WRITEs on one connection, which one task runs in one call.
///
/// It keeps the device as busy as many tasks would, without the cost of waking a task for each
/// operation. Unlike those of a [`Batch`](crate::Batch), the operations are independent: they take
/// effect in any order, and each succeeds or fails by itself. Adds are not combined. Only a
/// [notice](Self::notify) waits for the others.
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
    /// From this length on, every READ and WRITE of a buffer is posted in place.
    shortest_block: usize,
    /// The operations that are ready to be posted, and the memory of the transfers among them.
    opcodes: Vec<Opcode>,
    transfers: Vec<(SendFlags, Payload)>,
    /// The atomics that go by message, with their places among all the operations.
    relayed: Vec<(usize, Opcode)>,
    /// The other operations.
    unready: Vec<Unready>,
}

/// A transfer that needs a registration or a bounce buffer, a notice, or a mistake that waits to be
/// reported.
struct Unready {
    /// Its place among all the operations.
    position: usize,
    request: Result<(Opcode, Route)>,
    payload: Payload,
}

impl<'a> Pipeline<'a> {
    pub(crate) fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            shortest_block: connection.shortest_in_place(),
            opcodes: Vec::new(),
            transfers: Vec::new(),
            relayed: Vec::new(),
            unready: Vec::new(),
        }
    }

    /// Adds a [`RemoteAtomicU64::fetch_add`].
    #[inline]
    pub fn fetch_add(&mut self, word: &'a RemoteAtomicU64, value: u64) -> &mut Self {
        self.push_atomic(word, || word.opcode(request::fetch_add(value)))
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
        self.push_atomic(word, || {
            word.opcode(request::compare_exchange(current, new))
        })
    }

    /// Adds a [`RemoteRegion::read`].
    #[inline]
    pub fn read(&mut self, region: &'a RemoteRegion, offset: usize, buffer: Buffer) -> &mut Self {
        let remote = region.locate(Access::READ, offset, buffer.size());
        self.push_block(region, remote, |remote| Opcode::Read { remote }, buffer)
    }

    /// Adds a [`RemoteRegion::write`].
    #[inline]
    pub fn write(&mut self, region: &'a RemoteRegion, offset: usize, buffer: Buffer) -> &mut Self {
        let remote = region.locate(Access::WRITE, offset, buffer.size());
        let immediate = None;
        let opcode = |remote| Opcode::Write { remote, immediate };
        self.push_block(region, remote, opcode, buffer)
    }

    /// Adds a [`RemoteRegion::read_into`].
    pub fn read_into(
        &mut self,
        region: &'a RemoteRegion,
        offset: usize,
        local: &SharedRegion,
        range: Range<usize>,
    ) -> &mut Self {
        let (opcode, payload) = region.shared_transfer(offset, local, range, Role::Target);
        self.push_other(&region.connection, opcode, payload)
    }

    /// Adds a [`RemoteRegion::write_from`].
    pub fn write_from(
        &mut self,
        region: &'a RemoteRegion,
        offset: usize,
        local: &SharedRegion,
        range: Range<usize>,
    ) -> &mut Self {
        let (opcode, payload) = region.shared_transfer(offset, local, range, Role::Source);
        self.push_other(&region.connection, opcode, payload)
    }

    /// Adds a [`Connection::send`] that leaves once all other operations have succeeded, and not at
    /// all if any has failed. When the peer receives it, every WRITE is in its memory.
    pub fn notify(&mut self, message: Buffer) -> &mut Self {
        let opcode = Opcode::Send { immediate: None };
        self.push_other(self.connection, Ok(opcode), Payload::One(message))
    }

    #[inline(always)]
    fn push_atomic(
        &mut self,
        word: &RemoteAtomicU64,
        opcode: impl FnOnce() -> Opcode,
    ) -> &mut Self {
        let connection = self.connection;
        if !word.connection.is(connection) || !matches!(word.path, Path::Card) {
            return self.push_unusual_atomic(word, opcode());
        }
        push_with(&mut self.opcodes, opcode);
        self
    }

    #[inline(never)]
    fn push_unusual_atomic(&mut self, word: &RemoteAtomicU64, opcode: Opcode) -> &mut Self {
        if !word.connection.is(self.connection) || !word.goes_by_message() {
            return self.push_other(&word.connection, word.admit(opcode), Payload::None);
        }
        self.relayed.push((self.len(), opcode));
        self
    }

    /// The device is idle while a pipeline is filled, so a registered block takes a short way.
    #[inline(always)]
    fn push_block(
        &mut self,
        region: &RemoteRegion,
        remote: Result<Remote>,
        opcode: impl FnOnce(Remote) -> Opcode,
        mut buffer: Buffer,
    ) -> &mut Self {
        if buffer.size() >= self.shortest_block
            && region.connection.is(self.connection)
            && buffer.find_key(&self.connection.0.link.pd)
            && let Ok(remote) = remote
        {
            push_with(&mut self.opcodes, || opcode(remote));
            push_with(&mut self.transfers, || {
                (SendFlags::empty(), Payload::One(buffer))
            });
            return self;
        }
        self.push_other(&region.connection, remote.map(opcode), Payload::One(buffer))
    }

    fn push_other(
        &mut self,
        through: &Connection,
        opcode: Result<Opcode>,
        mut payload: Payload,
    ) -> &mut Self {
        let connection = self.connection;
        let route = |opcode| match through.is(connection) {
            true => Ok((
                opcode,
                connection.route(opcode, payload.size(), Source::of(&payload))?,
            )),
            false => Err(Error::invalid_input(
                "its handle belongs to another connection: use a pipeline for each",
            )),
        };
        match opcode.and_then(route) {
            Ok((opcode, route @ (Route::InPlace | Route::Inline)))
                if !opcode.needs_receive()
                    && (route == Route::Inline || payload.find_keys(&connection.0.link.pd)) =>
            {
                let mut flags = SendFlags::empty();
                flags.set(SendFlags::INLINE, route == Route::Inline);
                self.opcodes.push(opcode);
                self.transfers.push((flags, payload));
            }
            request => self.unready.push(Unready {
                position: self.len(),
                request,
                payload,
            }),
        }
        self
    }

    fn len(&self) -> usize {
        self.opcodes.len() + self.relayed.len() + self.unready.len()
    }

    /// Runs the operations, and gives the result of each, in the order in which they were added.
    /// Each error has its own [outcome](Error::outcome), and that of a transfer has its buffer.
    ///
    /// The pipeline is then empty, and can be filled again.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the operations that have been posted run, and the others do not.
    pub async fn run(&mut self) -> Vec<Result<Output, BufferError>> {
        let (connection, len) = (self.connection, self.len());
        let (mut opcodes, unready) = (mem::take(&mut self.opcodes), mem::take(&mut self.unready));
        let (places, relayed): (Vec<_>, Vec<_>) = mem::take(&mut self.relayed).into_iter().unzip();
        let gaps = unready.iter().map(|it| it.position);
        let mut collector = Collector::new(len, gaps.chain(places.iter().copied()).collect());
        let mut transfers = mem::take(&mut self.transfers);
        let queue = &connection.0.link.queue;
        let ready = queue.execute_each(&opcodes, &mut transfers, &mut collector);
        let (notices, unready): (Vec<_>, Vec<_>) =
            unready.into_iter().partition(Unready::is_notice);
        let unready: Vec<_> = unready
            .into_iter()
            .map(|unready| unready.run(connection))
            .collect();
        let unready = stream::iter(unready).buffer_unordered(UNREADY_AT_ONCE);
        let relayed = relay(connection, &relayed);
        let ((), ended, relayed) = join3(ready, unready.collect::<Vec<_>>(), relayed).await;
        let confirming = connection.confirm_writes(opcodes.iter().copied());
        OptionFuture::from(confirming).await;

        let Collector {
            mut results,
            mut unusual,
            ..
        } = collector;
        results.resize_with(len, placeholder);
        for (&position, result) in places.iter().zip(relayed.results) {
            results[position] = result;
        }
        let failed = relayed.unusual.into_iter();
        unusual.extend(failed.map(|(at, result, payload)| (places[at], result, payload)));
        unusual.extend(ended);
        for ended in unusual {
            report(connection, ended, &mut results).await;
        }
        for mut notice in notices {
            if let Some(failed) = results.iter().find_map(|it| it.as_ref().err()) {
                let message = format!("the notice is withheld, because of {failed}");
                notice.request = Err(Error::new(failed.error().kind(), message));
            }
            report(connection, notice.run(connection).await, &mut results).await;
        }
        opcodes.clear();
        // Their memory has been taken out, so there is nothing to drop.
        transfers.drain(..).for_each(mem::forget);
        (self.opcodes, self.transfers) = (opcodes, transfers);
        results
    }
}

/// The position, the result and the memory of a transfer, or of an operation that failed.
type Ended = (usize, Result<(), Failure>, Payload);

/// Puts the result of an operation in its place.
async fn report(
    connection: &Connection,
    (position, result, payload): Ended,
    results: &mut [Result<Output, BufferError>],
) {
    results[position] = match (result, payload) {
        (Ok(()), Payload::One(buffer)) => Ok(Output::Buffer(buffer)),
        (Ok(()), _) => Ok(Output::Done),
        (Err(failure), payload) => {
            let error = connection.fail("pipeline", failure).await;
            let error = error.context(format_args!("operation {position}"));
            Err(BufferError::new(error, payload.into_one()))
        }
    };
}

/// Runs atomics that go by message.
async fn relay(connection: &Connection, opcodes: &[Opcode]) -> Collector {
    let mut collector = Collector::new(opcodes.len(), Vec::new());
    if opcodes.is_empty() {
        return collector;
    }
    match connection.relay().await {
        Ok(queue) => {
            queue.execute_each(opcodes, &mut [], &mut collector).await;
            for (_, result, _) in &mut collector.unusual {
                *result = mem::replace(result, Ok(())).map_err(Failure::of_relay);
            }
        }
        Err(cause) => {
            let refused = |at| (at, Err(cause.clone().into()), Payload::None);
            collector.unusual = (0..opcodes.len()).map(refused).collect();
        }
    }
    collector
}

impl Unready {
    fn is_notice(&self) -> bool {
        matches!(self.request, Ok((Opcode::Send { .. }, _)))
    }

    async fn run(self, connection: &Connection) -> Ended {
        let (opcode, route) = match self.request {
            Ok(request) => request,
            Err(cause) => return (self.position, Err(cause.into()), self.payload),
        };
        let mut step = Step::new(opcode, route, self.payload);
        let result = connection.run(&mut step).await;
        (self.position, result, step.payload)
    }
}

/// Gathers results under the queue's lock, where it can do no more than note the unusual ones.
struct Collector {
    results: Vec<Result<Output, BufferError>>,
    /// The positions of the operations that run by themselves, from the last to the first.
    gaps: Vec<usize>,
    unusual: Vec<Ended>,
}

/// Stands in for a result until that is known.
fn placeholder() -> Result<Output, BufferError> {
    Ok(Output::Prior(0))
}

impl Collector {
    fn new(len: usize, mut gaps: Vec<usize>) -> Self {
        gaps.sort_by(|a, b| b.cmp(a));
        Self {
            results: Vec::with_capacity(len),
            gaps,
            unusual: Vec::new(),
        }
    }

    #[inline(always)]
    fn skip_gaps(&mut self) {
        while self.gaps.pop_if(|gap| *gap == self.results.len()).is_some() {
            self.results.push(placeholder());
        }
    }
}

impl Sink for Collector {
    #[inline(always)]
    fn prior(&mut self, opcode: &Opcode, prior: u64) {
        self.skip_gaps();
        push_with(&mut self.results, || match *opcode {
            Opcode::CompareSwap { expected, .. } => {
                Ok(Output::Exchanged(exchanged(prior, expected)))
            }
            _ => Ok(Output::Prior(prior)),
        });
    }

    #[inline(always)]
    fn buffer(&mut self, buffer: Buffer) {
        self.skip_gaps();
        push_with(&mut self.results, || Ok(Output::Buffer(buffer)));
    }

    fn other(&mut self, Finished { result, payload }: Finished) {
        self.skip_gaps();
        let result = result.map(drop).map_err(Failure::Ended);
        self.unusual.push((self.results.len(), result, payload));
        self.results.push(placeholder());
    }
}

impl fmt::Debug for Pipeline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("connection", self.connection)
            .field("operations", &self.len())
            .finish()
    }
}
