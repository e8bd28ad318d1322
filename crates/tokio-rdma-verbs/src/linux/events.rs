//! Reads the events of the connection manager and of devices, and routes them to ids.
//!
//! Destroying an object waits for its events to be acknowledged. Each is therefore copied and
//! acknowledged before anything else happens.
#![expect(unsafe_code, reason = "it copies events out of the libraries")]

use std::sync::Arc;
use std::{io, mem, ptr, slice};

use tokio_rdma_device::{AsyncEvent, CmEvent, Depths, Greeting};

use super::control::Control;
use super::device::Context;
use super::id::Entry;
use super::sys::{self, Raw, api};

impl Control {
    pub fn read_cm_event(&mut self) -> io::Result<()> {
        let mut event = ptr::null_mut();
        sys::set_errno(0);
        // SAFETY: the channel lives for ever. The call may use an id's queue pair, and those are
        // destroyed on this thread alone.
        sys::check(unsafe { (api().rdma_get_cm_event)(self.events.get(), &raw mut event) })?;
        let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
        // SAFETY: the event and its private data are valid until the ack.
        let (copy, mut greeting) = unsafe {
            let copied = (*event, greeting(&*event));
            (api().rdma_ack_cm_event)(event);
            copied
        };
        let Some(raw) = Raw::new(copy.id) else {
            return Ok(());
        };

        if copy.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            // If it goes to no listener, dropping the id rejects the request.
            let id = self.adopt(raw);
            if let Some(device) = id.verbs_device()
                && let Some(listener) = self.ids.get(&copy.listen_id.addr())
            {
                if device.omits_requested_depth {
                    greeting.depths.responder_resources = device.info.max_responder_resources;
                }
                let id = Arc::new(id);
                listener.deliver(CmEvent::ConnectRequest { id, greeting });
            }
            return Ok(());
        }

        self.refresh(raw);
        let Some(entry) = self.ids.get_mut(&raw.key()) else {
            return Ok(());
        };
        let mut event = translate(copy.event, status(copy.status, errno), greeting);
        if let CmEvent::AddrError { status } = &mut event
            && *status == -libc::ETIMEDOUT
            && let Some(next_try) = entry.resolve_again()
        {
            let Err(error) = next_try else { return Ok(()) };
            *status = -error.raw_os_error().unwrap_or(libc::ETIMEDOUT);
        }
        match (&mut event, &entry.device) {
            (CmEvent::AddrResolved, None) => {
                event = CmEvent::AddrError {
                    status: -libc::ENODEV,
                }
            }
            (CmEvent::Established { greeting }, Some(device)) => {
                if device.swaps_established_depths {
                    let depths = &mut greeting.depths;
                    mem::swap(&mut depths.initiator_depth, &mut depths.responder_resources);
                }
                entry.apply_rnr_timer();
            }
            _ => {}
        }
        entry.deliver(event);
        Ok(())
    }

    pub fn read_async_event(&mut self, context: Context) -> io::Result<()> {
        // SAFETY: the context lives for ever. The event starts zeroed, so either view of its
        // element is initialised, and the pointer is used only as a key.
        let (kind, object, port) = unsafe {
            let mut event: sys::ibv_async_event = mem::zeroed();
            sys::check((api().ibv_get_async_event)(context.get(), &raw mut event))?;
            (api().ibv_ack_async_event)(&raw mut event);
            (
                event.event_type,
                event.element.qp.addr(),
                event.element.port_num,
            )
        };
        let event = AsyncEvent(kind);
        tracing::debug!(?event, "async event");
        match scope(kind) {
            Scope::QueuePair => {
                if let Some(entry) = self
                    .queue_pairs
                    .get(&object)
                    .and_then(|id| self.ids.get(id))
                {
                    if event == AsyncEvent::COMM_EST {
                        // SAFETY: an id that has an entry is alive. A failure means that the
                        // connection was established anyway, or has ended.
                        unsafe { (api().rdma_notify)(entry.raw.get(), kind) };
                    }
                    entry.deliver(CmEvent::Async(event));
                }
            }
            Scope::CompletionQueue => self.broadcast(context, event, |entry| {
                entry
                    .queue_pair
                    .is_some_and(|pair| pair.completions.key() == object)
            }),
            Scope::Port => self.broadcast(context, event, |entry| i32::from(entry.port) == port),
            Scope::Device => self.broadcast(context, event, |_| true),
            Scope::Unused => {}
        }
        Ok(())
    }

    /// Tells the ids of a device whose descriptor has failed.
    pub fn fail_device(&self, context: Context) {
        self.broadcast(context, AsyncEvent::DEVICE_FATAL, |_| true);
    }

    fn broadcast(&self, context: Context, event: AsyncEvent, concerns: impl Fn(&Entry) -> bool) {
        for entry in self.ids.values() {
            let device = entry.device.as_ref();
            if device.is_some_and(|it| it.context.key() == context.key()) && concerns(entry) {
                entry.deliver(CmEvent::Async(event));
            }
        }
    }
}

/// What an async event is about, which decides what its element holds.
enum Scope {
    QueuePair,
    CompletionQueue,
    Port,
    Device,
    /// An object of a kind that this crate never creates.
    Unused,
}

fn scope(kind: sys::ibv_event_type) -> Scope {
    match kind {
        sys::IBV_EVENT_QP_FATAL
        | sys::IBV_EVENT_QP_REQ_ERR
        | sys::IBV_EVENT_QP_ACCESS_ERR
        | sys::IBV_EVENT_COMM_EST
        | sys::IBV_EVENT_SQ_DRAINED
        | sys::IBV_EVENT_PATH_MIG
        | sys::IBV_EVENT_PATH_MIG_ERR
        | sys::IBV_EVENT_QP_LAST_WQE_REACHED => Scope::QueuePair,
        sys::IBV_EVENT_CQ_ERR => Scope::CompletionQueue,
        sys::IBV_EVENT_PORT_ACTIVE
        | sys::IBV_EVENT_PORT_ERR
        | sys::IBV_EVENT_LID_CHANGE
        | sys::IBV_EVENT_PKEY_CHANGE
        | sys::IBV_EVENT_SM_CHANGE
        | sys::IBV_EVENT_CLIENT_REREGISTER
        | sys::IBV_EVENT_GID_CHANGE => Scope::Port,
        sys::IBV_EVENT_SRQ_ERR | sys::IBV_EVENT_SRQ_LIMIT_REACHED | sys::IBV_EVENT_WQ_FATAL => {
            Scope::Unused
        }
        _ => Scope::Device,
    }
}

/// What the peer said, for the kinds of event that carry it.
///
/// # Safety
///
/// The event must be of a connected id, and not yet acknowledged.
unsafe fn greeting(event: &sys::rdma_cm_event) -> Greeting {
    use sys::{RDMA_CM_EVENT_CONNECT_REQUEST, RDMA_CM_EVENT_ESTABLISHED, RDMA_CM_EVENT_REJECTED};

    let (RDMA_CM_EVENT_CONNECT_REQUEST | RDMA_CM_EVENT_ESTABLISHED | RDMA_CM_EVENT_REJECTED) =
        event.event
    else {
        return Greeting::default();
    };
    // SAFETY: these kinds fill `conn`, whose data is null or as long as it says.
    unsafe {
        let conn = event.param.conn;
        let data = Raw::new(conn.private_data.cast::<u8>().cast_mut());
        Greeting {
            depths: Depths {
                initiator_depth: conn.initiator_depth,
                responder_resources: conn.responder_resources,
            },
            private_data: data.map_or_else(Vec::new, |data| {
                slice::from_raw_parts(data.get(), conn.private_data_len.into()).to_vec()
            }),
        }
    }
}

/// librdmacm reports a failure of its own as -1, with the cause in `errno`.
fn status(reported: i32, errno: i32) -> i32 {
    if reported == -1 && errno > 0 {
        -errno
    } else {
        reported
    }
}

fn translate(code: sys::rdma_cm_event_type, status: i32, greeting: Greeting) -> CmEvent {
    match code {
        sys::RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddrResolved,
        sys::RDMA_CM_EVENT_ADDR_ERROR => CmEvent::AddrError { status },
        sys::RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
        sys::RDMA_CM_EVENT_ROUTE_ERROR => CmEvent::RouteError { status },
        sys::RDMA_CM_EVENT_CONNECT_ERROR => CmEvent::ConnectError { status },
        sys::RDMA_CM_EVENT_UNREACHABLE => CmEvent::Unreachable { status },
        sys::RDMA_CM_EVENT_REJECTED => CmEvent::Rejected {
            status,
            private_data: greeting.private_data,
        },
        sys::RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established { greeting },
        sys::RDMA_CM_EVENT_DISCONNECTED => CmEvent::Disconnected { status },
        sys::RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::DeviceRemoval,
        sys::RDMA_CM_EVENT_ADDR_CHANGE => CmEvent::AddrChange,
        sys::RDMA_CM_EVENT_TIMEWAIT_EXIT => CmEvent::TimewaitExit,
        code => CmEvent::Other { code, status },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_librarys_own_failures_take_errno() {
        assert_eq!(status(-1, libc::EINVAL), -libc::EINVAL);
        assert_eq!(status(-libc::EPERM, 0), -libc::EPERM);
        assert_eq!(status(-libc::ETIMEDOUT, libc::EINVAL), -libc::ETIMEDOUT);
        assert_eq!(status(28, libc::EINVAL), 28);
    }

    #[test]
    fn an_unknown_kind_is_passed_on() {
        let event = translate(99, -5, Greeting::default());
        assert!(matches!(
            event,
            CmEvent::Other {
                code: 99,
                status: -5
            }
        ));
    }
}
