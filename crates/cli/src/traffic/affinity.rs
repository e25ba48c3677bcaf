//! Which CPUs a side runs on. Its buffers then come from their NUMA node, by first touch.

use anyhow::{Context, Result, ensure};
use ringbell::verbs::internal::{Place, sysfs};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(clap::Args)]
#[command(next_help_heading = "Hardware")]
pub struct Placement {
    /// Run on these CPUs, such as 0-3,8
    #[arg(long = "pin_cores", value_name = "LIST", value_parser = cpus)]
    cores: Option<CpuSet>,

    /// Run on this node's CPUs [default: the NIC's node, unless taskset has chosen others]
    #[arg(long = "numa_node", value_name = "N", conflicts_with = "cores")]
    node: Option<u32>,

    /// Run on any CPU
    #[arg(long = "disable_numa", conflicts_with = "node")]
    anywhere: bool,
}

fn cpus(list: &str) -> Result<CpuSet> {
    let mut set = CpuSet::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] = [first, last].map(|it| it.trim().parse::<usize>());
        let (first, last) = (first.ok().zip(last.ok())).context("write it as 0-3,8")?;
        ensure!(first <= last, "`{range}` runs backwards");
        ensure!(last < CpuSet::MAX_CPU, "there is no CPU {last}");
        (first..=last).for_each(|cpu| set.set(cpu));
    }
    Ok(set)
}

fn cpus_of(node: u32) -> Option<CpuSet> {
    let list = sysfs::read(sysfs::at(format!("devices/system/node/node{node}/cpulist")));
    cpus(&list?).ok()
}

fn in_both(one: CpuSet, other: CpuSet) -> CpuSet {
    let mut both = CpuSet::new();
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| one.is_set(cpu) && other.is_set(cpu));
    cpus.for_each(|cpu| both.set(cpu));
    both
}

impl Placement {
    /// Moves this thread, and so those that it starts.
    pub fn apply(&self, device: &str) -> Result<()> {
        let chosen = match (self.cores, self.node) {
            (Some(cores), _) => Some(cores),
            (_, Some(node)) => {
                Some(cpus_of(node).with_context(|| format!("NUMA node {node} has no CPUs"))?)
            }
            _ if self.anywhere => None,
            _ => {
                let allowed = sched_getaffinity(None)?;
                let near = Place::of_device(device).and_then(|place| cpus_of(place.numa_node?));
                (near.map(|near| in_both(near, allowed))).filter(|both| both.count() != 0)
            }
        };
        (chosen.map_or(Ok(()), |cpus| sched_setaffinity(None, &cpus)))
            .context("this process may use none of the CPUs of --pin_cores or --numa_node")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_cpus_and_ranges() {
        let set = in_both(cpus("0-2, 8,12-13").unwrap(), cpus("1-12").unwrap());
        let members: Vec<_> = (0..64).filter(|cpu| set.is_set(*cpu)).collect();
        assert_eq!(members, [1, 2, 8, 12]);
        for list in ["", "3-1", "1,", "a", "0-99999"] {
            assert!(cpus(list).is_err(), "{list}");
        }
    }
}
