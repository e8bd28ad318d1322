//! Memory that peers can reach: where it is registered, and when the CPU may write it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::FutureExt;
use tokio_rdma_device::{AtomicCap, DeviceInfo};

use super::{Access, Descriptor, DevicePd, RegisteredMemory, check_bounds, check_word};
use crate::base::capability::require_atomics;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::base::once_map::Making;

/// The memory behind a `SharedRegion`, which documents the methods that the two have in common.
pub(crate) struct Exposure {
    pub(crate) len: usize,
    pub(crate) access: Access,
    state: Mutex<State>,
}

struct State {
    /// Gone once the owner has taken the memory back.
    arena: Option<Arc<RegisteredMemory>>,
    /// With atomic rights, the device that it was first shared through.
    home: Option<DeviceInfo>,
    /// How many `write` calls are copying into it.
    writers: usize,
    revocation: Option<Making<()>>,
}

impl Exposure {
    pub(crate) fn new(arena: Arc<RegisteredMemory>, access: Access) -> Self {
        Self {
            len: arena.memory().len(),
            access,
            state: Mutex::new(State {
                arena: Some(arena),
                home: None,
                writers: 0,
                revocation: None,
            }),
        }
    }

    /// Checks that atomics may use the word at `offset`.
    pub(crate) fn check_atomic_word(&self, offset: usize) -> Result<()> {
        self.access.require(Access::ATOMIC)?;
        let memory = self.state.lock().live_arena()?;
        check_word(memory.memory().addr(), offset, self.len)
    }

    /// The device that atomics must go through, if the region is tied to one.
    pub(crate) fn home(&self) -> Option<DeviceInfo> {
        self.state.lock().home.clone()
    }

    pub(crate) fn load_u64(&self, offset: usize) -> Result<u64> {
        let arena = self.state.lock().arena()?;
        check_word(arena.memory().addr(), offset, self.len)?;
        let word = arena
            .memory()
            .word(offset)
            .expect("the word is aligned and inside");
        Ok(word.load(Ordering::Acquire))
    }

    pub(crate) fn read_slice(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        check_bounds(offset, out.len(), self.len)?;
        let arena = self.state.lock().arena()?;
        arena
            .memory()
            .read(offset, out)
            .expect("the range is inside");
        Ok(())
    }

    pub(crate) fn write_slice(&self, offset: usize, data: &[u8]) -> Result<()> {
        check_bounds(offset, data.len(), self.len)?;
        let arena = {
            let mut state = self.state.lock();
            if state.home.is_some() {
                return Err(Error::new(
                    ErrorKind::AccessDenied,
                    "this region has atomic rights and has been shared, and a copy by the CPU \
                     could undo a device's atomic: change its words through \
                     `SharedRegion::atomic_u64`, or keep plain data in a region of its own",
                ));
            }
            let arena = state.arena()?;
            state.writers += 1;
            arena
        };
        arena
            .memory()
            .write(offset, data)
            .expect("the range is inside");
        self.state.lock().writers -= 1;
        Ok(())
    }

    pub(crate) async fn revoke(&self) -> Result<()> {
        let revocation = {
            let mut state = self.state.lock();
            match &state.revocation {
                Some(revocation) => revocation.clone(),
                None => {
                    let revocation = state.arena()?.deregister().boxed().shared();
                    state.revocation.insert(revocation).clone()
                }
            }
        };
        revocation
            .await
            .map_err(|error| error.context("cannot revoke the region"))
    }

    pub(crate) async fn take_owner<T: Send + 'static>(&self) -> Result<T> {
        RegisteredMemory::check_owner::<T>(Some(&*self.state.lock().arena()?))?;
        self.revoke().await?;
        let arena = self.state.lock().arena.take().ok_or_else(revoked)?;
        arena.into_owner().await
    }

    /// Lets the peers of `pd` reach the region.
    pub(crate) async fn expose(&self, pd: &DevicePd) -> Result<Descriptor> {
        // Registration starts under the lock, so that `revoke` either prevents it or sees it.
        let (addr, registration) = {
            let mut state = self.state.lock();
            let arena = state.live_arena()?;
            if self.access.contains(Access::ATOMIC) {
                state.admit_atomics(pd.device())?;
            }
            (arena.memory().addr(), arena.register(pd))
        };
        Ok(Descriptor::new(
            addr,
            self.len as u64,
            registration.await?.rkey,
            self.access,
        ))
    }
}

impl State {
    fn arena(&self) -> Result<Arc<RegisteredMemory>> {
        self.arena.clone().ok_or_else(revoked)
    }

    fn live_arena(&self) -> Result<Arc<RegisteredMemory>> {
        match self.revocation {
            Some(_) => Err(revoked()),
            None => self.arena(),
        }
    }

    /// Checks that atomics through `device` would be atomic with all else that changes the region.
    fn admit_atomics(&mut self, device: &DeviceInfo) -> Result<()> {
        require_atomics(device)?;
        if self.writers > 0 {
            return Err(Error::invalid_input(
                "the region is still being written by the CPU, which could undo a device's \
                 atomic: share it once `SharedRegion::write_slice` has returned",
            ));
        }
        let home = self.home.get_or_insert_with(|| device.clone());
        let global = |device: &DeviceInfo| device.atomic_cap == AtomicCap::Global;
        if home.id == device.id || (global(home) && global(device)) {
            return Ok(());
        }
        let message = format!(
            "the region's atomics go through {0}, and those through a second device, {1}, would \
             race with them: connect to an address of {0} (only ATOMIC_GLOB devices can share words)",
            home.name, device.name
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

fn revoked() -> Error {
    Error::new(
        ErrorKind::Revoked,
        "the region has been revoked: share a new one",
    )
}

impl fmt::Debug for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes with {:?}", self.len, self.access)
    }
}
