//! What every case needs: a server, a filter, a way to run a load, and a place for its figures.

use std::env;
use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use test_support::Process;
use tokio_rdma::{Connection, Endpoint, Fabric, Options, Polling};
use tokio_rdma_load::{Load, Operation, Progress, Report, Scheduler};

use crate::results::{Figure, Results};
use crate::server;

pub struct Harness {
    pub endpoint: Endpoint,
    pub server: SocketAddr,
    /// How long a case lasts.
    pub duration: Duration,
    pub results: Results,
    filters: Vec<String>,
    _child: Option<Process>,
}

/// An endpoint on a card, else on Soft-RoCE, else on the software device.
pub fn endpoint() -> tokio_rdma::Result<Endpoint> {
    let polling =
        env::var("TOKIO_RDMA_BENCH_POLL").map_or(Ok(Polling::default()), |mode| mode.parse());
    Endpoint::builder()
        .fabric(Fabric::Auto)
        .polling(polling?)
        .build()
}

pub fn scheduler() -> Result<Scheduler> {
    let workers = env::var("TOKIO_RDMA_BENCH_WORKERS")
        .ok()
        .map(|text| text.parse());
    let workers = workers
        .transpose()
        .context("TOKIO_RDMA_BENCH_WORKERS is not a number above 0")?;
    Ok(Scheduler(workers))
}

impl Harness {
    pub async fn start(filters: &[&str]) -> Result<Self> {
        let millis = env::var("TOKIO_RDMA_BENCH_MILLIS").map_or(Ok(1000), |text| text.parse());
        let millis = millis.context("TOKIO_RDMA_BENCH_MILLIS is not a whole number")?;
        let endpoint = endpoint()?;
        let (child, addr) = match env::var("TOKIO_RDMA_BENCH_SERVER") {
            Ok(addr) => (None, addr),
            Err(_) => server::spawn().map(|(child, addr)| (Some(child), addr.to_string()))?,
        };
        let connection = endpoint.connect(&addr).await?;
        server::directory_addr(&connection)?;

        let device = connection.device();
        let kind = match endpoint.fabric() {
            Fabric::Soft => "the software device, over TCP",
            _ if device.is_hardware() => "a card",
            _ => "Soft-RoCE",
        };
        let mut device = format!("{} ({kind})", device.name());
        if env::var("RXE_CLOCK").is_ok_and(|clock| clock == "instructions") {
            device += ", on the instruction clock";
        }
        let place = if child.is_some() { "this host" } else { &addr };
        let scheduler = scheduler()?;
        println!("device: {device}\nscheduler: {scheduler}\nserver: {place}");
        println!("depths: {}\n", connection.depths());
        Ok(Self {
            server: connection.peer_addr(),
            duration: Duration::from_millis(millis),
            results: Results::new(device, scheduler, place, connection.depths()),
            filters: filters.iter().map(|&filter| filter.into()).collect(),
            _child: child,
            endpoint,
        })
    }

    /// Gives `name` back if the case is to run.
    pub fn case(&self, name: impl Into<String>) -> Option<String> {
        let name = name.into();
        let named = self.filters.iter().any(|filter| name.starts_with(filter));
        (named || self.filters.is_empty()).then_some(name)
    }

    pub async fn connect(&self, options: Options) -> Result<Connection> {
        Ok(self.endpoint.connect_with(self.server, &options).await?)
    }

    /// Runs `tasks` for the time of a case. Only a case of `latency/` times each operation.
    pub async fn measure<O: Operation>(
        &self,
        name: &str,
        tasks: impl IntoIterator<Item = O>,
    ) -> Result<Report<O>> {
        if name.starts_with("latency/") {
            return self.time(name, tasks).await;
        }
        run(name, Load::lasting(self.duration), tasks).await
    }

    /// Runs `tasks` for the time of a case, and times each operation.
    pub async fn time<O: Operation>(
        &self,
        name: &str,
        tasks: impl IntoIterator<Item = O>,
    ) -> Result<Report<O>> {
        run(name, Load::lasting(self.duration).with_latency(), tasks).await
    }
}

/// Runs a load, with a progress bar if somebody is watching.
pub async fn run<O: Operation>(
    name: &str,
    load: Load,
    tasks: impl IntoIterator<Item = O>,
) -> Result<Report<O>> {
    let watched = io::stderr().is_terminal();
    let show = |progress: Progress| {
        if watched {
            let bar = "#".repeat((progress.fraction * 30.0) as usize);
            eprint!("\r{name:38}[{bar:30}] {}", progress.operations);
        }
    };
    let report = load.run(tasks, show).await;
    if watched {
        eprint!("\r\x1b[K");
    }
    report.with_context(|| name.to_owned())
}

/// The rate of a load, and its latencies if it has any.
pub fn figures<O>(report: &Report<O>) -> Vec<Figure> {
    let mut figures = vec![("ops/s", report.rate())];
    if !report.latency.is_empty() {
        let quantiles = [("µs median", 0.5), ("µs p99", 0.99), ("µs p99.9", 0.999)];
        figures.extend(quantiles.map(|(unit, at)| (unit, micros(report.quantile(at)))));
    }
    figures
}

pub fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}
