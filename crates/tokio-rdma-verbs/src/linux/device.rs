//! Devices, which are the contexts that librdmacm has opened.
//!
//! librdmacm closes a removed device's context when its last reference goes. The first reference
//! taken here is never given back, so a context is valid for ever and its address is its identity.
#![expect(unsafe_code, reason = "it queries device contexts")]

use std::ffi::CStr;
use std::mem::{self, offset_of};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{io, ptr, slice};

use tokio_rdma_device::{
    AtomicCap, CompletionQueue, Device, DeviceInfo, Engine, LinkLayer, Pending, PortInfo,
    ProtectionDomain, Transport,
};

use super::address::CAddress;
use super::inline::InlineLimit;
use super::ports::{self, HostAddresses};
use super::sys::{self, Raw, api};
use super::{completion, lock, memory};

const RXE_VENDOR: u32 = 0xff_ffff;
const SIW_VENDOR: u32 = 0x62_6d74;
const INTEL_VENDOR: u32 = 0x8086;

/// The latest description of every device that was ever seen.
static KNOWN: Mutex<Vec<Arc<VerbsDevice>>> = Mutex::new(Vec::new());

/// A device context, which is never closed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Context(Raw<sys::ibv_context>);

impl Context {
    pub fn get(self) -> *mut sys::ibv_context {
        self.0.get()
    }

    pub fn key(self) -> usize {
        self.0.key()
    }

    /// The provider's functions, which the C header calls inline.
    pub fn ops(self) -> sys::ibv_context_ops {
        // SAFETY: the context is valid, and this field is not written after it is opened.
        unsafe { (*self.get()).ops }
    }

    pub fn async_fd(self) -> RawFd {
        // SAFETY: the context is valid, and this field is not written after it is opened.
        unsafe { (*self.get()).async_fd }
    }
}

#[derive(Debug)]
pub(super) struct VerbsDevice {
    pub context: Context,
    pub info: DeviceInfo,
    /// siw, and irdma on iWARP, give the depths of an ESTABLISHED event the other way round.
    pub swaps_established_depths: bool,
    /// irdma on iWARP leaves `responder_resources` out of a connect request.
    pub omits_requested_depth: bool,
    pub inline_limit: InlineLimit,
}

impl Device for VerbsDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn create_domain(&self) -> Pending<Arc<dyn ProtectionDomain>> {
        memory::create_domain(self.context)
    }

    fn create_completion_queue(
        &self,
        capacity: u32,
        vector: u32,
    ) -> Pending<Arc<dyn CompletionQueue>> {
        completion::create(self, capacity, vector)
    }
}

/// Describes the devices that work now.
pub(super) fn scan() -> io::Result<Vec<Arc<VerbsDevice>>> {
    // Scans take turns on a lock of their own, so that none holds up a look-up.
    static PINNED: Mutex<Vec<(usize, u64)>> = Mutex::new(Vec::new());

    let mut pinned = lock(&PINNED);
    let mut count = 0;
    sys::set_errno(libc::ENODEV);
    // SAFETY: `count` is writable for the call.
    let list = Raw::created(unsafe { (api().rdma_get_devices)(&raw mut count) })?;
    // SAFETY: the list has `count` entries, and is freed only after the loop.
    let contexts = unsafe { slice::from_raw_parts(list.get(), count as usize) };
    let (host, pinned_before) = (HostAddresses::query(), pinned.len());
    let mut devices = Vec::new();
    for context in contexts
        .iter()
        .filter_map(|&raw| Raw::new(raw).map(Context))
    {
        let old = pinned
            .iter()
            .find(|(key, _)| *key == context.key())
            .map(|&(_, id)| id);
        let id = old.unwrap_or_else(DeviceInfo::next_id);
        match describe(context, id, &host) {
            Ok(device) => {
                if old.is_none() {
                    pinned.push((context.key(), id));
                    allocate_default_domain(&device.info);
                }
                devices.push(Arc::new(device));
            }
            Err(error) => tracing::warn!(%error, "skipping an RDMA device that cannot be queried"),
        }
    }
    if pinned.len() == pinned_before {
        // SAFETY: an earlier list holds every context that is kept, and this one is not used again.
        unsafe { (api().rdma_free_devices)(list.get()) };
    }

    let mut known = lock(&KNOWN);
    known.retain(|old| devices.iter().all(|new| new.info.id != old.info.id));
    known.extend(devices.iter().cloned());
    Ok(devices)
}

pub(super) fn known() -> Vec<Arc<VerbsDevice>> {
    lock(&KNOWN).clone()
}

/// The device whose context is `verbs`, if a scan has seen it.
pub(super) fn find(verbs: Raw<sys::ibv_context>) -> Option<Arc<VerbsDevice>> {
    let known = lock(&KNOWN);
    known
        .iter()
        .find(|device| device.context.key() == verbs.key())
        .cloned()
}

/// The addresses that had a device at the last scan, each with the device's name.
pub(super) fn addresses() -> Vec<String> {
    let mut all = Vec::new();
    for device in known() {
        let ips = device.info.ports.iter().flat_map(|port| &port.addresses);
        all.extend(ips.map(|ip| format!("{ip} ({})", device.info.name)));
    }
    all
}

/// librdmacm allocates a protection domain for a device's first id, and keeps it while anything
/// holds the context. Causing that now keeps it from looking like a leak of the first connection.
fn allocate_default_domain(info: &DeviceInfo) {
    let Some(&ip) = info.ports.iter().flat_map(|port| &port.addresses).next() else {
        return;
    };
    let (api, mut id) = (api(), ptr::null_mut());
    let mut addr = CAddress::new(SocketAddr::new(ip, 0));
    // SAFETY: the id is on a channel of its own, and lives only in this block.
    unsafe {
        if (api.rdma_create_id)(
            ptr::null_mut(),
            &raw mut id,
            ptr::null_mut(),
            sys::RDMA_PS_TCP,
        ) == 0
        {
            (api.rdma_bind_addr)(id, addr.as_mut_ptr());
            (api.rdma_destroy_id)(id);
        }
    }
}

fn describe(context: Context, id: u64, host: &HostAddresses) -> io::Result<VerbsDevice> {
    // SAFETY: the context and its device are valid, these fields never change, and the strings end
    // in NUL.
    let (name, sysfs, transport, vectors) = unsafe {
        let device = (*context.get()).device;
        let text =
            |chars: *const libc::c_char| CStr::from_ptr(chars).to_string_lossy().into_owned();
        (
            text((&raw const (*device).name).cast()),
            PathBuf::from(text((&raw const (*device).ibdev_path).cast())),
            (*device).transport_type,
            (*context.get()).num_comp_vectors,
        )
    };
    let transport = match transport {
        sys::IBV_TRANSPORT_IWARP => Transport::Iwarp,
        _ => Transport::InfiniBand,
    };
    // SAFETY: the struct is all integers, and the query writes no more than it.
    let attr = unsafe {
        let mut attr: sys::ibv_device_attr = mem::zeroed();
        sys::check((api().ibv_query_device)(context.get(), &raw mut attr))?;
        attr
    };

    let mut ports = Vec::new();
    let mut max_message = u32::MAX;
    for number in 1..=attr.phys_port_cnt {
        // SAFETY: the struct is all integers, and starts with the older one that the query writes.
        let port = unsafe {
            let mut port: sys::ibv_port_attr = mem::zeroed();
            sys::check((api().ibv_query_port)(
                context.get(),
                number,
                (&raw mut port).cast(),
            ))?;
            port
        };
        if port.max_msg_sz != 0 {
            max_message = max_message.min(port.max_msg_sz.max(8));
        }
        let folder = sysfs.join(format!("ports/{number}"));
        let interfaces = ports::interfaces(&folder, Path::new("/sys/class/net"), transport);
        let ethernet = u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        ports.push(PortInfo {
            number,
            active: port.state == sys::IBV_PORT_ACTIVE,
            link_layer: if ethernet {
                LinkLayer::Ethernet
            } else {
                LinkLayer::InfiniBand
            },
            mtu: 128 << port.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            megabits_per_second: 0,
            addresses: host.on(&interfaces),
            interface: interfaces.into_iter().next(),
        });
    }

    // Old kernels give rxe no vendor, but it alone has the attribute `parent`.
    let software =
        matches!(attr.vendor_id, RXE_VENDOR | SIW_VENDOR) || sysfs.join("parent").exists();
    let count = |limit: i32| u32::try_from(limit).unwrap_or(0);
    // librdmacm checks against the low byte of the limit, and takes 255 for a marker.
    let depth = |limit: i32| (limit as u8).min(254);
    let info = DeviceInfo {
        id,
        name,
        engine: if software {
            Engine::Software
        } else {
            Engine::Hardware
        },
        card_vendor: (!software).then_some(attr.vendor_id),
        transport,
        iwarp_has_immediate: false,
        atomic_cap: match extended_atomic_cap(context).unwrap_or(attr.atomic_cap) {
            sys::IBV_ATOMIC_HCA => AtomicCap::Hca,
            sys::IBV_ATOMIC_GLOB => AtomicCap::Global,
            _ => AtomicCap::None,
        },
        max_initiator_depth: depth(attr.max_qp_init_rd_atom),
        max_responder_resources: depth(attr.max_qp_rd_atom),
        max_queue_depth: count(attr.max_qp_wr),
        max_segments: count(attr.max_sge),
        max_read_segments: count(if attr.max_sge_rd > 0 {
            attr.max_sge_rd
        } else {
            attr.max_sge
        }),
        max_completions: count(attr.max_cqe),
        completion_vectors: count(vectors).max(1),
        max_message,
        ports,
    };
    let is_intel_iwarp = attr.vendor_id == INTEL_VENDOR && info.transport == Transport::Iwarp;
    Ok(VerbsDevice {
        context,
        info,
        swaps_established_depths: attr.vendor_id == SIW_VENDOR || is_intel_iwarp,
        omits_requested_depth: is_intel_iwarp,
        inline_limit: InlineLimit::default(),
    })
}

/// `atomic_cap` by `ibv_query_device_ex`, which is inline in C, and alone shows mlx5's GLOB.
fn extended_atomic_cap(context: Context) -> Option<sys::ibv_atomic_cap> {
    use sys::verbs_context as Extended;

    let extended = context
        .get()
        .wrapping_byte_sub(offset_of!(Extended, context))
        .cast::<Extended>();
    // SAFETY: an `abi_compat` of all ones says that the context is the end of a `verbs_context`,
    // of which the last `sz` bytes exist. The query writes at most the size that it is told.
    unsafe {
        if (*context.get()).abi_compat.addr() != usize::MAX
            || (*extended).sz < size_of::<Extended>() - offset_of!(Extended, query_device_ex)
        {
            return None;
        }
        let query = (*extended).query_device_ex?;
        let mut attr: sys::ibv_device_attr_ex = mem::zeroed();
        let status = query(
            context.get(),
            ptr::null(),
            &raw mut attr,
            size_of_val(&attr),
        );
        (status == 0).then_some(attr.orig_attr.atomic_cap)
    }
}
