//! Which cases are run on which paths.

use super::case::Case;
use super::job::Job;
use super::path::Path;
use super::peers::Peers;
use super::rig::Rig;
use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit, setrlimit};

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
                if path.can_run(&case, &peers) && (case.is_plain() || path.runs_variants()) {
                    jobs.extend(path.version_of(case).map(|case| Job { case, path }));
                }
            }
        }
        Self { jobs, peers }
    }

    /// One for each job, in order.
    pub fn rigs(&self) -> Result<Vec<Rig>> {
        // Each device takes a few descriptors. If the limit stays too low, opening one says so.
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.maximum;
        let _ = setrlimit(Resource::Nofile, limit);
        let rig = |&job: &Job| {
            let endpoint = job.path.open(&job.case, &self.peers);
            let endpoint = endpoint.with_context(|| format!("cannot set up {job}"))?;
            Rig::new(job, endpoint)
        };
        self.jobs.iter().map(rig).collect()
    }
}
