//! libibverbs's list of devices, which opens none of them.
#![expect(unsafe_code, reason = "it lists, opens and closes devices")]

use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::{io, slice};

use tokio_rdma_device::Transport;

use crate::linux::sys::{self, Raw, api};

/// The result of `ibv_get_device_list`, which keeps its devices allocated.
#[derive(Debug)]
struct List(Raw<*mut sys::ibv_device>);

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list is freed once, when its last entry has been dropped.
        unsafe { (api().ibv_free_device_list)(self.0.get()) }
    }
}

/// One entry of the list. libibverbs gives librdmacm the same `ibv_device`, and keeps giving it for
/// as long as the device is there, so its address identifies the device.
#[derive(Debug)]
pub struct Listed {
    pub raw: Raw<sys::ibv_device>,
    /// Such as `mlx5_0`.
    pub name: String,
    /// Such as `/sys/class/infiniband/mlx5_0`.
    pub sysfs: PathBuf,
    /// Such as `/sys/class/infiniband_verbs/uverbs0`.
    pub uverbs: PathBuf,
    /// `None` for EFA and usNIC, which have no reliable connections and no connection manager.
    pub transport: Option<Transport>,
    _list: Arc<List>,
}

pub fn list() -> io::Result<Vec<Listed>> {
    let mut count = 0;
    sys::set_errno(libc::ENODEV);
    // SAFETY: `count` is writable for the call, and then says how many entries the list has. They
    // are valid while the list is, and their strings end in NUL.
    unsafe {
        let list = Arc::new(List(Raw::created((api().ibv_get_device_list)(
            &raw mut count,
        ))?));
        let text = |chars: &[libc::c_char]| {
            CStr::from_ptr(chars.as_ptr())
                .to_string_lossy()
                .into_owned()
        };
        let entries = slice::from_raw_parts(list.0.get(), count as usize);
        let listed = entries.iter().filter_map(|&raw| Raw::new(raw)).map(|raw| {
            let device = &*raw.get();
            Listed {
                raw,
                name: text(&device.name),
                sysfs: text(&device.ibdev_path).into(),
                uverbs: text(&device.dev_path).into(),
                transport: match device.transport_type {
                    sys::IBV_TRANSPORT_IB => Some(Transport::InfiniBand),
                    sys::IBV_TRANSPORT_IWARP => Some(Transport::Iwarp),
                    _ => None,
                },
                _list: Arc::clone(&list),
            }
        });
        Ok(listed.collect())
    }
}

impl Listed {
    /// Opens the device for the length of `query`.
    pub fn while_open<T>(
        &self,
        query: impl FnOnce(Raw<sys::ibv_context>) -> io::Result<T>,
    ) -> io::Result<T> {
        sys::set_errno(libc::ENODEV);
        // SAFETY: the list keeps the device allocated.
        let context = Raw::created(unsafe { (api().ibv_open_device)(self.raw.get()) })?;
        let result = query(context);
        // SAFETY: the context was opened above, and a query makes no object in it.
        unsafe { (api().ibv_close_device)(context.get()) };
        result
    }

    /// Whether the kernel has removed the device, given a newer `list`. A device also drops out of
    /// the list when this process can no longer see its node, as after a `chroot`.
    pub fn is_gone(&self, list: &[Listed]) -> bool {
        if list.iter().any(|new| new.raw == self.raw) {
            return false;
        }
        let is_replaced = list.iter().any(|new| new.uverbs == self.uverbs);
        let sees_sysfs = self.uverbs.parent().is_some_and(|class| class.exists());
        is_replaced || (sees_sysfs && !self.uverbs.exists())
    }
}
