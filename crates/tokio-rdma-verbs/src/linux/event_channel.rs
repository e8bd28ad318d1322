//! The connection manager's event channel, which all ids of the process share.
#![expect(unsafe_code, reason = "it calls librdmacm")]

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::{io, ptr};

use super::sys::{self, Raw, api};

static CHANNEL: OnceLock<Raw<sys::rdma_event_channel>> = OnceLock::new();

/// Creates the channel unless that has been done, and gives its descriptor. It is never destroyed.
pub fn create() -> io::Result<RawFd> {
    if CHANNEL.get().is_none() {
        // SAFETY: it takes no arguments.
        let channel = Raw::created(unsafe { (api().rdma_create_event_channel)() })?;
        CHANNEL.get_or_init(|| channel);
    }
    // SAFETY: the channel lives for ever.
    let fd = unsafe { (*get()).fd };
    sys::set_nonblocking(fd)?;
    Ok(fd)
}

pub fn get() -> *mut sys::rdma_event_channel {
    CHANNEL
        .get()
        .expect("every object comes from a successful open")
        .get()
}

pub fn create_id(port_space: sys::rdma_port_space) -> io::Result<Raw<sys::rdma_cm_id>> {
    let mut id = ptr::null_mut();
    // SAFETY: the channel lives for ever, and `id` is writable for the call.
    sys::check(unsafe { (api().rdma_create_id)(get(), &raw mut id, ptr::null_mut(), port_space) })?;
    Raw::created(id)
}
