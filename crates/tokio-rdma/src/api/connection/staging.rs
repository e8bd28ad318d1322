//! How checked operations get registered memory and their turn, and reach the queue.
//!
//! An operation whose memory is ready is submitted in its first poll. Any other is staged by a
//! background task, so that a caller who parks its future holds up nobody. Those tasks take turns
//! in the order of their first polls, and while any of them waits, a later message or borrower of
//! scratch memory lines up behind it. That is what keeps messages in order.

use std::future::poll_fn;
use std::mem;
use std::pin::pin;
use std::sync::Arc;

use futures::future::{Either, select};
use tokio_rdma_device::{Opcode, SendFlags};

use super::background::{WorkHandle, in_background};
use super::turns::{Turn, Turns};
use super::{Connection, Failure};
use crate::base::error::{Outcome, Result};
use crate::base::verb::Verb;
use crate::memory::{DevicePd, Loan, Payload, Pools, Scratch, Shortage, Window};
use crate::queue::{Few, Finished, Operation};

/// How much of a READ's target is copied to its scratch buffer first, so that a mark which the caller
/// has put there is still there if the READ brings nothing.
const KEPT_HEAD: usize = 64;

/// How the device gets at an operation's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// There are none.
    Empty,
    /// They travel inside the request, so nothing is registered.
    Inline,
    /// It uses the payload itself, which has to be registered.
    InPlace,
    /// They are copied to or from a scratch buffer.
    Through(Scratch),
}

/// An operation that has been checked, from before it is staged until after it has run.
#[derive(Debug)]
pub(crate) struct Step {
    /// Holds the caller's payload, except while the queue has that.
    pub(crate) operation: Operation,
    /// For an atomic that has run, the prior value.
    pub(crate) prior: u64,
    route: Route,
    /// What the queue gets in place of the payload, if the route leads through scratch memory.
    scratch: Payload,
}

/// How steps are handed to the queue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Submission {
    /// One step, whose requests need not fit into the send queue together.
    Single,
    /// A batch, which goes out in one post of this many requests.
    Batch(u32),
}

/// What the operations of one connection share on their way to its queue.
#[derive(Debug)]
pub(super) struct Staging {
    turns: Turns,
    window: Arc<Window>,
}

impl Staging {
    pub(super) fn new(pd: &DevicePd) -> Self {
        Self {
            turns: Turns::new(),
            window: Window::new(pd.budget()),
        }
    }

    /// A loan of `bytes`, if there is room and nobody is ahead in line.
    fn try_lend(&self, bytes: usize) -> Option<Loan> {
        (!self.turns.has_waiters()).then(|| self.window.try_lend(bytes))?
    }

    /// A scratch buffer with its loan, if one can be had at once.
    pub(super) fn try_borrow(&self, kind: Scratch, len: usize, pd: &DevicePd) -> Option<Payload> {
        let loan = self.try_lend(Pools::capacity_for(len))?;
        let mut scratch = kind.try_take(len, pd)?;
        scratch.hold(loan);
        Some(scratch)
    }
}

impl Connection {
    /// Stages and runs `steps`. Whatever happens, each holds its payload again afterwards.
    pub(crate) async fn run(&self, steps: &mut [Step], how: Submission) -> Result<(), Failure> {
        self.0.staging.turns.shorten();
        if self.try_stage(steps) {
            return self.submit(steps, how).await;
        }
        let connection = self.clone();
        let mut moved: Vec<_> = steps.iter_mut().map(Step::take).collect();
        let work =
            |this| async move { (connection.run_in_turn(this, &mut moved, how).await, moved) };
        let (result, mut moved) = in_background(self.runtime(), work).await;
        steps.swap_with_slice(&mut moved);
        result
    }

    /// Makes `steps` ready to be submitted, if that needs no waiting.
    fn try_stage(&self, steps: &mut [Step]) -> bool {
        let (staging, pd) = (&self.0.staging, &*self.0.link.pd);
        if steps.iter().any(Step::is_message) && staging.turns.has_waiters() {
            return false;
        }
        let loan = match scratch_size(steps) {
            0 => None,
            bytes => match staging.try_lend(bytes) {
                None => return false,
                loan => loan,
            },
        };
        let is_ready = steps.iter_mut().all(|step| step.try_stage(pd));
        match is_ready {
            true => fill_scratch(steps, loan),
            false => steps.iter_mut().for_each(Step::unstage),
        }
        is_ready
    }

    /// The background task's work: waits for the turn and for memory, and then runs `steps`.
    async fn run_in_turn(
        &self,
        this: WorkHandle,
        steps: &mut [Step],
        how: Submission,
    ) -> Result<(), Failure> {
        let link = &self.0.link;
        // From here on, closing the connection waits for these steps too.
        let admission = link.queue.admit();
        let admission = admission.ok_or(Failure::Ended(Outcome::NotApplied))?;
        let staging = self.stage_in_turn(this, steps);
        let turn = match select(pin!(staging), pin!(link.closed.wait())).await {
            Either::Left((staged, _)) => staged.map_err(Failure::Refused),
            Either::Right(_) => Err(Failure::Ended(Outcome::NotApplied)),
        };
        let turn = turn.inspect_err(|_| steps.iter_mut().for_each(Step::unstage))?;
        for step in &mut *steps {
            step.operation.admitted = true;
        }
        // The first poll submits, and only then may the next in line go ahead.
        let mut held = Some((turn, admission));
        let mut running = pin!(self.submit(steps, how));
        poll_fn(|cx| {
            let _until_polled = held.take();
            running.as_mut().poll(cx)
        })
        .await
    }

    /// Steps that are no messages and need only a registration take no turn.
    async fn stage_in_turn(
        &self,
        this: WorkHandle,
        steps: &mut [Step],
    ) -> Result<Option<Turn<'_>>> {
        let turn = match steps.iter().any(Step::is_message) || scratch_size(steps) > 0 {
            true => Some(self.0.staging.turns.take(this).await),
            false => None,
        };
        self.stage(steps).await?;
        Ok(turn)
    }

    /// Makes `steps` ready to be submitted. If they need scratch memory, the caller has the turn.
    pub(super) async fn stage(&self, steps: &mut [Step]) -> Result<()> {
        let (link, bytes) = (&self.0.link, scratch_size(steps));
        let need = steps.iter().map(Step::size).sum();
        let mut shortage = Shortage::new(link.pd.budget(), self.runtime(), need, link.send_timeout);
        loop {
            let loan = match bytes {
                0 => None,
                _ => Some(self.0.staging.window.lend(bytes).await),
            };
            let attempt = async {
                for step in &mut *steps {
                    step.stage(&link.pd).await?;
                }
                Ok(())
            };
            let Err(error) = attempt.await else {
                fill_scratch(steps, loan);
                return Ok(());
            };
            // A batch waits empty-handed, so that two batches never wait for each other.
            steps.iter_mut().for_each(Step::unstage);
            loan.into_iter().for_each(Loan::withdraw);
            shortage.wait(error).await?;
        }
    }

    /// Submits `steps`, which are staged, in its first poll, and waits for them.
    pub(super) async fn submit(&self, steps: &mut [Step], how: Submission) -> Result<(), Failure> {
        let queue = &self.0.link.queue;
        let Submission::Batch(requests) = how else {
            let finished = queue.execute(steps[0].take_operation()).await;
            return steps[0].finish(finished).map_err(Failure::Ended);
        };
        let operations = steps.iter_mut().map(Step::take_operation).collect();
        let finished = queue.execute_all(operations, requests).await;
        let results = steps.iter_mut().zip(finished);
        let results: Few<_> = results.map(|(step, end)| step.finish(end)).collect();
        if results.iter().all(Result::is_ok) {
            Ok(())
        } else if results.iter().all(|end| *end == Err(Outcome::NotApplied)) {
            Err(Failure::Ended(Outcome::NotApplied))
        } else {
            Err(Failure::Ended(Outcome::Unknown))
        }
    }
}

/// The bytes of scratch memory that `steps` need.
fn scratch_size(steps: &[Step]) -> usize {
    let copied = steps.iter().filter(|step| step.is_copied());
    copied.map(|step| Pools::capacity_for(step.size())).sum()
}

/// Copies what `steps` send into their scratch buffers. The last of those is the last to be
/// released, so it holds the `loan`.
fn fill_scratch(steps: &mut [Step], mut loan: Option<Loan>) {
    for step in steps.iter_mut().rev().filter(|step| step.is_copied()) {
        if let Some(loan) = loan.take() {
            step.scratch.hold(loan);
        }
        let (payload, scratch) = (&mut step.operation.payload, step.scratch.private_buffers());
        if !step.operation.opcode.fetches() {
            payload.copy_to(scratch);
        } else if let ([target], [scratch]) = (payload.private_buffers(), scratch) {
            let len = target.len().min(KEPT_HEAD);
            scratch[..len].copy_from_slice(&target[..len]);
        }
    }
}

impl Step {
    pub(crate) fn new(opcode: Opcode, route: Route, payload: Payload) -> Self {
        let mut operation = Operation::bare(opcode);
        operation.payload = payload;
        operation
            .flags
            .set(SendFlags::INLINE, route == Route::Inline);
        Self {
            operation,
            prior: 0,
            route,
            scratch: Payload::None,
        }
    }

    pub(crate) fn take_payload(&mut self) -> Payload {
        mem::take(&mut self.operation.payload)
    }

    /// Moves a step that is not staged, and leaves one without a payload in its place.
    fn take(&mut self) -> Self {
        let payload = self.take_payload();
        Self {
            operation: Operation {
                payload,
                ..self.operation
            },
            scratch: Payload::None,
            ..*self
        }
    }

    fn size(&self) -> usize {
        self.operation.payload.size()
    }

    /// Whether it takes a receive at the peer.
    fn is_message(&self) -> bool {
        Verb::of(&self.operation.opcode).needs_receive()
    }

    fn is_copied(&self) -> bool {
        matches!(self.route, Route::Through(_))
    }

    fn try_stage(&mut self, pd: &DevicePd) -> bool {
        match self.route {
            Route::Empty | Route::Inline => true,
            Route::InPlace => self.operation.payload.find_keys(pd),
            Route::Through(kind) => {
                self.scratch = kind.try_take(self.size(), pd).unwrap_or_default();
                !matches!(self.scratch, Payload::None)
            }
        }
    }

    async fn stage(&mut self, pd: &DevicePd) -> Result<()> {
        match self.route {
            Route::Empty | Route::Inline => {}
            Route::InPlace => self.operation.payload.register(pd).await?,
            Route::Through(kind) => self.scratch = kind.take(self.size(), pd).await?,
        }
        Ok(())
    }

    fn unstage(&mut self) {
        self.scratch = Payload::None;
    }

    fn take_operation(&mut self) -> Operation {
        let payload = match self.route {
            Route::Through(_) => mem::take(&mut self.scratch),
            _ => self.take_payload(),
        };
        Operation {
            payload,
            ..self.operation
        }
    }

    /// Takes back what the queue had, and copies what a READ has left in a scratch buffer.
    fn finish(&mut self, Finished { result, payload }: Finished) -> Result<(), Outcome> {
        if !self.is_copied() {
            self.operation.payload = payload;
        } else if result.is_ok() && self.operation.opcode.fetches() {
            payload.copy_to(self.operation.payload.private_buffers());
        }
        self.prior = result?;
        Ok(())
    }
}
