//! Seeded properties of the parser.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

static PAYLOAD: [u8; MAX_PIECE] = {
    let (mut bytes, mut at) = ([0; MAX_PIECE], 0);
    while at < MAX_PIECE {
        bytes[at] = (at % 251) as u8;
        at += 1;
    }
    bytes
};

prop_compose! {
    fn frame()(
        kind in 0..16usize,
        [seq, addr, first, second] in any::<[u64; 4]>(),
        (rkey, immediate, small) in any::<(u32, Option<u32>, u8)>(),
        len in prop_oneof![9 => 0..40usize, 1 => Just(MAX_PIECE)],
    ) -> Frame<'static> {
        let (data, remote) = (&PAYLOAD[..len], Remote { addr, rkey });
        let total = rkey.max(len as u32);
        let terms = ConnParam {
            depths: Depths { initiator_depth: small % 255, responder_resources: small / 2 },
            retry_count: small % 8,
            rnr_retry_count: small / 32,
            ack_timeout: 1 + small % 31,
        };
        let start = |opcode, len, data| Frame::Request(Request::Start { seq, opcode, len, data });
        let answer = |answer| Frame::Response(Response { seq, answer });
        [
            Frame::Control(Control::Connect { terms, data }),
            Frame::Control(Control::Accept { terms, data }),
            Frame::Control(Control::Reject { reason: rkey as u16, data }),
            Frame::Control(Control::Ready),
            Frame::Control(Control::Disconnect),
            start(Opcode::Send { immediate }, total, data),
            start(Opcode::Write { remote, immediate }, total, data),
            start(Opcode::Read { remote }, total, &[]),
            start(Opcode::FetchAdd { remote, addend: first }, 8, &[]),
            start(Opcode::CompareSwap { remote, expected: first, new: second }, 8, &[]),
            Frame::Request(Request::More { data }),
            answer(Answer::Ack),
            answer(Answer::Data(data)),
            answer(Answer::Prior(first)),
            answer(Answer::NotReady(small % 32)),
            answer(Answer::Refused(Status(9 + rkey % 3))),
        ][kind]
    }
}

fn stream(frames: &[Frame<'_>]) -> Vec<u8> {
    let mut bytes = preamble();
    frames.iter().for_each(|frame| frame.encode(&mut bytes));
    bytes
}

/// The frames in `bytes` encoded anew, and whether the stream ended inside one.
fn reread(bytes: &[u8], chunk: usize) -> (Vec<u8>, Result<bool, Violation>) {
    let (mut decoder, mut again) = (Decoder::default(), Vec::new());
    let end = bytes.chunks(chunk).try_for_each(|chunk| {
        decoder.feed(chunk, |frame| {
            frame.encode(&mut again);
            Ok(())
        })
    });
    (again, end.map(|()| decoder.is_mid_frame()))
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn frames_survive_any_chunking(frames in vec(frame(), 0..8), chunk in 1..100usize) {
        let (mut decoder, mut expected) = (Decoder::default(), frames.iter());
        for chunk in stream(&frames).chunks(chunk) {
            let fed = decoder.feed(chunk, |frame| {
                assert_eq!(Some(&frame), expected.next());
                Ok(())
            });
            prop_assert_eq!(fed, Ok(()));
        }
        prop_assert!(expected.next().is_none() && !decoder.is_mid_frame());
    }

    #[test]
    fn damaged_streams_yield_only_what_they_hold(
        frames in vec(frame(), 1..8),
        damage in vec((0..200usize, any::<u8>()), 0..4),
        cut in 0..20usize,
        chunk in 1..100usize,
    ) {
        let mut bytes = stream(&frames);
        for (at, byte) in damage {
            let at = at % bytes.len();
            bytes[at] = byte;
        }
        bytes.truncate(bytes.len().saturating_sub(cut).max(PREAMBLE_LEN));
        let (again, end) = reread(&bytes, chunk);
        // A frame has one encoding, so whatever is accepted must be exactly what came.
        prop_assert!(bytes[PREAMBLE_LEN..].starts_with(&again));
        prop_assert_eq!(end == Ok(false), bytes == [preamble(), again.clone()].concat());
        prop_assert_eq!((again, end), reread(&bytes, usize::MAX));
    }
}
