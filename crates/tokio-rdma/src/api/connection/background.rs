//! Work that goes on while its caller is parked, and stops as soon as its caller is dropped.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::{MaybeDone, maybe_done};
use parking_lot::ReentrantMutex;
use tokio::task::coop;

use crate::base::panic::catch_panic;
use crate::base::runtime::Runtime;

/// Runs the work that `make` gives in a task of `runtime`. `make` gets a handle to that work.
///
/// Unlike with a plain task, the first poll of this future also polls the work, and dropping this
/// future drops the work before it returns. If the runtime has gone, this future finishes the work.
pub(super) async fn in_background<F>(
    runtime: &Runtime,
    make: impl FnOnce(WorkHandle) -> F,
) -> F::Output
where
    F: Future<Output: Send> + Send + 'static,
{
    let hold = Hold(Arc::new(WorkCell(ReentrantMutex::default())));
    let handle = WorkHandle(Arc::<WorkCell<F>>::downgrade(&hold.0));
    let mut work = Box::pin(maybe_done(make(handle)));
    // Without this, a caller that has used up its budget would join no line in the first poll.
    if coop::unconstrained(&mut work).now_or_never().is_none() {
        let cell = Arc::clone(&hold.0);
        cell.0.lock().replace(Some((work, Waker::noop().clone())));
        let task = runtime.spawn(poll_fn(move |cx| cell.poll_in_task(cx)));
        let _runtime_has_gone = task.abort_on_drop().await;
        work = hold.take().expect("only this future empties the cell");
        work.as_mut().await;
    }
    let output = work.as_mut().take_output();
    output.expect("the work has finished")
}

/// Lets others poll a piece of work, without waiting for the scheduler to come to its task.
#[derive(Clone, Debug)]
pub(super) struct WorkHandle(Weak<dyn Advance>);

impl WorkHandle {
    /// Polls the work, unless it is being polled already or has no task. This only saves time:
    /// the task finishes the work in any case.
    pub(super) fn advance(&self) {
        self.0.upgrade().inspect(|work| work.advance());
    }
}

trait Advance: Send + Sync {
    fn advance(&self);
}

type Work<F> = Pin<Box<MaybeDone<F>>>;
/// The waker is that of the work's task. It does nothing until that task's first poll.
type WorkAndWaker<F> = (Work<F>, Waker);

/// Holds the work while it has a task. Whoever polls it there has this lock.
struct WorkCell<F: Future>(ReentrantMutex<RefCell<Option<WorkAndWaker<F>>>>);

impl<F: Future> WorkCell<F> {
    fn poll_in_task(&self, cx: &mut Context<'_>) -> Poll<()> {
        // Another thread is advancing the work, and this worker must not wait for it.
        let Some(cell) = self.0.try_lock() else {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        };
        match &mut *cell.borrow_mut() {
            Some((work, task)) => {
                task.clone_from(cx.waker());
                work.poll_unpin(cx)
            }
            None => Poll::Ready(()),
        }
    }
}

impl<F: Future<Output: Send> + Send> Advance for WorkCell<F> {
    /// The work belongs to another caller, so it must not spend this task's budget or unwind into it.
    fn advance(&self) {
        if let Some(cell) = self.0.try_lock()
            && let Ok(mut contents) = cell.try_borrow_mut()
            && let Some((work, task)) = &mut *contents
        {
            let (mut cx, mut is_pending) = (Context::from_waker(task), false);
            catch_panic(|| is_pending = coop::unconstrained(work).poll_unpin(&mut cx).is_pending());
            if !is_pending {
                task.wake_by_ref();
            }
        }
    }
}

/// The caller's hold on the work.
struct Hold<F: Future>(Arc<WorkCell<F>>);

impl<F: Future> Hold<F> {
    /// The work can run wakers. If one of them drops the caller's future, this gives `None` and
    /// does not deadlock: the work then goes when the scheduler drops its aborted task.
    fn take(&self) -> Option<Work<F>> {
        let (work, _) = self.0.0.lock().try_borrow_mut().ok()?.take()?;
        Some(work)
    }
}

impl<F: Future> Drop for Hold<F> {
    fn drop(&mut self) {
        drop(self.take());
    }
}
