//! Finding an RDMA device of this host.

use std::fs;
use std::path::{Path, PathBuf};

/// An InfiniBand or RoCE device of this host that has an active port.
pub fn find() -> Option<String> {
    let says =
        |file: PathBuf, word| fs::read_to_string(file).is_ok_and(|s| s.trim().ends_with(word));
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let card = entries(Path::new("/sys/class/infiniband")).find(|device| {
        let mut ports = entries(&device.path().join("ports"));
        says(device.path().join("node_type"), ": CA")
            && ports.any(|port| says(port.path().join("state"), ": ACTIVE"))
    });
    // A container can see the host's cards in /sys without being given their device nodes.
    let usable = Path::new("/dev/infiniband/rdma_cm").exists();
    Some(
        card.filter(|_| usable)?
            .file_name()
            .to_string_lossy()
            .into_owned(),
    )
}
