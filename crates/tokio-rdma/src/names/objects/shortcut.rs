//! The future of an object's single atomic, which takes a short way while all is well.
//!
//! Whatever needs waiting or another try is left to the *detour*, an ordinary `async` block.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::counter::Word;
use crate::api::remote::{RemoteAtomicU64, Request};
use crate::base::error::Result;
use crate::base::process::Moment;
use crate::names::client::attempt::Bound;
use crate::queue::Atomic;

/// One atomic on the word of an object.
pub(super) trait Call<'a>: Copy + Send {
    /// The word, unless the call has to take the detour from the start.
    fn word(self) -> Option<&'a Word>;

    fn request(self) -> impl Request;

    /// The end of the values that the owner has to vouch for, unless `prior` needs the detour.
    fn end(self, prior: u64) -> Option<u64>;
}

/// Runs `call`, and gives the prior value. `detour` gets the result of the first try, if there was one.
#[inline(always)]
pub(super) fn shortcut<'a, C: Call<'a>, D: Future<Output = Result<u64>> + Send>(
    call: C,
    detour: impl Fn(C, Option<Result<u64>>) -> D + Send,
) -> impl Future<Output = Result<u64>> + Send {
    Shortcut {
        call,
        is_new: true,
        first_try: None,
        detour: None,
        start_detour: detour,
    }
}

pin_project! {
    /// The state machine of `attempt!` costs an add a tenth of its instructions. So this makes the
    /// first try by hand, if that need not wait for anything, and leaves all else to the detour.
    struct Shortcut<'a, C, S, D> {
        call: C,
        is_new: bool,
        first_try: Option<Try<'a>>,
        #[pin]
        detour: Option<D>,
        start_detour: S,
    }
}

struct Try<'a> {
    bound: &'a Bound<RemoteAtomicU64>,
    atomic: Atomic<'a>,
    start: Moment,
}

impl<'a> Try<'a> {
    #[inline(always)]
    fn new(bound: &'a Bound<RemoteAtomicU64>, atomic: Atomic<'a>) -> Self {
        let start = Moment::now();
        Self {
            bound,
            atomic,
            start,
        }
    }
}

/// Whether `prior` can be returned as it is, for a try that began at `start`.
#[inline(always)]
fn stands<'a>(
    call: impl Call<'a>,
    prior: u64,
    bound: &Bound<RemoteAtomicU64>,
    start: Moment,
) -> bool {
    call.end(prior)
        .is_some_and(|end| bound.binding.vouches_for(end, start))
}

impl<'a, C, S, D> Future for Shortcut<'a, C, S, D>
where
    C: Call<'a>,
    S: Fn(C, Option<Result<u64>>) -> D,
    D: Future<Output = Result<u64>>,
{
    type Output = Result<u64>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<u64>> {
        let this = self.as_mut().project();
        if let Some(tried) = this.first_try {
            let claimed = tried.atomic.try_claim();
            if let Some(prior) = claimed
                && stands(*this.call, prior, tried.bound, tried.start)
            {
                // It has given up its slot, so a drop would only cost instructions.
                mem::forget(this.first_try.take());
                return Poll::Ready(Ok(prior));
            }
            return self.poll_first_try(claimed, cx);
        }
        if !mem::take(this.is_new) {
            return self.poll_detour(cx);
        }
        if let Some(word) = this.call.word()
            && let bound = word.first()
            && bound.is_ready()
            && let Some(queue) = bound.target.direct_queue()
        {
            let opcode = || bound.target.opcode(this.call.request());
            let Some(atomic) = Atomic::try_submit(queue, opcode, false, cx.waker()) else {
                *this.first_try = Some(Try::new(bound, Atomic::new(queue)));
                return self.poll_first_try(None, cx);
            };
            // This replaces `None`, which the compiler cannot see.
            mem::forget(this.first_try.replace(Try::new(bound, atomic)));
            return Poll::Pending;
        }
        self.take_detour(None, cx)
    }
}

impl<'a, C, S, D> Shortcut<'a, C, S, D>
where
    C: Call<'a>,
    S: Fn(C, Option<Result<u64>>) -> D,
    D: Future<Output = Result<u64>>,
{
    /// Goes on with a first try that has not ended, has failed, or has `claimed` a result that nobody
    /// has vouched for yet.
    #[inline(never)]
    fn poll_first_try(
        mut self: Pin<&mut Self>,
        claimed: Option<u64>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<u64>> {
        let this = self.as_mut().project();
        let tried = this.first_try.as_mut().expect("the caller has found it");
        let Try { bound, start, .. } = *tried;
        let result = match claimed {
            Some(prior) => Ok(prior),
            None => ready!(
                tried
                    .atomic
                    .poll(bound.target.opcode(this.call.request()), cx)
            ),
        };
        *this.first_try = None;
        match result.map_err(|outcome| bound.target.failed(this.call.request(), outcome)) {
            Ok(prior) if stands(*this.call, prior, bound, start) => Poll::Ready(Ok(prior)),
            result => self.take_detour(Some(result), cx),
        }
    }

    #[inline(never)]
    fn take_detour(
        mut self: Pin<&mut Self>,
        tried: Option<Result<u64>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<u64>> {
        let mut this = self.as_mut().project();
        let detour = (this.start_detour)(*this.call, tried);
        this.detour.set(Some(detour));
        self.poll_detour(cx)
    }

    #[inline(never)]
    fn poll_detour(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<u64>> {
        let detour = self.project().detour.as_pin_mut();
        (detour.expect("the future of an atomic was polled after it had completed")).poll(cx)
    }
}
