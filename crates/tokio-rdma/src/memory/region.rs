//! Memory that peers can reach.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::FutureExt;
use tokio_rdma_device::{AtomicCap, DeviceInfo};

use super::{Access, Arena, Descriptor, Scope, check_bounds, check_word};
use crate::cm::Loopback;
use crate::device::require_atomics;
use crate::lock::Mutex;
use crate::once_map::Making;
use crate::{Endpoint, Error, ErrorKind, RemoteAtomicU64, Result};

/// Memory of this process that peers can READ, WRITE or run atomics on.
///
/// [`Endpoint::share`] makes one. No peer can reach it before it is
/// [offered](crate::Accept::offer) or [shared](crate::Connection::share) on a connection. From then
/// on it can change at any moment, so it gives out copies and never a `&[u8]`.
///
/// Clones are the same region. It is revoked in the background when the last clone is dropped and
/// the last connection that it was offered on has closed.
#[derive(Clone)]
pub struct SharedRegion(Arc<Inner>);

struct Inner {
    len: usize,
    access: Access,
    loopback: Loopback,
    state: Mutex<State>,
}

struct State {
    /// Gone once the owner has taken the memory back.
    arena: Option<Arc<Arena>>,
    /// With atomic rights, the device that it was first shared through.
    home: Option<DeviceInfo>,
    /// How many `write` calls are copying into it.
    writers: usize,
    revocation: Option<Making<()>>,
}

#[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
impl SharedRegion {
    pub(crate) fn new(endpoint: &Endpoint, arena: Arc<Arena>, access: Access) -> Self {
        let len = arena.memory().len();
        let state = State {
            arena: Some(arena),
            home: None,
            writers: 0,
            revocation: None,
        };
        let loopback = Loopback::new(endpoint);
        Self(Arc::new(Inner {
            len,
            access,
            loopback,
            state: Mutex::new(state),
        }))
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// What peers may do.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// The word at `offset` as this CPU sees it, in host byte order.
    ///
    /// Operations that are under way may or may not be in it.
    pub fn load_u64(&self, offset: usize) -> Result<u64> {
        let arena = self.0.state.lock().arena()?;
        check_word(arena.memory().addr(), offset, self.len())?;
        let word = arena
            .memory()
            .word(offset)
            .expect("the word is aligned and inside");
        Ok(word.load(Ordering::Acquire))
    }

    /// Fills `out` from `offset` on. The copy is not one snapshot: peers may write meanwhile.
    pub fn read_slice(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        check_bounds(offset, out.len(), self.len())?;
        let arena = self.0.state.lock().arena()?;
        arena
            .memory()
            .read(offset, out)
            .expect("the range is inside");
        Ok(())
    }

    /// Copies `data` to `offset`. Peers may see any part of it before the rest.
    ///
    /// A region with atomic rights refuses this once it has been shared, because a store by the CPU
    /// can undo a device's atomic. Use [`atomic_u64`](Self::atomic_u64) from then on.
    pub fn write_slice(&self, offset: usize, data: &[u8]) -> Result<()> {
        check_bounds(offset, data.len(), self.len())?;
        let arena = {
            let mut state = self.0.state.lock();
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
        self.0.state.lock().writers -= 1;
        Ok(())
    }

    /// The owner's handle to the word at `offset`, with the methods that peers have.
    ///
    /// A CPU is not atomic with a device, so the handle works through a private connection from the
    /// device to itself. All such handles of a region share one connection, which closes with the
    /// last of them: keep the handle rather than making one for each operation.
    ///
    /// A region that has not been shared yet is hereby tied to the device of
    /// [`Endpoint::local_ip`].
    ///
    /// ```
    #[doc = doc_connected!()]
    /// let mine = region.atomic_u64(0).await?;
    /// let theirs = client.offered_region()?.atomic_u64(0)?;
    /// mine.fetch_add(2).await?;
    /// assert_eq!(theirs.fetch_add(1).await?, 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the private connection, if it was being made.
    pub async fn atomic_u64(&self, offset: usize) -> Result<RemoteAtomicU64> {
        self.access().require(Access::ATOMIC)?;
        let home = {
            let state = self.0.state.lock();
            check_word(state.live_arena()?.memory().addr(), offset, self.len())?;
            state.home.clone()
        };
        self.0
            .loopback
            .connect(self, home.as_ref())
            .await?
            .offered_region()?
            .atomic_u64(offset)
    }

    /// Takes the region from all peers, for good. Once this returns `Ok`, none can touch it.
    ///
    /// A peer that tries loses its connection. The owner can still read the memory.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the region cannot be shared again. If it is dropped then,
    /// peers may keep their access until another call returns or the region is dropped.
    pub async fn revoke(&self) -> Result<()> {
        let revocation = {
            let mut state = self.0.state.lock();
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

    /// [Revokes](Self::revoke) the region and returns the value that
    /// [`Endpoint::share_owned`] took. Its clones can no longer read it.
    ///
    /// If that value was not a `T`, nothing changes.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is like dropping that of `revoke`, and may drop the value.
    pub async fn take_owner<T: Send + 'static>(&self) -> Result<T> {
        Arena::check_owner::<T>(Some(&*self.0.state.lock().arena()?))?;
        self.revoke().await?;
        let arena = self.0.state.lock().arena.take().ok_or_else(revoked)?;
        arena.into_owner().await
    }

    /// Lets the peers of `scope` reach the region.
    pub(crate) async fn expose(&self, scope: &Scope) -> Result<Descriptor> {
        // Registration starts under the lock, so that `revoke` either prevents it or sees it.
        let (addr, registration) = {
            let mut state = self.0.state.lock();
            let arena = state.live_arena()?;
            if self.access().contains(Access::ATOMIC) {
                state.admit_atomics(scope.device())?;
            }
            (arena.memory().addr(), arena.register(scope))
        };
        Ok(Descriptor::new(
            addr,
            self.len() as u64,
            registration.await?.rkey,
            self.access(),
        ))
    }
}

impl State {
    fn arena(&self) -> Result<Arc<Arena>> {
        self.arena.clone().ok_or_else(revoked)
    }

    fn live_arena(&self) -> Result<Arc<Arena>> {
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

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut region = f.debug_struct("SharedRegion");
        region
            .field("len", &self.len())
            .field("access", &self.access())
            .finish()
    }
}
