//! `serve`, and what all forms share.

use std::fs::File;
use std::io;
use std::process::Stdio;

use test_support::Process;
use tokio_rdma::{Endpoint, Fabric};

use crate::rig::*;

#[test]
fn it_stops_cleanly_on_either_signal_and_frees_its_port() {
    let (server, addr) = serve("--counter a");
    assert_exit(&run(&format!("serve --listen {addr}")), 1, "cannot listen");
    assert_eq!(run(&format!("add {addr} a")).success(), ["0"]);
    server.signal(libc::SIGINT);
    let ended = server.wait();
    assert_eq!((ended.status.code(), &*ended.stderr), (Some(0), ""));

    let mut again = Process::spawn(cli(&format!("serve --listen {addr} --json")));
    let expected = format!(r#"{{"fabric":"{}","listening":"{addr}"}}"#, fabric());
    assert_eq!(again.line(), expected);
    assert_exit(&again.terminate(), 0, "");
}

#[test]
fn a_wrong_command_line_is_status_2_and_names_the_fault() {
    for (args, says) in [
        ("", "Usage"),
        ("serve", "--listen"),
        ("serve --listen x --counter a=b", "after the `=`"),
        ("ls x --fabric tcp", "verbs, soft, auto"),
        ("add x a 18446744073709551616", "whole number"),
        ("add x a 1.5", "whole number"),
        ("cas x a -1 2", "whole number"),
        ("cas x a 1", "<NEW>"),
        ("lock x a", "<COMMAND>"),
        ("lock x a --lease 10 -- true", "like 10s"),
        ("bench x --tasks 1,0", "--tasks"),
        ("bench x --duration 0s", "longer than 0"),
    ] {
        assert_exit(&run(args), 2, says);
    }
}

#[test]
fn it_refuses_names_that_cannot_be_published() {
    let too_long = format!("--lock {}", "n".repeat(256));
    for (objects, says) in [
        ("--counter a --lock a", r#""a" is given twice"#),
        ("--counter =1", "must be 1 to 255"),
        (&too_long, "must be 1 to 255"),
    ] {
        let ended = Process::run(serve_command(objects));
        assert_exit(&ended, 1, says);
        assert!(ended.lines.is_empty(), "{ended:?}");
    }
}

#[test]
fn only_a_fallback_is_announced() {
    let verbs = Endpoint::builder().fabric(Fabric::Verbs).build();
    let falls_back = verbs.and_then(|verbs| verbs.local_ip()).is_err();
    let says = |variable: &str, flag: &str| {
        // The fabric is opened before the address is found to be malformed.
        let mut ls = cli(&format!("ls no-port {flag}"));
        ls.env("TOKIO_RDMA_FABRIC", variable);
        Process::run(ls).failure()
    };
    assert_eq!(
        says("", "").contains("uses the software device"),
        falls_back
    );
    for (variable, flag) in [
        ("soft", ""),
        ("", "--fabric soft"),
        ("junk", "--fabric soft"),
    ] {
        let said = says(variable, flag);
        assert!(
            said.lines().count() == 1 && said.contains("HOST:PORT"),
            "{said}"
        );
    }
    assert!(says("junk", "").contains("TOKIO_RDMA_FABRIC"));
}

#[test]
fn output_that_cannot_be_written_is_no_panic() {
    let (_server, addr) = serve("--counter a");
    let into = |args: &str, stdout: Stdio| {
        let output = cli(args).stdout(stdout).output().unwrap();
        (
            output.status.code(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    for args in [
        format!("ls {addr}"),
        format!("get {addr} a --json"),
        "doctor".into(),
    ] {
        let (reader, closed) = io::pipe().unwrap();
        drop(reader);
        assert_eq!(
            into(&args, closed.into()),
            (Some(141), String::new()),
            "{args}"
        );
    }

    let full = || File::create("/dev/full").unwrap();
    let (status, said) = into(&format!("add {addr} a"), full().into());
    assert!(
        status == Some(4) && said.contains("has been changed"),
        "{said}"
    );
    let mute = cli(&format!("get {addr} b")).stderr(full()).status();
    assert_eq!(mute.unwrap().code(), Some(1));
}
