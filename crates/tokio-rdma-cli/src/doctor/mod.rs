//! `doctor`: why RDMA does not work, and what cures it.

mod device;
mod host;
mod path;
mod peer;
mod probe;
mod report;

use tokio_rdma::{Endpoint, ErrorKind, Fabric, Options};

use self::report::{Finding, Report};
use crate::address::Owners;
use crate::exit::{Failure, Status};
use crate::{Format, address, fabric};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A peer to connect to step by step, as HOST:PORT. Any RDMA-CM listener will do. Of a list with commas, one has to work
    addr: Option<Owners>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(flag: Fabric, args: Args) -> Result<Status, Failure> {
    let mut report = Report::new(args.format.json);
    let fabric = fabric::chosen(flag)?;
    let status = match args.addr {
        None => check_host(fabric, &mut report).await?,
        Some(addr) => check_peer(fabric, &addr, &mut report).await?,
    };
    report.finish(status)
}

/// Here `auto` means verbs, since the fallback would hide what is asked about.
///
/// It gives the exit status for the case that something is wrong.
async fn check_host(fabric: Fabric, report: &mut Report) -> Result<Status, Failure> {
    let endpoint = if fabric == Fabric::Soft {
        report.fabric = fabric.to_string();
        fabric::open(fabric, Options::new())?
    } else {
        report.fabric = Fabric::Verbs.to_string();
        let (findings, opened) = open_verbs();
        report.extend(findings);
        match opened {
            Ok(endpoint) => endpoint,
            Err(status) => return Ok(status),
        }
    };
    report.extend(device::check_all(&endpoint).await);
    Ok(Status::FAILED)
}

/// Here `auto` falls back as it does for the other commands, and the report says why.
async fn check_peer(
    fabric: Fabric,
    owners: &Owners,
    report: &mut Report,
) -> Result<Status, Failure> {
    if fabric != Fabric::Soft {
        let (mut findings, opened) = open_verbs();
        findings.retain(Finding::is_problem);
        if let Ok(Err(no_address)) = opened.as_ref().map(Endpoint::local_ip) {
            findings.push(Finding::problem("addresses", no_address));
        }
        if let (Fabric::Verbs, Err(status)) = (fabric, opened) {
            report.fabric = fabric.to_string();
            report.extend(findings);
            return Ok(status);
        }
        report.extend(findings.into_iter().map(Finding::at_most_warning));
    }
    let endpoint = fabric::open(fabric, Options::new())?;
    report.fabric = endpoint.fabric().to_string();
    let mut addrs = owners.iter().peekable();
    while let Some(addr) = addrs.next() {
        let addr = &address::of_peer(&endpoint, addr).unwrap_or_else(|_| addr.into());
        match peer::check(&endpoint, addr, report).await {
            Ok(()) => break,
            // It may be a standby, which does not listen.
            Err(problem) if addrs.peek().is_some() => {
                report.add(problem.at_most_warning().about(addr));
            }
            Err(problem) => {
                let other_fabric = peer::try_other_fabric(&endpoint, addr, &problem).await;
                report.add(problem);
                report.extend(other_fabric);
            }
        }
    }
    Ok(Status::FAILED)
}

/// Checks all that verbs need, so that one missing piece does not hide the next.
fn open_verbs() -> (Vec<Finding>, Result<Endpoint, Status>) {
    let opened = Endpoint::builder().fabric(Fabric::Verbs).build();
    let devices = host::kernel_devices();
    let has_none = devices.is_problem();
    let mut findings = vec![host::libraries(opened.as_ref().err()), devices];
    if has_none {
        return (findings, Err(Status::NO_DEVICE));
    }
    findings.extend(host::nodes());
    match &opened {
        // A container may be given only some of the host's devices.
        Ok(_) => findings = findings.into_iter().map(Finding::at_most_warning).collect(),
        Err(_) if findings.iter().any(Finding::is_problem) => {}
        Err(error) if error.kind() == ErrorKind::NoDevice => {
            findings.push(Finding::problem("libraries", error));
        }
        Err(error) => findings.push(Finding::problem("devices", error)),
    }
    findings.push(host::memlock());
    (findings, opened.map_err(|_| Status::FAILED))
}
