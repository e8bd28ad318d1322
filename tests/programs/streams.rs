//! `echo_server` and `stream_client`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use test_support::{DEADLINE, Process, example, within};

use crate::{fabric, ip};

#[test]
fn clients_get_their_input_back_until_the_server_dies() {
    within(DEADLINE, || {
        let listen = format!("--fabric {} --listen {}:0", fabric(), ip());
        let (server, addr) = Process::serve(example("echo_server", &listen));
        let client = || example("stream_client", &format!("{addr} --fabric {}", fabric()));

        // This one's input stays open, so it is served beside the other.
        let mut idle = client();
        (idle.stdin(Stdio::piped()).stdout(Stdio::piped())).stderr(Stdio::piped());
        let mut idle = idle.spawn().unwrap();
        let mut input = idle.stdin.take().unwrap();
        input.write_all(b"hello\n").unwrap();
        let mut lines = BufReader::new(idle.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "hello");

        // More than all the buffers on its way hold.
        let bytes = Vec::from_iter(0..251).repeat(8192);
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &bytes).unwrap();
        let ended = client().stdin(file.reopen().unwrap()).output().unwrap();
        let stderr = String::from_utf8_lossy(&ended.stderr);
        assert!(ended.status.success() && ended.stdout == bytes, "{stderr}");

        drop(server);
        let ended = idle.wait_with_output().unwrap();
        let stderr = String::from_utf8_lossy(&ended.stderr);
        assert_eq!(ended.status.code(), Some(1), "{stderr}");
        assert!(stderr.contains("the stream was cut off"), "{stderr}");
    });
}
