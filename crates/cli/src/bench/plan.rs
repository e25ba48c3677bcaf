//! Which cases are run on which paths.

use super::case::Case;
use super::path::Path;
use super::peers::Peers;
use super::rig::Rig;
use anyhow::{Context, Result};
use std::fmt;

/// One cell of the report.
#[derive(Clone, Copy)]
pub struct Job {
    pub case: Case,
    pub path: Path,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.case, self.path.name())
    }
}

pub struct Plan {
    /// The jobs of one case are neighbours.
    pub jobs: Vec<Job>,
    pub peers: Peers,
}

impl Plan {
    /// The paths of a missing peer are left out.
    pub fn new(cases: &[Case], paths: &[Path], peers: Peers) -> Self {
        let mut jobs = Vec::new();
        for &case in cases {
            for &path in paths {
                if peers.serve(path) && (case.is_plain() || path.runs_variants()) {
                    jobs.extend(path.version_of(case).map(|case| Job { case, path }));
                }
            }
        }
        Self { jobs, peers }
    }

    pub fn rig(&self, job: Job) -> Result<Rig> {
        let endpoint = job.path.open(&job.case, &self.peers);
        Rig::new(
            job,
            endpoint.with_context(|| format!("cannot set up {job}"))?,
        )
    }
}
