//! The released command and today's, as each other's owner and client.

use std::net::SocketAddr;
use std::process::Command;
use std::{env, fs};

use test_support::{Ended, Process, command};

use crate::rig::*;

#[derive(Clone, Copy, Debug)]
enum Version {
    Released,
    Today,
}

use Version::{Released, Today};

impl Version {
    fn command(self, args: &str) -> Command {
        let Released = self else { return cli(args) };
        let program = env::var_os("TOKIO_RDMA_RELEASED");
        let mut released = command(program.expect("run `cargo xtask released`"), args);
        released.env("TOKIO_RDMA_FABRIC", fabric().to_string());
        released
    }

    #[track_caller]
    fn run(self, args: &str) -> Ended {
        Process::run(self.command(args))
    }

    fn serve(self, objects: &str) -> (Process, SocketAddr) {
        let listen = SocketAddr::new(ip(), 0);
        Process::serve(self.command(&format!("serve --listen {listen} {objects}")))
    }
}

#[test]
#[ignore = "`cargo xtask released` builds the released command and runs this"]
fn each_uses_the_others_counters_list_and_benchmark() {
    for (owner, client) in [(Released, Today), (Today, Released)] {
        let (server, addr) = owner.serve("--counter orders=41 --lock job");
        let run = |form, args| client.run(&format!("{form} {addr} {args}"));
        assert_eq!(run("ls", "").success(), ["lock    job", "counter orders"]);
        assert_eq!(run("add", "orders 2").success(), ["41"]);
        assert_eq!(run("cas", "orders 43 7").success(), ["43"]);
        assert_exit(&run("cas", "orders 43 8"), 3, "");
        assert_eq!(run("get", "orders").success(), ["7"]);
        assert_eq!(owner.run(&format!("get {addr} orders")).success(), ["7"]);
        assert_exit(&run("get", "other"), 1, "no such name");
        assert_exit(&run("get", "job"), 1, "it is a lock");
        assert_exit(&run("bench", "--tasks 4 --duration 50ms"), 0, "");
        server.terminate().success();
    }
}

#[test]
#[ignore = "`cargo xtask released` builds the released command and runs this"]
fn a_table_is_unknown_to_it_and_its_counters_can_be_watched() {
    let (_directory, addr) = directory_with_a_table();
    let listed = Released.run(&format!("ls {addr}")).success();
    assert_eq!(listed, ["counter orders", "unknown settings"]);
    assert_exit(
        &Released.run(&format!("get {addr} settings")),
        1,
        "later release",
    );

    let (_server, released) = Released.serve("--counter orders=41");
    for addr in [addr, released] {
        let mut watch = Process::spawn(cli(&format!("watch {addr} orders")));
        assert_eq!(watch.line(), "41");
        Released.run(&format!("add {addr} orders")).success();
        assert_eq!(watch.line(), "42");
    }
}

#[test]
#[ignore = "`cargo xtask released` builds the released command and runs this"]
fn clients_of_both_take_turns_at_a_lock_under_either_owner() {
    const ROUNDS: usize = 3;
    const CLIENTS: [Version; 4] = [Released, Today, Released, Today];
    // The pause gives a second holder, if there were one, the time to write its line.
    const SCRIPT: &str =
        r#"echo "in $TOKIO_RDMA_FENCING_TOKEN" >>"$0"; sleep 0.1; echo out >>"$0""#;
    for owner in [Released, Today] {
        let (_server, addr) = owner.serve("--lock job");
        let log = tempfile::NamedTempFile::new().unwrap();
        for _ in 0..ROUNDS {
            // With a lease of an hour, a client gets its turn only if the last one released.
            let running = CLIENTS.map(|client| {
                let mut lock = client.command(&format!("lock {addr} job --lease 1h -- sh -c"));
                lock.arg(SCRIPT).arg(log.path());
                Process::spawn(lock)
            });
            for client in running {
                client.wait().success();
            }
        }
        let log = fs::read_to_string(&log).unwrap();
        let turns = log.split_terminator("\nout\n");
        let tokens: Option<Vec<u64>> = turns
            .map(|turn| turn.strip_prefix("in ")?.parse().ok())
            .collect();
        let tokens = tokens.unwrap_or_else(|| panic!("two held it under {owner:?}:\n{log}"));
        assert_eq!(tokens.len(), ROUNDS * CLIENTS.len());
        assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    }
}
