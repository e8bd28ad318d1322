//! A process that lacks something is told what, and how to get it.

use std::fs;
use std::net::SocketAddr;
use std::sync::LazyLock;

use test_support::{Ended, Process, command, example};

use crate::guest::*;

/// A copy that anybody can run, wherever the checkout is. It lives in the guest's memory.
static CLIENT_PROGRAM: LazyLock<&str> = LazyLock::new(|| {
    let copy = "/dev/counter_client";
    fs::copy(example("counter_client", "").get_program(), copy).unwrap();
    copy
});

/// Runs `counter_client` as nobody, since root has no limit on locked memory.
fn count_as_nobody(limits: &str, addr: SocketAddr) -> Ended {
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    let client = format!("{} {addr} --fabric verbs --adds 1", *CLIENT_PROGRAM);
    Process::run(command("prlimit", &format!("{limits} {nobody} {client}")))
}

#[test]
fn too_little_locked_memory_names_the_limit() {
    beside_others(async {
        let (_server, addr) = c_server("");
        for bytes in [0, 1024] {
            let error = count_as_nobody(&format!("--memlock={bytes}"), addr).failure();
            assert_says(
                &error,
                &[
                    "RLIMIT_MEMLOCK",
                    &format!(" {} KiB", bytes / 1024),
                    "ulimit -l",
                ],
            );
        }
        // The default of old distributions, and of many containers.
        count_as_nobody("--memlock=65536", addr).success();
    });
}

#[test]
fn running_out_of_descriptors_at_any_step_names_the_limit() {
    // The standard streams and Tokio take the ones below.
    const FIRST: u32 = 9;
    beside_others(async {
        let (_server, addr) = c_server("");
        let enough = (FIRST..40).find(|limit| {
            let ended = count_as_nobody(&format!("--nofile={limit}"), addr);
            let succeeded = ended.status.success();
            if !succeeded {
                assert_says(&ended.failure(), &["ulimit -n", &limit.to_string()]);
            }
            succeeded
        });
        assert!(enough.is_some_and(|enough| enough > FIRST), "{enough:?}");
    });
}

#[test]
fn a_closed_device_node_is_named() {
    alone(async {
        let (_server, addr) = c_server("");
        for node in ["/dev/infiniband/uverbs", "/dev/infiniband/rdma_cm"] {
            let _closed = Change::new(&format!("chmod 600 {node}*"), &format!("chmod 666 {node}*"));
            let error = count_as_nobody("", addr).failure();
            assert_says(&error, &[&format!("no permission to open {node}"), "chmod"]);
        }
    });
}
