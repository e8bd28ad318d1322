//! Creates and destroys queue pairs.
#![expect(unsafe_code, reason = "it calls librdmacm and libibverbs")]

use std::any::Any;
use std::sync::Arc;
use std::{io, mem, ptr};

use tokio_rdma_device::{
    AtomicCap, Destroyed, DeviceInfo, PostError, QueuePair, QueuePairSpec, QueueSizes, Result,
    Segment, SendRequest, Transport,
};

use super::id::{Attached, Entry, Id, Table, with_table};
use crate::linux::builder::Builder;
use crate::linux::completion::Queue;
use crate::linux::context::Context;
use crate::linux::device::VerbsDevice;
use crate::linux::error::Attempt;
use crate::linux::host::fork;
use crate::linux::jobs::Thread;
use crate::linux::memory::{Domain, Receives};
use crate::linux::post::Poster;
use crate::linux::sys::{self, Raw, api};
use crate::linux::util::remove_and_shrink;

#[derive(Debug)]
struct Pair {
    poster: Poster,
    builder: Option<Builder>,
    number: u32,
    sizes: QueueSizes,
    context: Arc<Context>,
    port: u8,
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
    shared: Option<Arc<Receives>>,
}

pub(super) fn create(table: &mut Table, id: Id, spec: QueuePairSpec) -> Result<Box<dyn QueuePair>> {
    let attempt = Attempt::CreateQueuePair(spec.sizes);
    let entry = table.entry(id.raw());
    let context = Arc::clone(entry.require_context(attempt)?);
    let device = &context.device;
    if entry.queue_pair.is_some() {
        return Err(attempt.refused("the id already has one"));
    }
    check_sizes(spec.sizes, &device.info).map_err(|why| attempt.refused(why))?;

    let domain = (spec.domain as Arc<dyn Any + Send + Sync>)
        .downcast::<Domain>()
        .ok();
    let completions = (spec.completions as Arc<dyn Any + Send + Sync>)
        .downcast::<Queue>()
        .ok();
    let (Some(domain), Some(completions)) = (
        domain.filter(|domain| Arc::ptr_eq(domain.context(), &context)),
        completions.filter(|queue| Arc::ptr_eq(&queue.context, &context)),
    ) else {
        let name = &device.info.name;
        return Err(attempt.refused(format!(
            "its domain and completion queue must be those of {name}"
        )));
    };
    let shared = spec.shared.map(|shared| {
        let shared = (shared as Arc<dyn Any + Send + Sync>).downcast::<Receives>();
        let own = shared
            .ok()
            .filter(|it| it.domain.raw().key() == domain.raw().key());
        own.ok_or_else(|| attempt.refused("its shared receive queue must be of its domain"))
    });
    let shared = shared.transpose()?;
    let own_receives = u32::from(shared.is_none());
    let ops = context.ops();
    let (Some(post_send), Some(post_recv)) = (ops.post_send, ops.post_recv) else {
        return Err(attempt.refused("the device's provider cannot post: use another device"));
    };

    let create = |sizes: QueueSizes, operations: Option<u64>| {
        let names_operations = operations.map_or(0, |_| sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        // SAFETY: the attributes are all integers and pointers. The id, the domain and the queue
        // are alive and of one device, and `Parts` keeps them so. Only this thread touches the id.
        // A builder is made only of a queue pair that has taken a list of operations.
        unsafe {
            let mut attr = sys::ibv_qp_init_attr_ex {
                send_cq: completions.raw.get(),
                recv_cq: completions.raw.get(),
                srq: shared.as_ref().map_or(ptr::null_mut(), |it| it.raw.get()),
                // Devices differ over what an empty queue means, so each gets at least one slot.
                cap: sys::ibv_qp_cap {
                    max_send_wr: sizes.send.max(1),
                    max_recv_wr: sizes.receive.max(1) * own_receives,
                    max_send_sge: sizes.segments.max(1),
                    max_recv_sge: own_receives,
                    max_inline_data: sizes.inline,
                },
                qp_type: sys::IBV_QPT_RC,
                // With 1, mlx5 would copy the results of atomics through its completions.
                sq_sig_all: 0,
                comp_mask: sys::IBV_QP_INIT_ATTR_PD | names_operations,
                pd: domain.raw().get(),
                send_ops_flags: operations.unwrap_or(0),
                ..mem::zeroed()
            };
            // bnxt_re refuses sizes without setting errno.
            sys::set_errno(libc::EINVAL);
            sys::check((api().rdma_create_qp_ex)(id.raw().get(), &raw mut attr))?;
            let raw = Raw::created((*id.raw().get()).qp)?;
            Ok((raw, attr.cap, operations.and_then(|_| Builder::of(raw))))
        }
    };
    // mlx4 has the same vendor as mlx5, and refuses a list of operations.
    let create = |sizes| match send_operations(device) {
        Some(operations) => create(sizes, Some(operations)).or_else(|_| create(sizes, None)),
        None => create(sizes, None),
    };
    // SAFETY: a trial is the id's queue pair, and nothing else has seen it.
    let destroy = |(trial, _, _)| unsafe { destroy(id.raw(), trial) };
    let most_inline = if device.quirks.breaks_inline_data {
        0
    } else {
        u32::MAX
    };
    let wish = QueueSizes {
        inline: spec.sizes.inline.min(most_inline),
        ..spec.sizes
    };
    let created = context.size_limits.fit(wish, create, destroy);
    let (raw, granted, builder) = created.map_err(|os| attempt.failed(os))?;

    let port = entry.port;
    entry.queue_pair = Some(Attached {
        raw,
        completions: completions.raw,
    });
    table.queue_pairs.insert(raw.key(), id.raw().key());
    Ok(Box::new(Pair {
        // SAFETY: the queue pair was just created.
        number: unsafe { (*raw.get()).qp_num },
        builder,
        poster: Poster::new(
            raw,
            post_send,
            post_recv,
            device.quirks.reads_need_a_segment,
        ),
        sizes: QueueSizes {
            send: granted.max_send_wr,
            receive: granted.max_recv_wr,
            segments: granted.max_send_sge,
            // A provider grants what fits into its slots, even if none was asked for.
            inline: granted.max_inline_data.min(most_inline),
        },
        context,
        port,
        parts: Some(Parts {
            raw,
            id,
            completions,
            domain,
            shared,
        }),
    }))
}

/// The operations that will be posted, for a device that makes its send slots smaller if it knows.
fn send_operations(device: &VerbsDevice) -> Option<u64> {
    let transfers = sys::IBV_QP_EX_WITH_RDMA_WRITE
        | sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | sys::IBV_QP_EX_WITH_SEND
        | sys::IBV_QP_EX_WITH_SEND_WITH_IMM
        | sys::IBV_QP_EX_WITH_RDMA_READ;
    let atomics = match device.info.atomic_cap {
        AtomicCap::None => 0,
        _ => sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
    };
    device
        .quirks
        .pads_send_slots
        .then_some((transfers | atomics).into())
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

/// Sets the RNR timer that the handshake asked for, which the connection manager leaves at 655 ms.
/// iWARP has no such timer.
pub(super) fn apply_rnr_timer(entry: &mut Entry) {
    let (Some(timer), Some(pair), Some(context)) =
        (entry.rnr_timer.take(), entry.queue_pair, &entry.context)
    else {
        return;
    };
    if context.device.info.transport == Transport::Iwarp {
        return;
    }
    // SAFETY: the struct is all integers, and a queue pair is alive while it is attached.
    let status = unsafe {
        let mut attr = sys::ibv_qp_attr {
            min_rnr_timer: timer,
            ..mem::zeroed()
        };
        (api().ibv_modify_qp)(
            pair.raw.get(),
            &raw mut attr,
            sys::IBV_QP_MIN_RNR_TIMER as _,
        )
    };
    if let Err(error) = sys::check(status) {
        tracing::warn!(%error, "cannot set the RNR timer, so a missing receive costs 655 ms");
    }
}

/// Does the work of `rdma_destroy_qp`, which is not used because it hides the result.
///
/// # Safety
///
/// `pair` must be the queue pair of the live `id`, and is not used again.
unsafe fn destroy(id: Raw<sys::rdma_cm_id>, pair: Raw<sys::ibv_qp>) -> io::Result<()> {
    // SAFETY: async events are acked as they are read, and only this thread touches the id.
    unsafe {
        let destroyed = sys::check((api().ibv_destroy_qp)(pair.get()));
        if destroyed.is_err() {
            // What cannot be destroyed can perhaps still be stopped.
            (api().rdma_disconnect)(id.get());
        }
        (*id.get()).qp = ptr::null_mut();
        destroyed
    }
}

impl Parts {
    fn destroy(self, table: &mut Table) -> Result<()> {
        let id = self.id.raw();
        table.entry(id).queue_pair = None;
        remove_and_shrink(&mut table.queue_pairs, self.raw.key());
        // SAFETY: `self` keeps both alive, and the poster is gone.
        let destroyed = unsafe { destroy(id, self.raw) };
        destroyed.map_err(|os| {
            let error = Attempt::Release("queue pair").failed(os);
            tracing::error!("{error}");
            mem::forget((self.completions, self.domain, self.shared));
            error
        })
    }
}

impl Pair {
    fn release(&mut self, done: impl FnOnce(Result<()>) + Send + 'static) {
        let Some(parts) = self.parts.take() else {
            return;
        };
        match fork::check() {
            Ok(()) => {
                Thread::Control.submit(move || done(with_table(|table| parts.destroy(table))))
            }
            Err(forked) => done(Err(forked)),
        }
    }
}

impl QueuePair for Pair {
    fn number(&self) -> u32 {
        self.number
    }

    fn sizes(&self) -> QueueSizes {
        self.sizes
    }

    fn port_was_down(&self) -> bool {
        self.context.port_was_down(self.port)
    }

    unsafe fn post_send(
        &mut self,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<(), PostError> {
        fork::check_queue().map_err(|error| PostError { posted: 0, error })?;
        // SAFETY: the queue pair is alive until `self` is consumed, and the caller vouches for the chain.
        unsafe {
            let built = self
                .builder
                .as_mut()
                .and_then(|it| it.post(requests, segments));
            built.unwrap_or_else(|| self.poster.send(requests, segments))
        }
    }

    unsafe fn post_receive(&mut self, id: u64, segment: Option<Segment>) -> io::Result<()> {
        fork::check_queue()?;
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
