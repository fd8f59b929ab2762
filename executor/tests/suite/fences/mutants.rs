//! Weakens each release, acquire and fence of the device source in turn. The check must notice.

use super::workloads;
use crate::emulated::shim::Operation;
use crate::ordering::model::{Scope, scope_of};
use crate::ordering::{Call, Machine, Mutant};
use msccl_kernels::{KernelSpec, Routine};

/// These define the primitives.
const PLATFORMS: [&str; 2] = ["cuda.h", "hip.h"];
const PRIMITIVES: [(&str, Operation); 6] = [
    ("load_acquire", Operation::LoadAcquire),
    ("store_release", Operation::StoreRelease),
    ("store_release_device", Operation::StoreReleaseDevice),
    ("fence_system", Operation::FenceSystem),
    ("release_earlier_launches", Operation::ReleaseEarlierLaunches),
    ("await_earlier_launches", Operation::AwaitEarlierLaunches),
];

/// An ordering whose mutants no workload can catch. Delete a needless one in place of listing it.
struct Excuse {
    file: &'static str,
    /// A part of its line, which no other ordering's line in the file has.
    code: &'static str,
    /// What needs the ordering, and why the check cannot see that.
    reason: &'static str,
}

const EXCUSES: &[Excuse] = &[Excuse {
    file: "wait.h",
    code: "fence_system()",
    reason: "It orders the store of a report's cause before the load of `released`, while a host thread \
             stores to that and then loads the cause. All four accesses are strong, so there is no race \
             to find, and the check sees neither of the host's.",
}];

/// Each call of a primitive that orders memory, with its line's text. `source` is as the compiler gets it.
fn orderings(source: &str) -> Vec<(Call, &str)> {
    let mut found = Vec::new();
    let files = source.split("#line 1 \"").filter_map(|it| it.split_once("\"\n"));
    for (file, text) in files.filter(|(file, _)| !PLATFORMS.contains(file)) {
        for (line, code) in (1..).zip(text.lines()) {
            let code = code.split_once("//").map_or(code, |it| it.0);
            for word in code.split(|it: char| !it.is_alphanumeric() && it != '_') {
                let Some(&(_, operation)) = PRIMITIVES.iter().find(|it| it.0 == word) else {
                    continue;
                };
                let call = Call { file: file.to_owned(), line, operation };
                let is_new = found.iter().all(|(other, _)| *other != call);
                assert!(
                    is_new,
                    "{file}:{line} has {word} twice, and a mutant could not tell them apart"
                );
                found.push((call, code));
            }
        }
    }
    found
}

/// The ordering is dropped, or gets the next narrower scope.
fn mutants(call: &Call) -> impl Iterator<Item = Mutant> {
    let narrower = match scope_of(call.operation) {
        Some(Scope::System) => Some(Scope::Device),
        _ => (call.operation == Operation::StoreReleaseDevice).then_some(Scope::Block),
    };
    [None].into_iter().chain(narrower.map(Some)).map(|scope| Mutant { call: call.clone(), scope })
}

/// Gives what is amiss. `is_caught` gives `None` for a mutant that is never reached.
fn judge(
    source: &str,
    excuses: &[Excuse],
    mut is_caught: impl FnMut(Mutant) -> Option<bool>,
) -> Vec<String> {
    let (mut complaints, mut excused) = (Vec::new(), vec![0; excuses.len()]);
    for (call, code) in orderings(source) {
        let place = format!("{:?} at {}:{}", call.operation, call.file, call.line);
        let complain = |mutant: Mutant| match (mutant.scope, is_caught(mutant)) {
            (_, Some(true)) => None,
            (_, None) => Some(format!("no workload reaches {place}")),
            (None, Some(false)) => Some(format!("no workload needs {place}")),
            (Some(scope), Some(false)) => {
                Some(format!("no workload needs more than {scope:?} scope of {place}"))
            }
        };
        let complaint = mutants(&call).find_map(complain);
        match excuses.iter().position(|it| it.file == call.file && code.contains(it.code)) {
            Some(excuse) => excused[excuse] += usize::from(complaint.is_some()),
            None => complaints.extend(complaint),
        }
    }
    for (Excuse { file, code, reason }, count) in excuses.iter().zip(excused).filter(|it| it.1 != 1)
    {
        complaints.push(format!(
            "the excuse for `{code}` in {file} fits {count} uncaught orderings: {reason}"
        ));
    }
    complaints
}

#[test]
fn every_ordering_is_needed_and_none_is_missing() {
    let run = |(seed, workload): (u64, &workloads::Workload)| {
        let machine = Machine::new(32, seed);
        workload.assert_ordered(&machine);
        machine.calls_made()
    };
    let reached: Vec<_> = (0..).zip(workloads::ALL).map(run).collect();

    let (source, mut seeds) = (KernelSpec::general().source(&Routine::ALL), 1000..);
    // An ordering that the scan has missed would have no mutants.
    let listed = orderings(&source);
    for call in reached.iter().flatten().filter(|it| scope_of(it.operation).is_some()) {
        assert!(
            listed.iter().any(|it| it.0 == *call),
            "{call:?} ran, but was not found in the source"
        );
    }
    let complaints = judge(&source, EXCUSES, |mutant| {
        let mut suitable =
            workloads::ALL.iter().zip(&reached).filter(|it| it.1.contains(&mutant.call)).peekable();
        suitable.peek()?;
        Some(suitable.any(|(workload, _)| {
            let machine = Machine::new(32, seeds.next().unwrap()).with_mutant(mutant.clone());
            workload.run(&machine);
            let Mutant { call: Call { file, line, operation }, scope } = &mutant;
            let tell = |fault: &String| {
                println!(
                    "{operation:?} at {file}:{line} with scope {scope:?}, in {}: {fault}",
                    workload.name
                )
            };
            machine.fault().inspect(tell).is_some()
        }))
    });
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}

#[test]
fn survivors_unreached_orderings_and_stale_excuses_are_named() {
    let source = "#line 1 \"cuda.h\"\nvoid fence_system() {}\n\
                  #line 1 \"a.h\"\nstore_release(needed); // fence_system()\nstore_release(too_wide);\n\
                  load_acquire(needless);\nfence_system();\nstore_release_device(for_host);\n";
    let excuse = |code| Excuse { file: "a.h", code, reason: "unseen" };
    let is_caught = |mutant: Mutant| match mutant.call.line {
        1 => Some(true),
        2 => Some(mutant.scope.is_none()),
        4 => None,
        _ => Some(false),
    };
    assert_eq!(
        judge(source, &["for_host", "(needed)", "gone"].map(excuse), is_caught),
        [
            "no workload needs more than Device scope of StoreRelease at a.h:2",
            "no workload needs LoadAcquire at a.h:3",
            "no workload reaches FenceSystem at a.h:4",
            "the excuse for `(needed)` in a.h fits 0 uncaught orderings: unseen",
            "the excuse for `gone` in a.h fits 0 uncaught orderings: unseen",
        ]
    );
}
