//! The schedules and libraries that ship inside the binary.

use msccl_compiler::Sources;
use msccl_dsl::{Algorithm, Signature};
use std::sync::OnceLock;

/// A schedule that every command knows by name.
#[derive(Debug)]
pub struct Builtin {
    pub name: &'static str,
    /// Its text in the schedule language.
    pub source: &'static str,
    signature: OnceLock<Signature>,
}

macro_rules! embed {
    ($($name:ident)*) => {
        [$(Builtin {
            name: stringify!($name),
            source: include_str!(concat!("../builtins/", stringify!($name), ".msccl")),
            signature: OnceLock::new(),
        }),*]
    };
}

static BUILTINS: [Builtin; 33] = embed! {
    allreduce_ring allreduce_tree allreduce_allpairs allreduce_oneshot allreduce_halving_doubling
    allreduce_hierarchical allreduce_rails allreduce_rails_tree
    allgather_ring allgather_direct allgather_doubling allgather_rails
    reducescatter_ring reducescatter_direct reducescatter_doubling reducescatter_rails
    alltoall_direct alltoall_two_step alltoall_three_step alltoall_bruck alltoall_pivot
    alltoall_rails
    broadcast_ring broadcast_tree broadcast_direct broadcast_rails
    reduce_ring reduce_tree reduce_direct reduce_rails
    gather_direct scatter_direct sendrecv_shift
};

/// What `import name` finds.
pub(crate) const LIBRARIES: [(&str, &str); 3] = [
    ("chain", include_str!("../library/chain.msccl")),
    ("hypercube", include_str!("../library/hypercube.msccl")),
    ("trees", include_str!("../library/trees.msccl")),
];

impl Builtin {
    /// Grouped by collective.
    pub fn all() -> &'static [Builtin] {
        &BUILTINS
    }

    pub fn find(name: &str) -> Option<&'static Builtin> {
        BUILTINS.iter().find(|builtin| builtin.name == name)
    }

    /// The built-in whose name `word` most likely misspells.
    pub fn closest(word: &str) -> Option<&'static str> {
        let distances = BUILTINS.iter().map(|it| (strsim::osa_distance(word, it.name), it.name));
        distances.min().filter(|&(distance, _)| distance <= 3).map(|(_, name)| name)
    }

    /// Its collective, description and parameters, as its source states them.
    pub fn signature(&self) -> &Signature {
        self.signature.get_or_init(|| {
            let mut sources = Sources::default();
            let file = sources.add(self.name, self.source);
            let algorithm = Algorithm::parse(&mut sources, file, &crate::source::import);
            algorithm.expect("the tests parse every built-in").signature().clone()
        })
    }
}
