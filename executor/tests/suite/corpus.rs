//! Other people's schedules, from the folder that MSCCL_CORPUS names.

use super::*;
use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::CollectiveKind;

/// The accepted files whose names start with one of `prefixes`.
fn accepted(prefixes: &[&str]) -> Vec<Algorithm> {
    let folder = std::env::var("MSCCL_CORPUS").expect("MSCCL_CORPUS names the corpus");
    let table = std::fs::read_to_string(format!("{folder}/expected.tsv")).unwrap();
    let names = table.lines().filter_map(|row| Some(row.split_once("\tok\t")?.0));
    let read = |name: &str| {
        // These say `custom`, which would leave their results unchecked.
        let rooted = [CollectiveKind::Broadcast, CollectiveKind::Scatter];
        let collective = rooted.into_iter().find(|kind| name.starts_with(&format!("sccl/{kind}_")));
        let options = LoadOptions { collective, ..LoadOptions::default() };
        Algorithm::of(load(&format!("{folder}/{name}"), &options).unwrap().schedule.into())
    };
    names.filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix))).map(read).collect()
}

fn trials(algorithm: &Algorithm, counts: &[usize]) -> Vec<Trial> {
    let placements = algorithm.schedule.proofs().iter().map(|proof| proof.placement());
    let each = |placement| {
        counts.iter().map(move |&count| Trial {
            placement,
            offset: count % 2,
            ..Trial::of(algorithm, count)
        })
    };
    placements.flat_map(each).collect()
}

#[test]
#[ignore = "needs MSCCL_CORPUS"]
fn every_accepted_file_gives_the_right_data_on_the_cpu() {
    let algorithms = accepted(&[""]);
    assert_eq!(algorithms.len(), 65);
    for algorithm in algorithms {
        let trials = trials(&algorithm, &[1, 1009, 4096]);
        for way in Target::Cpu.ways() {
            let rigs = Target::Cpu.rigs(algorithm.ranks(), trials[2].bytes(), Some(way));
            if trials[0].kind() != CollectiveKind::Custom {
                assert_right(&rigs, &trials);
                continue;
            }
            // The one other `custom` file is a reduce to rank 0 that overwrites its input.
            let reduce = msccl_compiler::Collective::Reduce { root: Default::default() };
            let meant = Trial {
                shape: msccl_compiler::Shape { collective: reduce, ..algorithm.shape().clone() },
                ..trials[1].clone()
            };
            let data = msccl_harness::Data::new(&meant, 0);
            let outputs = outputs_of(&rigs, &trials[1], |rank, input| {
                input.copy_from_slice(&data.input(rank))
            });
            let findings = data.check(0, &outputs[0]);
            assert_eq!((findings.checked, findings.wrong), (1009, 0));
        }
    }
}

#[test]
#[ignore = "needs MSCCL_CORPUS"]
fn every_accepted_all_to_all_carries_uneven_shares() {
    let algorithms: Vec<_> = accepted(&[""]).into_iter().filter(Algorithm::is_all_to_all).collect();
    assert!(algorithms.len() >= 10);
    let mut random = fastrand::Rng::with_seed(13);
    for algorithm in algorithms {
        let trial = |_| msccl_harness::ShareTrial {
            algorithm: Some(algorithm.clone()),
            ..uneven::random_trial(&mut random, algorithm.ranks(), 1 << 18)
        };
        uneven::run_trials(Target::Cpu, None, &(0..4).map(trial).collect::<Vec<_>>());
    }
}

#[test]
#[ignore = "needs a GPU and MSCCL_CORPUS"]
fn shipped_files_give_the_bits_of_the_cpu_on_the_gpu() {
    let _alone = gpu::alone();
    let algorithms = accepted(&["rccl/", "bench/"]);
    assert_eq!(algorithms.len(), 24);
    for algorithm in algorithms {
        let trials = trials(&algorithm, &[1, 1009, 1 << 16, 300_007]);
        let (ranks, bytes, protocol) =
            (algorithm.ranks(), trials[3].bytes(), algorithm.schedule.header().protocol);
        let cpu = Target::Cpu.rigs(ranks, bytes, Some((Form::Written, protocol)));
        let expected: Vec<_> =
            trials.iter().map(|trial| outputs_of_fractions(&cpu, trial)).collect();
        for way in [Some((Form::Written, protocol)), Some((Form::Direct, Protocol::Simple)), None] {
            if way.is_some_and(|way| !Target::Gpu.allows(way)) {
                continue;
            }
            let rigs = Target::Gpu.rigs(ranks, bytes, way);
            assert_right(&rigs, &trials);
            for (trial, expected) in trials.iter().zip(&expected) {
                assert!(outputs_of_fractions(&rigs, trial) == *expected, "{trial:?} {way:?}");
            }
        }
    }
}
