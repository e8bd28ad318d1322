//! Resolves an address in short tries.
//!
//! The kernel asks for the neighbour before it starts to wait for the answer. If that comes at once,
//! as over a veth pair, it is missed, and found only when the try times out.
#![expect(unsafe_code, reason = "it calls librdmacm")]

use std::net::SocketAddr;
use std::time::Duration;
use std::{io, ptr};

use super::address::CAddress;
use super::id::{Entry, milliseconds};
use super::sys::{self, api};

const FIRST_TRY: Duration = Duration::from_millis(20);
const LONGEST_TRY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Resolution {
    source: Option<SocketAddr>,
    destination: SocketAddr,
    next_try: Duration,
    time_left: Duration,
}

impl Entry {
    pub fn resolve(
        &mut self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        self.try_to_resolve(Resolution {
            source,
            destination,
            next_try: FIRST_TRY,
            time_left: timeout,
        })
    }

    /// After a try has timed out, starts the next. `None` if that was the last.
    pub fn resolve_again(&mut self) -> Option<io::Result<()>> {
        let rest = self.resolution.take()?;
        (!rest.time_left.is_zero()).then(|| self.try_to_resolve(rest))
    }

    fn try_to_resolve(&mut self, resolution: Resolution) -> io::Result<()> {
        let mut from = resolution.source.map(CAddress::new);
        let from = from.as_mut().map_or(ptr::null_mut(), CAddress::as_mut_ptr);
        let mut to = CAddress::new(resolution.destination);
        let timeout = resolution.next_try.min(resolution.time_left);
        // SAFETY: an id that has an entry is alive, and the addresses outlive the call.
        sys::check(unsafe {
            (api().rdma_resolve_addr)(self.raw.get(), from, to.as_mut_ptr(), milliseconds(timeout))
        })?;
        self.resolution = Some(Resolution {
            next_try: LONGEST_TRY.min(2 * timeout),
            time_left: resolution.time_left - timeout,
            ..resolution
        });
        Ok(())
    }
}
