//! What carries a GPU's data between hosts.

use crate::{GpuDirectRules, Topology};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// From host memory to host memory.
    Tcp,
    /// The same, by RDMA.
    #[default]
    Rdma,
    /// NICs read and write the GPUs' memory, so nothing is staged in the hosts'.
    GpuDirect,
}

impl Topology {
    pub fn transport(&self) -> Transport {
        self.transport
    }

    pub fn has_gpu_direct(&self) -> bool {
        self.transport == Transport::GpuDirect
    }

    /// The same machines in a job that has this transport.
    #[must_use]
    pub fn over(self, transport: Transport) -> Topology {
        Topology { transport, ..self }
    }

    /// The same machines with the transport that a job under these `rules` would get, given a UCX that has them all.
    #[must_use]
    pub fn over_transport_of(self, rules: GpuDirectRules) -> Topology {
        let has_rdma = self.parameters.rdma && !rules.rdma.is_disabled;
        let transport = match has_rdma {
            _ if self.nodes == 1 || self.parameters.multiprocessors.is_none() => Transport::Rdma,
            false => Transport::Tcp,
            true if self.allows_gpu_direct(rules) => Transport::GpuDirect,
            true => Transport::Rdma,
        };
        self.over(transport)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Host;

    #[test]
    fn a_jobs_description_keeps_its_transport() {
        for transport in [Transport::Tcp, Transport::Rdma, Transport::GpuDirect] {
            let job =
                Host::preset("dgx-h100", 0).unwrap().cluster(Some(2)).unwrap().over(transport);
            let read =
                Host::from_toml(&job.to_toml_with_places().0).unwrap().cluster(None).unwrap();
            assert_eq!(read.over_transport_of(GpuDirectRules::default()).transport(), transport);
        }
    }
}
