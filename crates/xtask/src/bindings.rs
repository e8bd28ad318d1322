//! `cargo xtask bindings`: regenerates the checked-in bindings of libibverbs and librdmacm.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const HEADER: &str = "/usr/include/rdma/rdma_cma.h";
const OUTPUT: &str = "../tokio-rdma-verbs/src/linux/sys/bindings.rs";

const FUNCTIONS: &str = "\
    ibv_(ack_async_event|ack_cq_events|alloc_pd|close_device|create_comp_channel|create_cq\
    |create_srq|dealloc_pd|dereg_mr|destroy_comp_channel|destroy_cq|destroy_qp|destroy_srq\
    |fork_init|free_device_list|get_async_event|get_cq_event|get_device_list|is_fork_initialized\
    |modify_qp|open_device|qp_to_qp_ex|query_device|query_gid|query_port|reg_dmabuf_mr|reg_mr\
    |reg_mr_iova2)\
    |_ibv_query_gid_table\
    |rdma_(accept|ack_cm_event|bind_addr|connect|create_event_channel|create_id|create_qp_ex\
    |destroy_id|disconnect|free_devices|get_cm_event|get_devices|listen|notify|reject\
    |resolve_addr|resolve_route|set_option)";

/// What no function above leads to.
const TYPES: &str = "\
    ibv_(port_attr|qp_attr_mask|qp_create_send_ops_flags|qp_init_attr_mask|wc_flags)|verbs_context";
const CONSTANTS: &str = "IBV_LINK_LAYER_ETHERNET|RDMA_OPTION_ID(_TOS)?";

/// Types that are only ever pointed to, which keeps their fields out.
const OPAQUE: &str = "\
    ibv_(ah|alloc_dm_attr|counter.*|cq_ex|cq_init_attr_ex|data_buf|dm|flow.*|modify_cq_attr|mw|mw_bind\
    |ops_wr.*|parent_domain_init_attr|qp_open_attr|qp_rate_limit_attr|rwq_.*\
    |sa_path_rec|srq|srq_init_attr_ex|td|td_init_attr|values_ex|wq|wq_attr|wq_init_attr|xrcd.*)";

const PRELUDE: &str = "\
//! Generated from rdma-core's headers by `cargo xtask bindings`. Do not edit.
#![allow(dead_code, nonstandard_style, clippy::all)]

use libc::{pthread_cond_t, pthread_mutex_t};

";

pub fn main() -> Result<()> {
    // bindgen anchors a pattern without grouping its alternatives.
    let group = |pattern: &str| format!("({pattern})");
    let bindgen = Command::new("bindgen")
        .arg(HEADER)
        .args(["--allowlist-function", &group(FUNCTIONS)])
        .args(["--allowlist-type", &group(TYPES)])
        .args(["--allowlist-var", &group(CONSTANTS)])
        .args(["--opaque-type", &group(OPAQUE)])
        // Their sizes differ between architectures, and `libc` knows them all.
        .args([
            "--blocklist-type",
            &group("_*pthread_.*|__atomic_wide_counter.*"),
        ])
        // The C enums grow, so they stay integers.
        .args(["--default-enum-style", "consts", "--no-prepend-enum-name"])
        .args(["--ctypes-prefix", "libc", "--size_t-is-usize"])
        .args([
            "--no-derive-debug",
            "--no-doc-comments",
            "--no-layout-tests",
        ])
        .arg("--disable-header-comment")
        .output()
        .context("cannot run bindgen: `apt-get install bindgen librdmacm-dev`")?;
    let complaint = String::from_utf8_lossy(&bindgen.stderr);
    ensure!(bindgen.status.success(), "bindgen failed: {complaint}");

    let items = String::from_utf8(bindgen.stdout)?;
    let items = items.replace("\nextern \"C\" {", "\nunsafe extern \"C\" {");
    let output = Path::new(env!("CARGO_MANIFEST_DIR")).join(OUTPUT);
    fs::write(&output, format!("{PRELUDE}{items}"))?;

    let rustfmt = Command::new("rustfmt")
        .args(["--edition", "2024"])
        .arg(&output)
        .status()
        .context("cannot run rustfmt: `rustup component add rustfmt`")?;
    ensure!(rustfmt.success(), "rustfmt refused {}", output.display());
    Ok(())
}
