//! The process's limits on locked memory and descriptors.
#![expect(unsafe_code, reason = "it calls getrlimit")]

use std::io;

#[derive(Clone, Copy)]
pub enum Limit {
    Memlock,
    Descriptors,
}

impl Limit {
    /// The soft limit, unless there is none.
    pub fn get(self) -> Option<u64> {
        let resource = match self {
            Self::Memlock => libc::RLIMIT_MEMLOCK,
            Self::Descriptors => libc::RLIMIT_NOFILE,
        };
        let mut limit = libc::rlimit {
            rlim_cur: libc::RLIM_INFINITY,
            rlim_max: 0,
        };
        // SAFETY: `limit` is writable for the call, which leaves it alone if it fails.
        unsafe { libc::getrlimit(resource, &raw mut limit) };
        (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
    }
}

/// Fails unless enough descriptors are free to list the devices and open one. The libraries would
/// report a lack of them as a missing library or device.
pub fn check_spare_descriptors() -> io::Result<()> {
    io::pipe().and_then(|_held| io::pipe()).map(drop)
}
