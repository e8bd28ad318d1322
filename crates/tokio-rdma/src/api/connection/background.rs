//! Work that goes on while its caller is parked, and stops as soon as its caller is dropped.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use futures::FutureExt;
use futures::future::{MaybeDone, maybe_done};
use parking_lot::ReentrantMutex;
use tokio::task::coop;

use crate::base::runtime::Runtime;

/// Runs `work` in a task of `runtime`.
///
/// Unlike with a plain task, the first poll of this future also polls `work`, and dropping this
/// future drops `work` before it returns. If the runtime has gone, this future finishes the work.
pub(super) async fn in_background<F>(runtime: &Runtime, work: F) -> F::Output
where
    F: Future<Output: Send> + Send + 'static,
{
    let mut work = Box::pin(maybe_done(work));
    // Without this, a caller that has used up its budget would join no line in the first poll.
    if coop::unconstrained(&mut work).now_or_never().is_none() {
        let cell = WorkCell(Arc::new(ReentrantMutex::new(RefCell::new(Some(work)))));
        let shared = Arc::clone(&cell.0);
        let task = runtime.spawn(poll_fn(move |cx| match &mut *shared.lock().borrow_mut() {
            Some(work) => work.poll_unpin(cx),
            None => Poll::Ready(()),
        }));
        let _runtime_has_gone = task.abort_on_drop().await;
        work = cell.take().expect("only this future empties the cell");
        work.as_mut().await;
    }
    let output = work.as_mut().take_output();
    output.expect("the work has finished")
}

type Work<F> = Pin<Box<MaybeDone<F>>>;

/// The caller's hold on the work. The task polls the work only while it has the lock.
struct WorkCell<F: Future>(Arc<ReentrantMutex<RefCell<Option<Work<F>>>>>);

impl<F: Future> WorkCell<F> {
    /// The work can run wakers. If one of them drops the caller's future, this gives `None` and
    /// does not deadlock: the aborted task then drops the work as soon as its poll has ended.
    fn take(&self) -> Option<Work<F>> {
        self.0.lock().try_borrow_mut().ok()?.take()
    }
}

impl<F: Future> Drop for WorkCell<F> {
    fn drop(&mut self) {
        drop(self.take());
    }
}
