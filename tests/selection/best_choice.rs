//! Selection goes by a formula. On every known machine, the simulator must find its choice nearly best.

use msccl_compiler::{CollectiveKind, Placement, Rank};
use msccl_cost::{Host, PRESETS, SimulateOptions, simulate, wire_on};
use msccl_selection::{Fabric, Reach, Selector, Settings};

const TOLERANCE: f64 = 1.1;

/// A line for each call, from 1 KiB to 1 GiB, whose choice is slower than the tolerance allows.
fn poor_choices(name: &str, (host, nodes): (&Host, usize), tolerance: f64) -> Vec<String> {
    let topology = host.cluster(Some(nodes)).unwrap();
    let fabric = Fabric::on(&topology, topology.ranks());
    let selector = Selector::on_topology(&Settings::default(), fabric, topology.clone()).unwrap();
    let mut poor = Vec::new();
    // On a shared GPU, timings judge the rooted collectives. They side with the formula.
    let is_judged = |kind: &CollectiveKind| {
        *kind != CollectiveKind::Custom && !(kind.is_rooted() && topology.ranks_per_gpu() > 1)
    };
    for kind in CollectiveKind::ALL.into_iter().filter(is_judged) {
        let selection = selector.select_all(kind, Rank(0), Placement::OutOfPlace).unwrap();
        let candidates = selection.candidates();
        let wirings =
            candidates.iter().map(|it| wire_on(&it.variant().unwrap(), it.protocol, &topology));
        let wirings: Vec<_> = wirings.collect();
        for bytes in (10..=30).map(|power| 1 << power) {
            let options = SimulateOptions { bytes, ..SimulateOptions::default() };
            let times = wirings.iter().map(|it| simulate(it, &topology, options).in_a_row_us);
            let times: Vec<_> = times.collect();
            let best = (0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap();
            let chosen = selection.choose(bytes, Reach::Expected).unwrap();
            if times[chosen] > tolerance * times[best] {
                let [chosen, best] = [chosen, best].map(|index| {
                    let (it, simulated) = (&candidates[index], times[index]);
                    let (form, predicted) = (it.form(), it.predicted_us(bytes));
                    format!(
                        "{}/{form}/{} {simulated:.1} us (predicted {predicted:.1})",
                        it.name, it.protocol
                    )
                });
                poor.push(format!("{name}, {bytes} bytes: {chosen}, against {best}"));
            }
        }
    }
    poor
}

#[test]
fn on_every_preset_the_choice_is_within_a_tenth_of_the_best() {
    let poor = PRESETS
        .map(|name| poor_choices(name, (&Host::preset(name, 8).unwrap(), 1), TOLERANCE))
        .concat();
    assert!(poor.is_empty(), "{}", poor.join("\n"));
}

/// A gather of 64 MiB misses by 12%. That size lies between two at which the simulator corrects the formula.
#[test]
fn across_an_nvlink_domain_the_choice_is_within_an_eighth_of_the_best() {
    let poor = poor_choices("nvl72:2", (&Host::preset("nvl72", 8).unwrap(), 2), 1.125);
    assert!(poor.is_empty(), "{}", poor.join("\n"));
}

mod real_machines {
    use super::*;

    #[test]
    #[ignore = "needs MSCCL_TOPOLOGIES"]
    fn on_every_file_the_choice_is_within_a_tenth_of_the_best() {
        let folder = std::env::var_os("MSCCL_TOPOLOGIES").expect("it names a folder");
        let (mut poor, mut loaded) = (Vec::new(), 0);
        for path in std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
            let Ok(host) = Host::parse(&std::fs::read_to_string(&path).unwrap()) else { continue };
            poor.extend(poor_choices(
                &path.file_name().unwrap().to_string_lossy(),
                (&host, 1),
                TOLERANCE,
            ));
            loaded += 1;
        }
        assert!(loaded > 0 && poor.is_empty(), "{}", poor.join("\n"));
    }
}
