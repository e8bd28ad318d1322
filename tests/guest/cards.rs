//! Faults of cards and of their libraries, played by `peer/quirks.c`. These tests need no device.

use std::process::Command;
use std::{env, fs};

use futures::future::try_join;
use test_support::{Process, command, rerun};
use tokio_rdma::{Access, Connection, Endpoint, ErrorKind, Fabric, Options, Outcome, SharedRegion};

use crate::guest::{
    SERVER, accept, anywhere, assert_error, assert_says, endpoint, first_word, in_time,
};

/// Has the stand-in library, and the files that it shows in place of /sys and /dev.
const CARD: &str = concat!(env!("OUT_DIR"), "/card");

fn with_card(mut command: Command, quirk: &str) -> Command {
    command
        .env("MODEL_CARD_QUIRK", quirk)
        .env("MODEL_CARD_ROOT", CARD)
        .env("LD_PRELOAD", format!("{CARD}/libibverbs.so.1"))
        .env("LD_LIBRARY_PATH", CARD);
    command
}

/// Runs `test` in a process of its own for each of `quirks`. Gives the parent all that they print.
fn on_cards(quirks: &[&str], test: impl Future<Output = ()>) -> Option<Vec<String>> {
    let run = |quirk: &&str| {
        let child = with_card(rerun(&[])?, quirk);
        let lines = anywhere(|| Process::run(child)).success();
        assert!(
            lines.iter().any(|line| line.contains("1 passed")),
            "{lines:?}"
        );
        Some(lines)
    };
    let printed: Option<Vec<_>> = quirks.iter().map(run).collect();
    if printed.is_none() {
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(async { in_time(test).await });
    }
    printed.map(|all| all.concat())
}

/// What `doctor` reports of a card that has a problem.
fn doctor(quirk: &str) -> String {
    let doctor = command(
        env::var_os("TOKIO_RDMA_COMMAND").unwrap(),
        "doctor --fabric verbs",
    );
    let ended = anywhere(|| Process::run(with_card(doctor, quirk)));
    assert_eq!(ended.status.code(), Some(1), "{}", ended.stderr);
    ended.lines.join("\n")
}

async fn pair(
    options: Options,
    region: impl FnOnce(&Endpoint) -> SharedRegion,
) -> (Connection, Connection) {
    let endpoint = endpoint();
    let (region, mut listener) = (
        region(&endpoint),
        endpoint.listen((SERVER, 0)).await.unwrap(),
    );
    let connecting = endpoint.connect_with(listener.local_addr(), &options);
    try_join(connecting, accept(&mut listener, &region))
        .await
        .unwrap()
}

fn readable(endpoint: &Endpoint) -> SharedRegion {
    let region = endpoint.share(4096, Access::READ).unwrap();
    region.write_slice(0, b"data").unwrap();
    region
}

async fn assert_reads(client: &Connection) {
    let (remote, mut data) = (client.offered_region().unwrap(), [0; 4]);
    remote.read_slice(0, &mut data).await.unwrap();
    assert_eq!(&data, b"data");
}

#[test]
fn a_virtual_function_without_a_guid_is_refused_with_the_cure() {
    let cure = ["node GUID", "ip link set PF vf N"];
    let is_parent = on_cards(&["no-guid"], async {
        let endpoint = endpoint();
        let options = Options::new().source(SERVER);
        for error in [
            endpoint
                .connect_with((SERVER, 7471), &options)
                .await
                .unwrap_err(),
            endpoint.listen((SERVER, 0)).await.unwrap_err(),
            endpoint.local_ip().unwrap_err(),
        ] {
            assert_error(&error, ErrorKind::AddrNotAvailable, &cure);
        }
    });
    if is_parent.is_some() {
        assert_says(&doctor("no-guid"), &cure);
    }
}

#[test]
fn a_card_that_adds_wrongly_gives_out_no_value() {
    let is_parent = on_cards(&["broadcom"], async {
        let endpoint = endpoint();
        let region = endpoint.share(8, Access::ATOMIC).unwrap();
        let (client, _server) = pair(Options::new(), |_| region.clone()).await;
        let error = first_word(&client).fetch_add(1).await.unwrap_err();
        assert_error(&error, ErrorKind::Unsupported, &["rdma-core"]);
        assert_eq!(error.outcome(), Outcome::NotApplied);
        assert_reads(&pair(Options::new(), readable).await.0).await;
    });
    if is_parent.is_some() {
        assert_says(
            &doctor("broadcom"),
            &["rdma-core 44", "47", "PROBLEM  atomics"],
        );
    }
}

#[test]
fn a_send_queue_that_is_refused_without_an_errno_is_halved() {
    on_cards(&["broadcom"], async {
        assert_reads(
            &pair(Options::new().send_queue_depth(1024), readable)
                .await
                .0,
        )
        .await;
    });
}

#[test]
fn mlx5_is_told_which_operations_will_be_posted_and_mlx4_need_not_be() {
    on_cards(&["mellanox", "mlx4"], async {
        assert_reads(&pair(Options::new(), readable).await.0).await;
    });
}

#[test]
fn erdma_reads_though_it_reports_no_depths_and_is_named_if_ipv6_fails() {
    on_cards(&["erdma"], async {
        let (client, _server) = pair(Options::new().initiator_depth(4), readable).await;
        assert_eq!(client.depths().initiator_depth(), 4);
        assert_reads(&client).await;
        let error = endpoint().listen("[::]:7471").await.unwrap_err();
        assert_error(&error, ErrorKind::AddrNotAvailable, &["erdma", "0.0.0.0"]);
    });
}

#[test]
fn irdma_accepts_with_the_depths_that_the_peer_really_offered() {
    on_cards(&["irdma"], async {
        let options = Options::new().initiator_depth(4).responder_resources(0);
        let (client, server) = pair(options, readable).await;
        let depths = server.depths();
        assert_eq!(
            (depths.initiator_depth(), depths.responder_resources()),
            (0, 4)
        );
        assert_reads(&client).await;
    });
}

#[test]
fn a_card_works_although_librdmacm_cannot_list_the_devices() {
    on_cards(&["no-list"], async {
        assert_reads(&pair(Options::new(), readable).await.0).await;
    });
}

#[test]
fn efa_is_not_taken_for_infiniband() {
    let is_parent = on_cards(&["efa"], async {
        let error = Endpoint::builder()
            .fabric(Fabric::Verbs)
            .build()
            .unwrap_err();
        assert_error(&error, ErrorKind::NoDevice, &["no reliable connections"]);
    });
    if is_parent.is_some() {
        assert_says(&doctor("efa"), &["no reliable connections"]);
    }
}

#[test]
fn ordering_is_relaxed_for_private_buffers_and_for_nothing_else() {
    let printed = on_cards(&["none"], async {
        let shared =
            |endpoint: &Endpoint| endpoint.share(8, Access::ATOMIC | Access::READ).unwrap();
        let (client, _server) = pair(Options::new(), shared).await;
        first_word(&client).fetch_add(1).await.unwrap();
        println!("only a region and result cells so far");
        client
            .offered_region()
            .unwrap()
            .read_slice(0, &mut [0; 8])
            .await
            .unwrap();
    });
    if let Some(mut lines) = printed {
        lines.retain(|line| line.contains("relaxed: ") || line.contains("so far"));
        assert!(
            matches!(&lines[..], [first, _] if first.contains("so far")),
            "{lines:?}"
        );
    }
}

#[test]
fn large_memory_is_aligned_and_advised_for_huge_pages() {
    on_cards(&["none"], async {
        let large = |endpoint: &Endpoint| endpoint.share(5 << 20, Access::READ).unwrap();
        let (client, _server) = pair(Options::new(), large).await;
        let addr = client.offered_region().unwrap().descriptor().addr();
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let own = maps
            .lines()
            .skip_while(|line| !line.starts_with(&format!("{addr:x}-")));
        let flags = own
            .into_iter()
            .find(|line| line.starts_with("VmFlags"))
            .unwrap();
        assert!(
            addr.is_multiple_of(2 << 20) && flags.contains(" hg"),
            "{addr:#x} {flags}"
        );
    });
}
