//! The figures of a run: printed as they come, and saved as JSON and plots.

use std::fmt::Debug;
use std::fs;
use std::ops::RangeBounds;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tokio_rdma::Depths;
use tokio_rdma_load::Scheduler;

use crate::plot::Plot;

/// A unit and a value.
pub type Figure = (&'static str, f64);

/// A line's label, and the prefix of its cases, whose names end in their x.
type Line = (&'static str, &'static str);

/// The file, the title, the x axis, the unit of y, and the lines.
const PLOTS: &[(&str, &str, &str, &str, &[Line])] = &[
    (
        "tasks",
        "fetch_add on one word",
        "tasks",
        "ops/s",
        &[
            ("combined", "tasks/combined/"),
            ("uncombined", "tasks/uncombined/"),
        ],
    ),
    (
        "transfers",
        "Transfers",
        "bytes",
        "MB/s",
        &[("READ", "read/"), ("WRITE", "write/"), ("SEND", "send/")],
    ),
    (
        "locks",
        "Waiting for a lock",
        "contenders",
        "µs longest wait",
        &[("Mutex", "lock/mutex/"), ("spin lock", "lock/spin/")],
    ),
];

pub struct Results {
    /// The device and the scheduler, for the titles of plots.
    label: String,
    json: Value,
    cases: Vec<(String, Vec<Figure>)>,
}

impl Results {
    pub fn new(device: String, scheduler: Scheduler, server: &str, depths: Depths) -> Self {
        let json = json!({
            "device": device,
            "scheduler": scheduler.to_string(),
            "server": server,
            "initiator_depth": depths.initiator_depth(),
            "responder_resources": depths.responder_resources(),
        });
        let cases = Vec::new();
        Self {
            label: format!("{device}, {scheduler}"),
            json,
            cases,
        }
    }

    pub fn add(&mut self, name: &str, figures: Vec<Figure>) {
        let texts = figures.iter().map(|&(unit, value)| {
            let decimals = match value {
                ..10.0 if value.fract() != 0.0 => 2,
                ..100.0 if value.fract() != 0.0 => 1,
                _ => 0,
            };
            format!("{value:10.decimals$} {unit}")
        });
        println!("{name:38}{}", String::from_iter(texts));
        self.cases.push((name.into(), figures));
    }

    /// Adds a figure, and says so if it lies outside `target`.
    pub fn judge(&mut self, name: &str, figure: Figure, target: impl RangeBounds<f64> + Debug) {
        self.add(name, vec![figure]);
        if !target.contains(&figure.1) {
            println!("  ^ misses its target of {target:?}");
        }
    }

    /// The rate of case `a` over that of `b`, if both ran.
    pub fn ratio(&self, a: &str, b: &str) -> Option<Figure> {
        let rate = |name| {
            let (_, figures) = self.cases.iter().find(|case| case.0 == name)?;
            value(figures, "ops/s")
        };
        Some(("times", rate(a)? / rate(b)?))
    }

    pub fn save(&mut self) -> Result<()> {
        ensure!(
            !self.cases.is_empty(),
            "the filter names no case: see --help"
        );
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("bench");
        let write = |name: &str, text: String| {
            let file = dir.join(name);
            fs::create_dir_all(&dir)
                .and_then(|()| fs::write(&file, text))
                .with_context(|| format!("cannot write {}", file.display()))?;
            println!("wrote {}", file.display());
            anyhow::Ok(())
        };
        println!();
        let cases = self.cases.iter().map(|(name, figures)| {
            let figures = figures.iter().map(|&(unit, n)| (unit.into(), n.into()));
            json!({ "name": name, "figures": Map::from_iter(figures) })
        });
        self.json["cases"] = cases.collect();
        write("results.json", format!("{:#}\n", self.json))?;

        for &(file, title, x, y, lines) in PLOTS {
            let lines = lines.iter();
            let lines = lines.map(|&(label, prefix)| (label, self.points(prefix, y)));
            let lines = Vec::from_iter(lines.filter(|(_, points)| points.len() > 1));
            if !lines.is_empty() {
                let title = format!("{title}: {}", self.label);
                let plot = Plot { title, x, y, lines };
                write(&format!("{file}.svg"), plot.to_string())?;
            }
        }
        Ok(())
    }

    fn points(&self, prefix: &str, unit: &str) -> Vec<(f64, f64)> {
        let points = self.cases.iter().filter_map(|(name, figures)| {
            let x = name.strip_prefix(prefix)?.parse().ok()?;
            Some((x, value(figures, unit).filter(|&y| y > 0.0)?))
        });
        points.collect()
    }
}

fn value(figures: &[Figure], unit: &str) -> Option<f64> {
    Some(figures.iter().find(|figure| figure.0 == unit)?.1)
}
