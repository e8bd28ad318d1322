//! Real atomics on a known word, compared with what the CPU sees.

use std::net::IpAddr;

use tokio_rdma::{Access, Endpoint, Result};

use super::host;
use super::report::Finding;

pub const CHECK: &str = "atomics";

// No value here reads the same in both byte orders, and the sum carries from one byte to the next.
const START: u64 = 0x0102_0304_0506_0708;
const ADDEND: u64 = 0x0000_0010_2030_40fe;
const SUM: u64 = START + ADDEND;
const NEW: u64 = 0x1122_3344_5566_7788;

/// The prior value that an operation returned, and the word as the CPU then saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Seen {
    prior: u64,
    word: u64,
}

impl Seen {
    const fn new(prior: u64, word: u64) -> Self {
        Self { prior, word }
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Correct,
    /// The word is right, and the prior values come back reversed.
    SwapsReplies,
    /// The device takes the word to be in the other byte order.
    SwapsMemory,
    Wrong,
}

/// Connects the port at `ip` to itself, and tries both atomics.
pub async fn run(endpoint: &Endpoint, ip: IpAddr) -> Finding {
    let (add, swap) = match observe(endpoint, ip).await {
        Ok(seen) => seen,
        Err(error) => return Finding::problem(CHECK, error),
    };
    let fault = match judge(add, swap) {
        Verdict::Correct => {
            return Finding::ok(
                CHECK,
                "fetch-and-add and compare-and-swap agree with the CPU",
            );
        }
        Verdict::SwapsReplies => "the device swaps the bytes of the prior values that it returns",
        Verdict::SwapsMemory => "the device swaps the bytes of the word in memory",
        Verdict::Wrong => "the device gives wrong results",
    };
    let detail = format!(
        "{fault}: adding {ADDEND:#018x} to {START:#018x} returned {:#018x} and left {:#018x}, and \
         swapping {SUM:#018x} for {NEW:#018x} returned {:#018x} and left {:#018x}",
        add.prior, add.word, swap.prior, swap.word
    );
    Finding::problem(CHECK, detail)
        .cure("ibv_devinfo | grep -e hca_id -e fw_ver    # update this firmware, and the kernel")
        .cure(host::USE_SOFT)
}

async fn observe(endpoint: &Endpoint, ip: IpAddr) -> Result<(Seen, Seen)> {
    let region = endpoint.share(8, Access::ATOMIC | Access::WRITE)?;
    region.write_slice(0, &START.to_ne_bytes())?;
    let mut listener = endpoint.listen((ip, 0)).await?;
    let (addr, options) = (listener.local_addr(), endpoint.options().source(ip));
    let accept = async { listener.next_request().await?.accept().offer(&region).await };
    // The owner goes first, because its error is the cause of the client's.
    let (_owner, client) = tokio::try_join!(biased; accept, endpoint.connect_with(addr, &options))?;

    // The keep-alive is an empty WRITE, which a card might refuse.
    client.offered_region()?.write_slice(0, &[]).await?;
    let remote = client.offered_region()?.atomic_u64(0)?;
    let add = Seen::new(remote.fetch_add(ADDEND).await?, region.load_u64(0)?);
    let (Ok(prior) | Err(prior)) = remote.compare_exchange(SUM, NEW).await?;
    let swap = Seen::new(prior, region.load_u64(0)?);
    client.close().await?;
    Ok((add, swap))
}

fn judge(add: Seen, swap: Seen) -> Verdict {
    let reversed = u64::swap_bytes;
    if (add, swap) == (Seen::new(START, SUM), Seen::new(SUM, NEW)) {
        Verdict::Correct
    } else if add == Seen::new(reversed(START), SUM) && swap == Seen::new(reversed(SUM), NEW) {
        Verdict::SwapsReplies
    } else if add.word == reversed(reversed(START) + ADDEND) {
        Verdict::SwapsMemory
    } else {
        Verdict::Wrong
    }
}

#[cfg(test)]
mod tests {
    use std::convert::identity;

    use super::*;

    type Filter = fn(u64) -> u64;

    /// The verdict on a card that passes the word through `memory` and prior values through `reply`.
    fn verdict_on(memory: Filter, reply: Filter) -> Verdict {
        let mut word = START;
        let mut apply = |operation: Filter| {
            let prior = memory(word);
            word = memory(operation(prior));
            Seen::new(reply(prior), word)
        };
        let add = apply(|prior| prior.wrapping_add(ADDEND));
        judge(add, apply(|prior| if prior == SUM { NEW } else { prior }))
    }

    #[test]
    fn each_kind_of_card_gets_its_verdict() {
        let swap = u64::swap_bytes;
        assert_eq!(verdict_on(identity, identity), Verdict::Correct);
        assert_eq!(verdict_on(identity, swap), Verdict::SwapsReplies);
        assert_eq!(verdict_on(swap, identity), Verdict::SwapsMemory);
        // Here the two swaps cancel out in the first reply, and only the CPU sees the fault.
        assert_eq!(verdict_on(swap, swap), Verdict::SwapsMemory);
        assert_eq!(verdict_on(identity, |_| 0), Verdict::Wrong);
        assert_eq!(verdict_on(|x| x.rotate_left(32), identity), Verdict::Wrong);
    }

    #[test]
    fn a_swap_that_reports_success_and_stores_nothing_is_wrong() {
        let verdict = judge(Seen::new(START, SUM), Seen::new(SUM, SUM));
        assert_eq!(verdict, Verdict::Wrong);
    }
}
