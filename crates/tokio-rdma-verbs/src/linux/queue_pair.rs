//! Creates and destroys queue pairs.
#![expect(unsafe_code, reason = "it calls librdmacm and libibverbs")]

use std::any::Any;
use std::sync::Arc;
use std::{io, mem, ptr};

use tokio_rdma_device::{
    Destroyed, DeviceInfo, PostError, QueuePair, QueuePairSpec, QueueSizes, Result, Segment,
    SendRequest,
};

use super::completion::Queue;
use super::control::{self, Control};
use super::error::Attempt;
use super::id::Id;
use super::memory::Domain;
use super::post::Poster;
use super::sys::{self, Raw, api};

/// What an id's entry knows of its queue pair.
#[derive(Clone, Copy, Debug)]
pub(super) struct Attached {
    pub raw: Raw<sys::ibv_qp>,
    pub completions: Raw<sys::ibv_cq>,
}

#[derive(Debug)]
struct Pair {
    poster: Poster,
    sizes: QueueSizes,
    /// Taken when destruction starts.
    parts: Option<Parts>,
}

/// A live queue pair, and what has to outlive it.
#[derive(Debug)]
struct Parts {
    raw: Raw<sys::ibv_qp>,
    id: Id,
    completions: Arc<Queue>,
    domain: Arc<Domain>,
}

pub(super) fn create(
    control: &mut Control,
    id: Id,
    spec: QueuePairSpec,
) -> Result<Box<dyn QueuePair>> {
    let attempt = Attempt::CreateQueuePair(spec.sizes);
    let entry = control.entry(id.raw());
    let device = entry.require_device(attempt)?;
    if entry.queue_pair.is_some() {
        return Err(attempt.refused("the id already has one"));
    }
    check_sizes(spec.sizes, &device.info).map_err(|why| attempt.refused(why))?;

    let here = device.context.key();
    let domain = (spec.domain as Arc<dyn Any + Send + Sync>)
        .downcast::<Domain>()
        .ok();
    let completions = (spec.completions as Arc<dyn Any + Send + Sync>)
        .downcast::<Queue>()
        .ok();
    let (Some(domain), Some(completions)) = (
        domain.filter(|domain| domain.context().key() == here),
        completions.filter(|queue| queue.context.key() == here),
    ) else {
        let name = &device.info.name;
        return Err(attempt.refused(format!(
            "its domain and completion queue must be those of {name}"
        )));
    };
    let ops = device.context.ops();
    let (Some(post_send), Some(post_recv)) = (ops.post_send, ops.post_recv) else {
        return Err(attempt.refused("the device's provider cannot post: use another device"));
    };

    let (raw, granted) = device
        .inline_limit
        .lowering(spec.sizes, |inline| {
            let mut attr = sys::ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: completions.raw.get(),
                recv_cq: completions.raw.get(),
                srq: ptr::null_mut(),
                // Devices differ over what an empty queue means, so each gets at least one slot.
                cap: sys::ibv_qp_cap {
                    max_send_wr: spec.sizes.send.max(1),
                    max_recv_wr: spec.sizes.receive.max(1),
                    max_send_sge: spec.sizes.segments.max(1),
                    max_recv_sge: 1,
                    max_inline_data: inline,
                },
                qp_type: sys::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the id, the domain and the queue are alive and of one device, and `Parts` keeps
            // them so. Only this thread touches the id.
            unsafe {
                sys::check((api().rdma_create_qp)(
                    id.raw().get(),
                    domain.raw().get(),
                    &raw mut attr,
                ))?;
                Ok((Raw::created((*id.raw().get()).qp)?, attr.cap))
            }
        })
        .map_err(|os| attempt.failed(os))?;

    entry.queue_pair = Some(Attached {
        raw,
        completions: completions.raw,
    });
    control.queue_pairs.insert(raw.key(), id.raw().key());
    Ok(Box::new(Pair {
        poster: Poster::new(raw, post_send, post_recv),
        sizes: QueueSizes {
            send: granted.max_send_wr,
            receive: granted.max_recv_wr,
            segments: granted.max_send_sge,
            inline: granted.max_inline_data,
        },
        parts: Some(Parts {
            raw,
            id,
            completions,
            domain,
        }),
    }))
}

fn check_sizes(sizes: QueueSizes, info: &DeviceInfo) -> Result<(), String> {
    let name = &info.name;
    if sizes.send.max(sizes.receive) > info.max_queue_depth {
        return Err(format!(
            "{name} allows at most {} requests in a queue",
            info.max_queue_depth
        ));
    }
    if sizes.segments > info.max_segments {
        return Err(format!(
            "{name} allows at most {} segments",
            info.max_segments
        ));
    }
    Ok(())
}

/// # Safety
///
/// The queue pair must be alive.
pub(super) unsafe fn set_rnr_timer(pair: Raw<sys::ibv_qp>, timer: u8) -> io::Result<()> {
    // SAFETY: the struct is all integers, and the caller vouches for the queue pair.
    sys::check(unsafe {
        let mut attr = sys::ibv_qp_attr {
            min_rnr_timer: timer,
            ..mem::zeroed()
        };
        (api().ibv_modify_qp)(pair.get(), &raw mut attr, sys::IBV_QP_MIN_RNR_TIMER as _)
    })
}

impl Parts {
    /// Does what `rdma_destroy_qp` does, which would hide the result.
    fn destroy(self, control: &mut Control) -> Result<()> {
        let id = self.id.raw();
        control.entry(id).queue_pair = None;
        control::remove(&mut control.queue_pairs, self.raw.key());
        // SAFETY: the poster is gone, async events are acked as they are read, and only this
        // thread touches the id, which has a device.
        let destroyed = unsafe {
            let destroyed = sys::check((api().ibv_destroy_qp)(self.raw.get()));
            if destroyed.is_err() {
                // What cannot be destroyed can perhaps still be stopped.
                (api().rdma_disconnect)(id.get());
            }
            (*id.get()).qp = ptr::null_mut();
            destroyed
        };
        destroyed.map_err(|os| {
            let error = Attempt::Release("queue pair").failed(os);
            tracing::error!("{error}");
            mem::forget((self.completions, self.domain));
            error
        })
    }
}

impl Pair {
    fn release(&mut self, done: impl FnOnce(Result<()>) + Send + 'static) {
        if let Some(parts) = self.parts.take() {
            control::submit(move |control| done(parts.destroy(control)));
        }
    }
}

impl QueuePair for Pair {
    fn sizes(&self) -> QueueSizes {
        self.sizes
    }

    unsafe fn post_send(
        &mut self,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<(), PostError> {
        // SAFETY: the queue pair is alive until `self` is consumed, and the caller lends the memory.
        unsafe { self.poster.send(requests, segments) }
    }

    unsafe fn post_receive(&mut self, id: u64, segment: Option<Segment>) -> io::Result<()> {
        // SAFETY: the queue pair is alive until `self` is consumed, and the caller lends the memory.
        unsafe { self.poster.receive(id, segment) }
    }

    fn destroy(mut self: Box<Self>, done: Destroyed) {
        self.release(done);
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.release(drop);
    }
}
