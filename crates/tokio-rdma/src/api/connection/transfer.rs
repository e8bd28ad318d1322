//! The common way of every READ, WRITE and SEND: check, register, submit, give the buffers back.

use std::mem;

use tokio_rdma_device::{Opcode, SendFlags, Transport};

use super::{Connection, Failure};
use crate::base::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, BufferError, Payload};
use crate::queue::Operation;

impl Connection {
    /// Makes an operation that the device can run. That takes `payload` unless this fails or a
    /// bounce buffer stands in for it; [`restore`] undoes either.
    pub(crate) async fn prepare(&self, opcode: Opcode, payload: &mut Payload) -> Result<Operation> {
        let (pd, limits, size) = (&self.0.link.pd, &self.0.link.limits, payload.size());
        let mut operation = Operation::bare(opcode);
        match opcode {
            Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. } => {
                return self
                    .0
                    .link
                    .atomic_refusal
                    .clone()
                    .map_or(Ok(operation), Err);
            }
            Opcode::Read { .. } => {
                self.0.link.read_refusal.clone().map_or(Ok(()), Err)?;
                // On iWARP the target needs remote rights, which no private buffer may ever have.
                if pd.device().transport == Transport::Iwarp && size > 0 {
                    operation.payload = Payload::Bounce(pd.bounce(size)?);
                    operation.payload.register(pd).await?;
                    return Ok(operation);
                }
            }
            // Some iWARP devices refuse it at the post, which would end the connection.
            Opcode::Send { immediate: Some(_) }
            | Opcode::Write {
                immediate: Some(_), ..
            } if pd.device().transport == Transport::Iwarp => {
                let message = "iWARP has no immediate data: put it into a message";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            Opcode::Send { .. } => self.check_message(payload)?,
            Opcode::Write { .. } => {}
        }
        // Older providers for Intel's cards copy only the first segment of inline data.
        let fits_inline =
            (1..=limits.inline as usize).contains(&size) && payload.segment_count() == 1;
        if fits_inline && !opcode.fetches() {
            operation.flags = SendFlags::INLINE;
        } else {
            payload.register(pd).await?;
        }
        operation.payload = mem::take(payload);
        Ok(operation)
    }

    /// A SEND cannot be split: the peer would see several messages.
    fn check_message(&self, payload: &Payload) -> Result<()> {
        let (limits, device) = (self.0.link.limits.piece, self.device().name());
        let (size, count) = (payload.size(), payload.segment_count());
        let message = if size > limits.bytes as usize {
            format!(
                "the message is {size} bytes long, and the limit of {device} is {}: send it in parts, or WRITE it",
                limits.bytes
            )
        } else if count > limits.segments as usize {
            format!(
                "the message is in {count} buffers, and the limit is {}: copy some together",
                limits.segments
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::TooLong, message))
    }

    /// Runs one transfer, if `opcode` says that its arguments are good.
    async fn transfer(
        &self,
        name: &str,
        opcode: Result<Opcode>,
        payload: &mut Payload,
    ) -> Result<()> {
        let attempt = async {
            let operation = self.prepare(opcode?, payload).await?;
            let finished = self.0.link.queue.execute(operation).await;
            restore(payload, finished.payload, finished.result.is_ok());
            finished.result.map_err(Failure::Ended)
        };
        match attempt.await {
            Ok(_) => Ok(()),
            Err(failure) => Err(self.fail(name, failure).await),
        }
    }

    pub(crate) async fn transfer_one(
        &self,
        name: &str,
        opcode: Result<Opcode>,
        buffer: Buffer,
    ) -> Result<Buffer, BufferError> {
        let mut payload = Payload::One(buffer);
        with_memory(
            self.transfer(name, opcode, &mut payload).await,
            payload.into_one(),
        )
    }

    pub(crate) async fn transfer_many(
        &self,
        name: &str,
        opcode: Result<Opcode>,
        buffers: Vec<Buffer>,
    ) -> Result<Vec<Buffer>, BufferError<Vec<Buffer>>> {
        let mut payload = Payload::Many(buffers);
        with_memory(
            self.transfer(name, opcode, &mut payload).await,
            payload.into_many(),
        )
    }

    /// Runs one transfer through a pooled buffer of `len` bytes, which `fill` prepares.
    pub(crate) async fn transfer_pooled(
        &self,
        name: &str,
        opcode: Result<Opcode>,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Buffer> {
        let pools = &self.0.link.queue.shard().pools;
        match opcode.and_then(|opcode| Ok((opcode, pools.take(len)?))) {
            Ok((opcode, mut buffer)) => {
                fill(&mut buffer);
                Ok(self.transfer_one(name, Ok(opcode), buffer).await?)
            }
            Err(cause) => Err(self.fail(name, cause.into()).await),
        }
    }
}

/// Puts what an operation gave back into the `payload` that [`Connection::prepare`] was given.
pub(crate) fn restore(payload: &mut Payload, returned: Payload, succeeded: bool) {
    match returned {
        Payload::Bounce(bounce) if succeeded => bounce.copy_to(payload),
        Payload::Bounce(_) | Payload::None => {}
        returned => *payload = returned,
    }
}

fn with_memory<B>(result: Result<()>, memory: B) -> Result<B, BufferError<B>> {
    match result {
        Ok(()) => Ok(memory),
        Err(error) => Err(BufferError::new(error, memory)),
    }
}
