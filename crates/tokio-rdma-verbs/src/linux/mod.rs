//! The provider, and the process-wide start-up behind it.

mod address;
mod channel;
mod completion;
mod control;
mod device;
mod diagnose;
mod error;
mod events;
mod id;
mod inline;
mod mailbox;
mod memory;
mod ports;
mod post;
mod queue_pair;
mod resolve;
mod sys;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio_rdma_device::{CmId, Device, EventSink, Pending, Provider, Result};

use device::VerbsDevice;
use diagnose::Host;

#[derive(Debug)]
struct Verbs {
    devices: Vec<Arc<VerbsDevice>>,
}

pub(crate) fn open() -> Result<Arc<dyn Provider>> {
    static STARTED: Mutex<bool> = Mutex::new(false);

    let host = Host::at(Path::new("/"));
    let mut started = lock(&STARTED);
    if !*started {
        host.check_descriptors()?;
        sys::load()?;
        // librdmacm gives up for good on a device that it once failed to open, so it is asked
        // only when nothing is known to stand in its way.
        host.check()?;
    }
    let devices = match device::scan() {
        Ok(devices) if !devices.is_empty() => devices,
        Ok(_) => return Err(host.why_no_device()),
        Err(os) => {
            let mut error = host.why_no_device();
            error.message += &format!(" [rdma_get_devices: {os}]");
            return Err(error);
        }
    };
    if !*started {
        memory::start()?;
        control::start()?;
        *started = true;
    }
    control::submit(control::Control::watch_devices);
    Ok(Arc::new(Verbs { devices }))
}

impl Provider for Verbs {
    fn devices(&self) -> Vec<Arc<dyn Device>> {
        let devices = self.devices.iter();
        devices.map(|device| Arc::clone(device) as _).collect()
    }

    fn has_loopback(&self) -> bool {
        false
    }

    fn create_id(&self, sink: EventSink) -> Pending<Arc<dyn CmId>> {
        id::create(sink)
    }
}

/// No lock of this crate is held while foreign code runs, so a poisoned one guards sound data.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
