//! When NICs may read and write a GPU's memory, as NCCL's variables set it.

use crate::rdma::number_in;
use crate::{Kind, LinkId, PartId, PathKind, PeerLevel, RdmaRules, Topology};

/// What the variables allow of GPUDirect RDMA. The default is NCCL's: the NIC and the GPU must be
/// behind one CPU port, since a CPU that passes their traffic on is slow at it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuDirectRules {
    level: PeerLevel,
    /// The setting that rules it out at any distance.
    veto: Option<&'static str>,
    /// The rules for the ports themselves, which hold without GPUDirect too.
    pub rdma: RdmaRules,
}

impl GpuDirectRules {
    /// A value that NCCL would pass over adds to the `warnings`.
    pub fn from_vars(var: impl Fn(&str) -> Option<String>, warnings: &mut Vec<String>) -> Self {
        let level = PeerLevel::named_by("NCCL_NET_GDR_LEVEL", &var);
        let level = level.map_err(|problem| warnings.push(problem)).ok().flatten();
        let rdma = RdmaRules::from_vars(&var, warnings);
        let mut number = |name| number_in(name, &var, warnings);
        let vetoes = [
            (level == Some(PeerLevel::Never), "NCCL_NET_GDR_LEVEL is LOC"),
            // Puts read one GPU's memory and write another's, so they cannot serve for one end alone.
            (number("NCCL_NET_GDR_READ") == Some(0), "NCCL_NET_GDR_READ is 0"),
            (
                number("NCCL_NET_FORCE_FLUSH").is_some_and(|it| it != 0),
                "NCCL_NET_FORCE_FLUSH asks for a flush, which msccl does not make",
            ),
            (rdma.is_disabled, "NCCL_IB_DISABLE is set"),
        ];
        GpuDirectRules {
            level: level.unwrap_or_default(),
            veto: vetoes.into_iter().find(|it| it.0).map(|it| it.1),
            rdma,
        }
    }

    /// Why a GPU may not use it, if its farthest NIC is at this `distance`. One that is not known may be any.
    pub fn obstacle(self, distance: Option<PathKind>) -> Option<String> {
        let is_near = self.level.admits(distance.unwrap_or(PathKind::Sys));
        let far = |kind: PathKind| {
            let (name, meaning) = kind.name_and_meaning();
            format!("the GPU reaches a NIC {meaning}, which needs NCCL_NET_GDR_LEVEL={name}")
        };
        let unknown =
            "the way from the GPU to its NIC is not known, which needs NCCL_NET_GDR_LEVEL=SYS";
        let too_far = || (!is_near).then(|| distance.map_or(unknown.into(), far));
        self.veto.map(String::from).or_else(too_far)
    }
}

impl Topology {
    /// The way from a GPU to the farthest of some NICs of its host. `None` if there is none to one of them.
    pub fn distance_to_nics(
        &self,
        gpu: PartId,
        nics: impl IntoIterator<Item = PartId>,
    ) -> Option<PathKind> {
        let routes = self.routes_from(gpu);
        let kinds =
            nics.into_iter().map(|nic| Some(self.kind_of_way_to_nic(&routes.within_host(nic)?)));
        kinds.collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// No GPU passes a NIC's accesses on to another, so they take a longer way than such a route shows.
    fn kind_of_way_to_nic(&self, route: &[LinkId]) -> PathKind {
        let passes_gpu =
            route.iter().skip(1).any(|&it| self.graph[self.ends(it).0].kind == Kind::Gpu);
        if passes_gpu { PathKind::Sys } else { self.path(route).kind }
    }

    /// All GPUs must allow it.
    pub(crate) fn allows_gpu_direct(&self, rules: GpuDirectRules) -> bool {
        let is_nic = |it: &PartId| self.graph[*it].kind == Kind::Nic;
        let nics: Vec<_> = self.graph.node_indices().filter(is_nic).collect();
        let allows = |&gpu: &PartId| {
            // Data then arrives on its sender's rail, and so by any NIC of the host.
            let distance = if rules.rdma.has_separate_rails {
                let is_on_host = |it: &PartId| self.graph[*it].node == self.graph[gpu].node;
                self.distance_to_nics(gpu, nics.iter().copied().filter(is_on_host))
            } else {
                self.uplink(gpu).split_last().map(|(_, to_nic)| self.kind_of_way_to_nic(to_nic))
            };
            rules.obstacle(distance).is_none()
        };
        self.parameters.gpu_direct && self.gpus.iter().all(allows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Host;

    fn rules(variables: &[(&str, &str)]) -> (GpuDirectRules, Vec<String>) {
        let var = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        let mut warnings = Vec::new();
        (GpuDirectRules::from_vars(var, &mut warnings), warnings)
    }

    #[test]
    fn the_level_is_the_farthest_that_a_nic_may_be() {
        let distances = [Some(PathKind::Pxb), Some(PathKind::Phb), None];
        for (level, expected) in [
            ("", [true, false, false]),
            ("PIX", [false; 3]),
            ("3", [true, true, false]),
            ("sys", [true; 3]),
            ("FAR", [true, false, false]),
        ] {
            let (rules, warnings) = rules(&[("NCCL_NET_GDR_LEVEL", level)]);
            assert_eq!(distances.map(|it| rules.obstacle(it).is_none()), expected, "{level}");
            assert_eq!(warnings.len(), usize::from(level == "FAR"));
        }
    }

    #[test]
    fn a_machine_has_it_only_if_its_gpus_and_the_variables_allow_it() {
        let has_it = |preset: &str, variables: &[(&str, &str)]| {
            let topology = Host::preset(preset, 0).unwrap().cluster(Some(2)).unwrap();
            topology.over_transport_of(rules(variables).0).has_gpu_direct()
        };
        let presets = ["dgx-h100", "dgx-b200", "dgx-a100", "mi300x", "nvl72"];
        assert_eq!(presets.map(|it| has_it(it, &[])), [true, true, false, false, false]);
        for variable in [
            ("NCCL_NET_GDR_LEVEL", "0"),
            ("NCCL_NET_GDR_READ", "0"),
            ("NCCL_NET_FORCE_FLUSH", "1"),
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_CROSS_NIC", "0"),
        ] {
            assert!(!has_it("dgx-h100", &[variable]), "{variable:?}");
        }
    }
}
