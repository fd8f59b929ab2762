//! Which path a large call takes between processes.

use crate::*;
use msccl_compiler::Form;
use msccl_executor::Registration;

/// Nothing else that the ranks share is of this size.
const KIB: usize = 3012;
const COUNT: usize = KIB * 1024 / 4;

fn join(me: &Rank) -> Communicator {
    me.join("id", &options(&[("MSCCL_ALGO", "allreduce_allpairs")])).unwrap()
}

/// For each peer's buffer that is mapped here, whether this process has touched it.
fn peers_touched(own: &Buffer) -> Vec<bool> {
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let (mut touched, mut start, mut size) = (Vec::new(), None, 0);
    for line in mappings.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Size:", kib, _] => size = kib.parse::<usize>().unwrap(),
            ["Rss:", kib, _] => {
                let of_peer = start.take().is_some_and(|it| it != own.address());
                touched.extend((of_peer && size == KIB).then_some(kib != "0"));
            }
            [range, "rw-s", ..] => {
                start = u64::from_str_radix(range.split('-').next().unwrap(), 16).ok();
            }
            _ => {}
        }
    }
    touched
}

fn form_of_sum(comm: &Communicator, buffer: &Buffer) -> Form {
    sum(comm, buffer, COUNT).unwrap();
    comm.last_choice().unwrap().form
}

#[test]
fn windows_are_direct_from_the_first_call() {
    on_ranks(3, |me| {
        let (comm, buffer) = (join(&me), cpu().allocate_shared(4 * COUNT).unwrap());
        let _window = comm.register_window(buffer.address(), buffer.len()).unwrap();
        assert_eq!(peers_touched(&buffer), [false; 2]);
        assert_eq!(form_of_sum(&comm, &buffer), Form::Direct);
        assert_eq!(peers_touched(&buffer), [true; 2]);
    });
}

#[test]
fn shared_memory_is_direct_by_the_third_call_and_unmapped_when_freed() {
    on_ranks(3, |me| {
        let (comm, buffer) = (join(&me), cpu().allocate_shared(4 * COUNT).unwrap());
        let forms = [(); 3].map(|()| form_of_sum(&comm, &buffer));
        assert_eq!(forms[2], Form::Direct);
        assert_eq!(peers_touched(&buffer), [true; 2]);

        drop(buffer);
        let plain = cpu().allocate(4 * COUNT).unwrap();
        assert_eq!([(); 2].map(|()| form_of_sum(&comm, &plain)), [Form::Staged; 2]);
        assert!(peers_touched(&plain).is_empty());
    });
}

#[test]
fn one_unregistered_buffer_keeps_all_ranks_on_the_staged_path() {
    on_ranks(3, |me| {
        let (comm, shared) = (join(&me), cpu().allocate_shared(4 * COUNT).unwrap());
        let _window = comm.register_window(shared.address(), shared.len()).unwrap();
        let plain = cpu().allocate(4 * COUNT).unwrap();
        for odd_one in 0..me.ranks {
            sum(&comm, if me.rank == odd_one { &plain } else { &shared }, COUNT).unwrap();
        }
        assert_eq!(peers_touched(&shared), [false; 2]);
        sum(&comm, &shared, COUNT).unwrap();
        assert_eq!(peers_touched(&shared), [true; 2]);
    });
}

#[test]
#[ignore = "needs UCX"]
fn hosts_agree_on_the_direct_form_within_each() {
    on_ranks(4, |me| {
        let host = ["a", "a", "b", "b"][me.rank];
        let mut options = options(&[("MSCCL_ALGO", "allreduce_allpairs"), ("NCCL_HOSTID", host)]);
        options.settings.form = Some(Form::Direct);
        let (comm, shared) =
            (me.join("id", &options).unwrap(), cpu().allocate_shared(4 * COUNT).unwrap());
        let _window = comm.register_window(shared.address(), shared.len()).unwrap();
        let plain = cpu().allocate(4 * COUNT).unwrap();
        for odd_one in 0..me.ranks {
            sum(&comm, if me.rank == odd_one { &plain } else { &shared }, COUNT).unwrap();
        }
        assert!(!peers_touched(&shared).contains(&true));
        assert_eq!(form_of_sum(&comm, &shared), Form::Direct);
        assert_eq!(peers_touched(&shared), [true]);
    });
}

#[test]
fn memory_that_cannot_be_mapped_stays_staged_with_a_warning() {
    on_ranks(2, |me| {
        let log = format!("{}.log", me.rank);
        let variables = [
            ("MSCCL_ALGO", "allreduce_allpairs"),
            ("NCCL_DEBUG", "WARN"),
            ("NCCL_DEBUG_FILE", &log),
        ];
        let comm = me.join("id", &options(&variables)).unwrap();
        let (plain, shared) =
            (cpu().allocate(4 * COUNT).unwrap(), cpu().allocate_shared(64).unwrap());
        let _private = Registration::new(plain.address(), plain.len());
        assert_eq!([(); 3].map(|()| form_of_sum(&comm, &plain)), [Form::Staged; 3]);
        let _too_long = comm.register_window(shared.address(), 65).unwrap();

        let log = std::fs::read_to_string(&log).unwrap();
        let warnings: Vec<_> =
            log.lines().filter_map(|it| it.split("staged path: ").nth(1)).collect();
        let expected = [
            "other processes can map only memory that msccl allocated",
            "it goes past the end of its allocation",
        ];
        assert_eq!(warnings, expected);
    });
}

/// With stages, the staged form of this has more blocks than the direct one.
const STAR: &str = "algorithm star: allreduce {
    ranks 2
    stages 2
    output[1] = input[0] + input[1]
    output[0] = output[1]
}";

#[test]
fn a_fallback_of_more_blocks_than_its_direct_form_runs_whole() {
    on_ranks(2, |me| {
        me.post("star.msccl", STAR.as_bytes());
        let mut options = options(&[("MSCCL_XML_FILES", "star.msccl"), ("MSCCL_ALGO", "star")]);
        (options.settings.form, options.max_blocks) = (Some(Form::Direct), Some(4));
        options.specialise = msccl_executor::internal::Specialise::Never;
        let gpu = emulated::device(32, 8, 16, msccl_kernels::Fp8Flavour::Ocp);
        for (name, device) in [("cpu", cpu()), ("gpu", gpu)] {
            let comm = Communicator::join(&me.id(name), me.rank, 2, &device, &options).unwrap();
            let buffer = device.allocate(4 << 16).unwrap();
            for count in [1, 1024, 1 << 16] {
                sum(&comm, &buffer, count).unwrap();
                let choice = comm.last_choice().unwrap();
                assert_eq!((&*choice.algorithm, choice.form), ("star", Form::Staged));
            }
        }
    });
}
