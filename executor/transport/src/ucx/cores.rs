//! The cores that are near a network device. Its queues and interrupts are theirs, so a thread that polls it from
//! another socket pays for each poll and each byte with a trip between the sockets.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Keeps the calling thread to those of its cores that are near `device`, which is named as UCX names it. As in
/// NCCL, a thread that has none of them stays where the launcher has put it.
pub(super) fn move_near(device: &str) {
    let folder = match device.split_once(':') {
        Some((adapter, _)) => format!("infiniband/{adapter}"),
        None => format!("net/{device}"),
    };
    // A virtual interface has no such file.
    let list = std::fs::read_to_string(format!("/sys/class/{folder}/device/local_cpulist"));
    let (Ok(list), Ok(allowed)) = (list, sched_getaffinity(None)) else { return };
    let mut near = CpuSet::new();
    cores(&list)
        .filter(|&it| it < CpuSet::MAX_CPU && allowed.is_set(it))
        .for_each(|it| near.set(it));
    // The kernel refuses an empty set.
    let _ = sched_setaffinity(None, &near);
}

/// `list` is like `0-23,48-71`.
fn cores(list: &str) -> impl Iterator<Item = usize> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten()
}

#[test]
fn a_list_has_ranges_and_single_cores() {
    assert_eq!(cores("0-2,7,9-10\n").collect::<Vec<_>>(), [0, 1, 2, 7, 9, 10]);
}
