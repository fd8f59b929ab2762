//! The check of memory ordering sees what happens within the stand-in HIP runtime.

use crate::emulated::shim::Operation;
use crate::ordering::Mutant;
use crate::ordering::model::Scope;
use crate::ordering::stand_in::observe;
use crate::*;

#[test]
#[ignore = "needs the stand-in HIP runtime"]
fn a_release_that_stays_within_its_gpu_is_noticed() {
    let _alone = crate::gpu::alone();
    let sum_under = |mutant| {
        let machine = observe(mutant);
        let rigs = Target::StandIn.rigs(2, 1 << 12, Some((Form::Written, Protocol::Simple)));
        assert_right(&rigs, &[Trial::of(&builtin("allreduce_ring", 2), 100)]);
        machine
    };
    let unchanged = sum_under(None);
    unchanged.assert_ordered();
    let mut releases =
        unchanged.calls_made().into_iter().filter(|it| it.operation == Operation::StoreRelease);
    let scope = Some(Scope::Device);
    let fault = releases.find_map(|call| sum_under(Some(Mutant { call, scope })).fault());
    assert!(fault.is_some_and(|it| it.contains("of GPU 0") && it.contains("of GPU 1")));
}
