//! The pages under the regions that ringbell allocates.

use std::process::Command;

use ringbell::{Access, Inline, RC};
use ringbell_sim::Profile;

use crate::{Rig, contents};

fn page_and_huge_page() -> (usize, usize) {
    // SAFETY: the call has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    (page, page * page / 8)
}

/// Whether the kernel has been asked for huge pages at `address`.
fn is_advised(address: usize) -> bool {
    let holds = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let number = |text| usize::from_str_radix(text, 16).ok();
        Some((number(start)?..number(end)?).contains(&address))
    };
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = maps.lines().skip_while(|line| holds(line) != Some(true));
    let flags = lines.find(|line| line.starts_with("VmFlags:")).unwrap();
    flags.split(' ').any(|flag| flag == "hg")
}

#[test]
fn a_large_region_lies_on_whole_huge_pages_for_the_cpu_and_for_the_nic() {
    let (rig, (_, huge)) = (Rig::new(Profile::INFINIBAND), page_and_huge_page());
    let kernel_has_them = std::fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap();
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = rig
        .device
        .queue_pair::<RC>()
        .create_sender(&mut cq)
        .unwrap();
    qp.connect(&qp.address()).unwrap();
    for len in [huge, 2 * huge + 1] {
        let region = rig.device.allocate(len, Access::REMOTE_WRITE).unwrap();
        let start = region.as_ptr().addr();
        assert_eq!(start % huge, 0);
        assert_eq!(region.registration().address % huge as u64, 0);
        for offset in [0, len.next_multiple_of(huge) - 1] {
            assert_eq!(is_advised(start + offset), kernel_has_them);
        }
        let last = region.remote().at(len as u64 - 1).unwrap();
        qp.batch()
            .write(Inline(&[7]), last)
            .signal(1)
            .push()
            .unwrap();
        assert_eq!(rig.succeeded(&mut cq), [1]);
        assert_eq!(contents(&region, len - 2), [0, 7]);
    }
    let small = rig.device.allocate(huge - 1, Access::LOCAL_WRITE).unwrap();
    assert!(!is_advised(small.as_ptr().addr()));
}

#[test]
fn with_no_room_to_align_it_a_region_gets_small_pages() {
    // The limit is the whole process's, so the test runs again in one of its own.
    const ALONE: &str = "RINGBELL_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap()]);
        let output = again.env(ALONE, "1").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(text.contains("ok. 1 passed"), "{output:?}");
    }
    let (rig, (page, huge)) = (Rig::new(Profile::INFINIBAND), page_and_huge_page());
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let used = sizes.split(' ').next().unwrap().parse::<usize>().unwrap() * page;
    let most = (used + 2 * huge) as u64;
    let limit = libc::rlimit {
        rlim_cur: most,
        rlim_max: most,
    };
    // SAFETY: the call only reads the limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    let region = rig.device.allocate(huge + 1, Access::LOCAL_WRITE).unwrap();
    assert!(!is_advised(region.as_ptr().addr()));
    assert_eq!(contents(&region, huge), [0]);
}
