//! What the checks find, and how it is printed.

use std::fmt::Display;

use serde::Serialize;

use crate::exit::{Failure, Status};
use crate::output::{self, escape};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Atomics work, but something may get in the way later.
    Warning,
    /// Atomics do not work.
    Problem,
}

/// The result of one check.
#[derive(Debug, Serialize)]
pub struct Finding {
    /// A name that scripts can rely on.
    pub check: &'static str,
    /// The device or port that it is about.
    pub subject: Option<String>,
    pub status: Level,
    pub detail: String,
    /// Shell commands. An error of the library carries its cure in the detail instead.
    pub cures: Vec<String>,
}

impl Finding {
    pub fn new(status: Level, check: &'static str, detail: impl Display) -> Self {
        Self {
            check,
            subject: None,
            status,
            detail: detail.to_string(),
            cures: Vec::new(),
        }
    }

    pub fn ok(check: &'static str, detail: impl Display) -> Self {
        Self::new(Level::Ok, check, detail)
    }

    pub fn warning(check: &'static str, detail: impl Display) -> Self {
        Self::new(Level::Warning, check, detail)
    }

    pub fn problem(check: &'static str, detail: impl Display) -> Self {
        Self::new(Level::Problem, check, detail)
    }

    pub fn cure(mut self, command: impl Into<String>) -> Self {
        self.cures.push(command.into());
        self
    }

    pub fn about(mut self, subject: &str) -> Self {
        self.subject = Some(subject.into());
        self
    }

    /// For a fault in something that can be done without.
    pub fn at_most_warning(mut self) -> Self {
        self.status = self.status.min(Level::Warning);
        self
    }

    pub fn is_problem(&self) -> bool {
        self.status == Level::Problem
    }

    fn to_text(&self) -> String {
        let status = match self.status {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        let subject = self.subject.as_ref().map(|name| format!("{name}: "));
        let detail = escape(&(subject.unwrap_or_default() + &self.detail));
        let mut text = format!("{status:8} {:12} {detail}", self.check);
        for cure in &self.cures {
            text += &format!("\n{:22}$ {}", "", escape(cure));
        }
        text
    }
}

/// The depths of a connection, as this end sees them.
#[derive(Debug, Serialize)]
pub struct Depths {
    pub initiator_depth: u8,
    pub responder_resources: u8,
}

/// All findings. As text each is printed at once, so that a step which stalls can be seen to.
#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(skip)]
    json: bool,
    #[serde(skip)]
    unprinted: Option<Failure>,
    pub fabric: String,
    /// The worst of the findings.
    status: Level,
    checks: Vec<Finding>,
    pub depths: Option<Depths>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            unprinted: None,
            fabric: String::new(),
            status: Level::Ok,
            checks: Vec::new(),
            depths: None,
        }
    }

    pub fn add(&mut self, finding: Finding) {
        if !self.json && self.unprinted.is_none() {
            self.unprinted = output::line(finding.to_text()).err();
        }
        self.status = self.status.max(finding.status);
        self.checks.push(finding);
    }

    /// Prints the verdict, or all of the JSON. `if_problem` is the exit status for a problem.
    pub fn finish(mut self, if_problem: Status) -> Result<Status, Failure> {
        self.unprinted.take().map_or(Ok(()), Err)?;
        let count = |level| self.checks.iter().filter(|f| f.status == level).count();
        let (problems, warnings) = (count(Level::Problem), count(Level::Warning));
        let verdict = format!(
            "\nfabric {}: {}, {}",
            self.fabric,
            output::count(problems, "problem"),
            output::count(warnings, "warning"),
        );
        output::data(self.json, &self, verdict)?;
        Ok(match problems {
            0 => Status::SUCCESS,
            _ => if_problem,
        })
    }
}

impl Extend<Finding> for Report {
    fn extend<I: IntoIterator<Item = Finding>>(&mut self, findings: I) {
        findings.into_iter().for_each(|finding| self.add(finding));
    }
}
