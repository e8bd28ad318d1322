//! The C libraries: their types, their functions, and their ways of reporting failure.
#![expect(unsafe_code, reason = "this is the FFI layer")]

pub mod address;
mod bindings;
#[cfg(all(test, feature = "rdma-sys"))]
mod layout;

use std::ffi::CStr;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::{fmt, fs, io, mem};

use libc::{c_int, c_uint, c_void};
use tokio_rdma_device::Result;

pub(crate) use bindings::*;

/// Declares [`Api`]. The compiler holds each signature against the generated one.
macro_rules! api {
    (
        $($library:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*;
        $($(#[$doc:meta])* optional fn $optional:ident($($takes:ty),*) -> $gives:ty;)*
    ) => {
        /// The functions of both libraries, which stay loaded for ever.
        pub(crate) struct Api {
            $($(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
            $($(#[$doc])* pub $optional: Option<unsafe extern "C" fn($($takes),*) -> $gives>,)*
        }

        $($(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = bindings::$name;)*)*
        $(const _: unsafe extern "C" fn($($takes),*) -> $gives = bindings::$optional;)*

        impl Api {
            #[cfg(not(feature = "rdma-sys"))]
            fn load() -> Result<Self> {
                let libraries = loader::Libraries::open()?;
                // SAFETY: each symbol is given the type that the header declares for it.
                unsafe {
                    Ok(Self {
                        $($($name: libraries.$library.function(stringify!($name))?,)*)*
                        $($optional: libraries.verbs.function(stringify!($optional)).ok(),)*
                    })
                }
            }

            #[cfg(feature = "rdma-sys")]
            fn load() -> Result<Self> {
                // The optional ones are looked up, so that the build works with headers that lack them.
                let this = libloading::os::unix::Library::this();
                // SAFETY: rdma-sys declares the same C functions, with its own names for the types.
                unsafe {
                    Ok(Self {
                        $($($name: mem::transmute::<
                            *const (),
                            unsafe extern "C" fn($($argument),*) $(-> $result)?,
                        >(rdma_sys::$name as *const ()),)*)*
                        $($optional: this.get(stringify!($optional)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

api! {
    verbs {
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_fork_init() -> c_int;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    }
    cm {
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
        fn rdma_create_qp_ex(*mut rdma_cm_id, *mut ibv_qp_init_attr_ex) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
        fn rdma_free_devices(*mut *mut ibv_context);
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_get_devices(*mut c_int) -> *mut *mut ibv_context;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_notify(*mut rdma_cm_id, ibv_event_type) -> c_int;
        fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    };
    /// Absent before rdma-core 24.
    optional fn ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
    /// Absent before rdma-core 28.
    optional fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    /// Absent before rdma-core 32.
    optional fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    /// Absent before rdma-core 34.
    optional fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    /// Absent before rdma-core 35.
    optional fn ibv_is_fork_initialized() -> ibv_fork_status;
}

#[cfg(not(feature = "rdma-sys"))]
mod loader;

static API: OnceLock<Api> = OnceLock::new();

/// Loads the libraries, unless that has been done.
pub(crate) fn load() -> Result<()> {
    if API.get().is_none() {
        let api = Api::load()?;
        API.get_or_init(|| api).prepare_for_fork();
    }
    Ok(())
}

/// The libraries' functions.
pub(crate) fn api() -> &'static Api {
    API.get()
        .expect("every object comes from a successful open")
}

/// The file that libibverbs was loaded from, with its links followed.
pub(crate) fn library_path() -> Option<PathBuf> {
    // SAFETY: the struct is all pointers. On success its name is that of a library which is never
    // unloaded, and ends in NUL.
    let name = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        let function = api().ibv_open_device as *const c_void;
        if libc::dladdr(function, &raw mut found) == 0 || found.dli_fname.is_null() {
            return None;
        }
        CStr::from_ptr(found.dli_fname)
    };
    fs::canonicalize(name.to_str().ok()?).ok()
}

impl Api {
    /// Before Linux 5.12 a `fork` could move the parent's registered pages from under the device.
    fn prepare_for_fork(&self) {
        // SAFETY: it takes no arguments, and may be called at any time.
        let status = self.ibv_is_fork_initialized.map(|ask| unsafe { ask() });
        if status.is_none_or(|status| status == IBV_FORK_DISABLED) {
            // SAFETY: it takes no arguments, and fails cleanly if memory is already registered.
            if let Err(error) = check(unsafe { (self.ibv_fork_init)() }) {
                tracing::warn!(%error, "registered memory is not safe across fork: set RDMAV_FORK_SAFE=1");
            }
        }
    }
}

/// The address of a C object. Whoever holds one says elsewhere why the object is alive.
pub(crate) struct Raw<T>(NonNull<T>);

// SAFETY: it is only an address, and the objects of both libraries belong to no thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: it gives out the address alone, whose use is unsafe in its own right.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    pub fn new(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    /// Takes the result of a call that fails with null and `errno`.
    pub fn created(pointer: *mut T) -> io::Result<Self> {
        Self::new(pointer).ok_or_else(errno)
    }

    #[inline]
    pub fn get(self) -> *mut T {
        self.0.as_ptr()
    }

    /// Its address, which is its key in maps for as long as it lives.
    pub fn key(self) -> usize {
        self.get().addr()
    }
}

impl<T> PartialEq for Raw<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Copy for Raw<T> {}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> fmt::Debug for Raw<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Takes a status in any of the providers' conventions: an errno, its negation, or -1 and `errno`.
#[inline]
pub(crate) fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(failure(status)),
    }
}

#[cold]
fn failure(status: c_int) -> io::Error {
    match status {
        -1 => errno(),
        _ => io::Error::from_raw_os_error(status.saturating_abs()),
    }
}

/// `errno`, for a call that is known to have failed even if it set none.
fn errno() -> io::Error {
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(0) => io::Error::from_raw_os_error(libc::EIO),
        _ => error,
    }
}

pub(crate) fn set_errno(value: c_int) {
    // SAFETY: the location is this thread's own, and lives as long as the thread.
    unsafe { *libc::__errno_location() = value }
}

pub(crate) fn set_nonblocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: neither command touches memory.
    check(unsafe {
        match libc::fcntl(fd, libc::F_GETFL) {
            -1 => -1,
            flags => libc::fcntl(fd, libc::F_SETFL, flags | libc::O_NONBLOCK),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_convention_gives_the_same_errno() {
        let code = |status| check(status).err().and_then(|error| error.raw_os_error());
        set_errno(libc::ENOMEM);
        assert_eq!(code(0), None);
        for status in [libc::ENOMEM, -libc::ENOMEM, -1] {
            assert_eq!(code(status), Some(libc::ENOMEM));
        }
        set_errno(0);
        assert_eq!(code(-1), Some(libc::EIO));
    }
}
