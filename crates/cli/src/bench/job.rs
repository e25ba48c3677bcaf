//! One case on one path, which gives one cell of the report.

use super::case::Case;
use super::path::Path;
use std::fmt;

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
