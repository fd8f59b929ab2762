//! Checks that every back end must pass. Each runs on the CPU; on the kernel's own source behind the
//! host shim, posing as a 32-lane GPU and as gfx942; and, as an ignored test, on a real GPU.

#![allow(unsafe_code)]

mod blocks;
mod calls;
mod corpus;
mod disagreements;
mod emulated;
mod experts;
mod experts_across_hosts;
mod experts_by_reference;
mod experts_on_slow_pairs;
mod faults;
mod fences;
mod fnuz;
mod gpu;
mod host_memory;
mod hosts;
mod namespaces;
mod numbers;
mod order;
mod ordering;
mod paths;
mod recording;
mod schedules;
mod short;
mod sums;
mod timeline;
mod traces;
mod uneven;
mod unloading;

use msccl_compiler::{Form, Protocol};
use msccl_devices::DeviceInternals;
use msccl_executor::{Algorithm, Backend, Communicator, Device, Options};
use msccl_harness::{Findings, Rig, Trial, on_each, rigs};
use msccl_kernels::Fp8Flavour::{Fnuz, Ocp};
use msccl_wiring::Path;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    Cpu,
    Lanes32,
    Lanes64,
    /// A real back end, over the several GPUs of `tests/cuda_driver` or of `tests/hip_runtime`.
    StandIn,
    Gpu,
}

/// Makes a test of `check` for each target named. What runs on `lanes32` also runs on `stand_in`.
macro_rules! on_targets {
    ($check:ident: $($target:ident),*) => {
        mod $check {
            $(crate::on_targets!(@ $check $target);)*
        }
    };
    (@ $check:ident gpu) => {
        #[test]
        #[ignore = "needs a GPU"]
        fn gpu() {
            let _alone = crate::gpu::alone();
            super::$check(crate::Target::Gpu);
        }
    };
    (@ $check:ident hosts) => {
        mod hosts {
            crate::on_targets!(@ hosts $check cpu Cpu "needs UCX");
            crate::on_targets!(@ hosts $check lanes32 Lanes32 "needs UCX");
            crate::on_targets!(@ hosts $check device Gpu "needs UCX and a GPU");
        }
    };
    (@ hosts $check:ident $name:ident $target:ident $reason:literal) => {
        #[test]
        #[ignore = $reason]
        fn $name() {
            use crate::{Target, gpu, hosts};
            let _alone = (Target::$target == Target::Gpu).then(gpu::alone);
            hosts::POSING.set(true);
            super::super::$check(Target::$target);
        }
    };
    (@ $check:ident cpu) => { crate::on_targets!(@ $check cpu Cpu); };
    (@ $check:ident stand_in) => {
        #[test]
        #[ignore = "needs the stand-in for CUDA or for HIP"]
        fn stand_in() {
            let _alone = crate::gpu::alone();
            crate::ordering::stand_in::checked(|| super::$check(crate::Target::StandIn));
        }
    };
    (@ $check:ident lanes32) => {
        crate::on_targets!(@ $check lanes32 Lanes32);
        crate::on_targets!(@ $check stand_in);
    };
    (@ $check:ident lanes64) => { crate::on_targets!(@ $check lanes64 Lanes64); };
    (@ $check:ident $name:ident $target:ident) => {
        #[test]
        fn $name() {
            super::$check(crate::Target::$target);
        }
    };
}
use on_targets;

/// A form and a protocol.
type Way = (Form, Protocol);

impl Target {
    /// Ranks are dealt to the GPUs in turn.
    fn devices(self, ranks: usize) -> Vec<Device> {
        static NARROW: LazyLock<Device> = LazyLock::new(|| emulated::device(32, 8, 16, Ocp));
        static WIDE: LazyLock<Device> = LazyLock::new(|| emulated::device(64, 4, 16, Fnuz));
        let device = |rank| match self {
            Target::Cpu => Device::open(Backend::Cpu, 0).unwrap(),
            Target::Lanes32 => NARROW.clone(),
            Target::Lanes64 => WIDE.clone(),
            Target::StandIn | Target::Gpu => {
                let backend = Backend::detect();
                assert_ne!(backend, Backend::Cpu, "there is no GPU");
                Device::open(backend, rank % backend.device_count().unwrap()).unwrap()
            }
        };
        (0..ranks).map(device).collect()
    }

    fn is_emulated(self) -> bool {
        matches!(self, Target::Lanes32 | Target::Lanes64 | Target::StandIn)
    }

    /// The CPU runs every protocol alike.
    fn ways(self) -> Vec<Way> {
        let protocols = if self == Target::Cpu { &[Protocol::Simple][..] } else { &Protocol::ALL };
        let two_sided = [Form::Written, Form::Staged]
            .into_iter()
            .flat_map(|form| protocols.iter().map(move |&it| (form, it)));
        two_sided.chain([(Form::Direct, Protocol::Simple)]).filter(|&it| self.allows(it)).collect()
    }

    /// LL128 and the direct form need two ranks whose path allows them. Every test has ranks 0 and 1.
    fn allows(self, (form, protocol): Way) -> bool {
        static FIRST_PATHS: [OnceLock<Path>; 5] = [const { OnceLock::new() }; 5];
        let find =
            || Communicator::local(&self.devices(2), &self.options(None)).unwrap()[0].path_to(1);
        let path = *FIRST_PATHS[self as usize].get_or_init(find);
        (path.is_direct() || form != Form::Direct) && path.protocol(protocol) == protocol
    }

    /// A GPU's tests obey the variables that force other paths.
    fn options(self, way: Option<Way>) -> Options {
        let obeys = |name: &str| self == Target::Gpu && name.starts_with("NCCL_P2P_");
        self.options_under(|name| std::env::var(name).ok().filter(|_| obeys(name)), way)
    }

    fn options_under(self, var: impl Fn(&str) -> Option<String>, way: Option<Way>) -> Options {
        let mut options = Options::from_vars(var).unwrap();
        options.timeout = Duration::from_secs(if self == Target::Gpu { 10 } else { 120 });
        (options.settings.form, options.settings.protocol) = way.unzip();
        options.specialise = msccl_executor::internal::Specialise::BeforeUse;
        // Few blocks keep the fibres few.
        options.usual_blocks = self.is_emulated().then_some(3);
        options.cuts_as_for_rdma = self.is_emulated();
        options
    }

    fn rigs_with(self, ranks: usize, bytes: usize, options: &Options) -> Vec<Rig> {
        let comms = if hosts::POSING.get() {
            hosts::join(self, &("a".repeat(ranks / 2) + &"b".repeat(ranks.div_ceil(2))), options)
        } else {
            Communicator::local(&self.devices(ranks), options)
        };
        rigs(comms.unwrap(), bytes, false).unwrap()
    }

    fn rigs(self, ranks: usize, bytes: usize, way: Option<Way>) -> Vec<Rig> {
        self.rigs_with(ranks, bytes, &self.options(way))
    }
}

fn changed<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

fn builtin(name: &str, ranks: usize) -> Algorithm {
    Algorithm::load(name, Some(ranks)).unwrap()
}

fn from_text(extension: &str, text: &str) -> Algorithm {
    let file = tempfile::Builder::new().suffix(extension).tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    Algorithm::load(file.path().to_str().unwrap(), None).unwrap()
}

/// Runs the trials one after the other, with no barrier between them, and checks every element.
fn assert_right(rigs: &[Rig], trials: &[Trial]) {
    let run = |rig: &Rig| {
        let checked = |(salt, trial)| {
            let findings = rig.run_checked(trial, salt);
            findings
                .map(|it| (it, rig.comm.last_choice()))
                .map_err(|it| msccl_executor::Error::usage(format!("{trial:?}: {it}")))
        };
        (0..).zip(trials).map(checked).collect::<msccl_executor::Result<Vec<_>>>()
    };
    let by_rank = on_each(rigs, run).unwrap();
    for (index, trial) in trials.iter().enumerate() {
        let mut all = Findings::default();
        by_rank.iter().for_each(|rank| all.add(rank[index].0.clone()));
        assert_eq!(
            all.first, None,
            "{} wrong in {trial:?} by {:?}",
            all.wrong, by_rank[0][index].1
        );
        assert!(all.checked > 0 || trial.count == 0, "nothing was checked in {trial:?}");
    }
}

/// Every rank's output for inputs of random bits, NaNs and all.
fn outputs_of_noise(rigs: &[Rig], trial: &Trial) -> Vec<Vec<u8>> {
    outputs_of(rigs, trial, |rank, input| fastrand::Rng::with_seed(rank as u64).fill(input))
}

fn outputs_of(rigs: &[Rig], trial: &Trial, fill: impl Fn(usize, &mut [u8]) + Sync) -> Vec<Vec<u8>> {
    let run = |rig: &Rig| {
        let mut input = vec![0; trial.lengths(rig.comm.rank()).0 * trial.dtype.size()];
        fill(rig.comm.rank(), &mut input);
        rig.run(trial, &input)
    };
    on_each(rigs, run).unwrap_or_else(|error| panic!("{trial:?}: {error}"))
}

/// Floats of like size, whose sum depends on its order.
fn outputs_of_fractions(rigs: &[Rig], trial: &Trial) -> Vec<Vec<u8>> {
    outputs_of(rigs, trial, |rank, input| {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        input
            .chunks_mut(4)
            .for_each(|it| it.copy_from_slice(&(random.f32() * 3.0 - 1.0).to_ne_bytes()));
    })
}
