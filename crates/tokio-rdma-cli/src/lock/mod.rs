//! `lock`: a command that runs only while its lease does.
//!
//! This process holds the lease. Between it and the command stands a [`keeper`], because a process
//! that has been killed or paused cannot stop anything itself.

mod family;
pub mod keeper;

use std::ffi::OsString;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};
use tokio_rdma::names::Client;
use tokio_rdma::sync::MutexGuard;
use tokio_rdma::{ErrorKind, Fabric};

use self::keeper::Keeper;
use crate::exit::{Failure, Status};
use crate::signals::{self, Signals};
use crate::{fabric, output, parse};

const STATUSES: &str = "\
The command gets TOKIO_RDMA_FENCING_TOKEN, a number that rises with each grant. If the lease is lost,
or this process is killed, the command and its descendants get SIGKILL.

Exit status: that of the command, or 128+N if signal N ended it, or
  124  The lease was lost          126  The command cannot be run
  125  The lock was not taken      127  The command was not found";

/// How often in one lease the keeper is told that it still runs.
const BEATS_PER_LEASE: u32 = 20;

#[derive(Debug, clap::Args)]
#[command(after_help = STATUSES)]
pub struct Args {
    /// The owner, as HOST:PORT
    addr: String,
    /// The lock
    name: String,
    /// How long others wait if this process dies, from 100ms to 1h. It is renewed while the command runs
    #[arg(long, default_value = "10s", value_parser = parse::duration)]
    lease: Duration,
    /// The program and its arguments, which no shell sees
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub async fn run(fabric: Fabric, args: Args) -> Result<Status, Failure> {
    let not_run = |failure: Failure| failure.with_status(Status::NOT_RUN);
    let mut signals = Signals::catch(signals::forwarded()).map_err(not_run)?;
    let (client, guard) = tokio::select! {
        biased;
        acquired = acquire(fabric, &args) => acquired.map_err(not_run)?,
        signal = signals.next() => return Ok(Status::of_signal(signal.as_raw())),
    };

    // The lease is renewed each time that a third of it has passed, so this much is always left.
    let patience = args.lease * 2 / 3;
    let ended = match Keeper::start(&args.command, guard.fencing_token(), patience) {
        Ok(keeper) => supervise(keeper, &guard, args.lease, &mut signals).await,
        Err(failure) => Err(not_run(failure)),
    };
    let released = guard.unlock().await;
    let _ = client.close().await;
    let status = ended?;
    match released {
        Ok(()) => {}
        Err(loss) if loss.kind() == ErrorKind::LeaseLost => {
            let message = format!("{loss}; the command has ended, but perhaps not in time");
            return Err(Failure::new(message).with_status(Status::LEASE_LOST));
        }
        Err(error) => output::note(format_args!(
            "cannot release the lock, so others wait for the lease to end: {error}"
        )),
    }
    Ok(status)
}

async fn acquire(fabric: Fabric, args: &Args) -> Result<(Client, MutexGuard), Failure> {
    // It does not reconnect: an owner that has restarted grants the lock anew, without waiting.
    let client = fabric::client(fabric, &args.addr).await?;
    let lock = client.open_lock(&args.name).await?.with_lease(args.lease)?;
    Ok((client, lock.lock().await?))
}

/// Returns only when the command has ended.
async fn supervise(
    mut keeper: Keeper,
    guard: &MutexGuard,
    lease: Duration,
    signals: &mut Signals,
) -> Result<Status, Failure> {
    let mut beats = interval(lease / BEATS_PER_LEASE);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            loss = guard.lost() => {
                keeper.stop_command().await;
                let message = format!("{loss}; the command was stopped");
                return Err(Failure::new(message).with_status(Status::LEASE_LOST));
            }
            () = keeper.ended() => return Ok(keeper.finish().await),
            signal = signals.next() => keeper.forward(signal),
            _ = beats.tick() => keeper.reassure(),
        }
    }
}
