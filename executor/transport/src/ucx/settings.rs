//! What UCX is told where its own variables say nothing.

use crate::Result;
use crate::interface::Interface;

/// UCX takes a message of one TCP segment with one system call and one copy, so longer bodies are
/// cut to this. RDMA does better with them whole.
pub(super) const LONGEST_TCP_BODY: u64 = 256 << 10;
const HEADER_ROOM: u64 = 4 << 10;

/// How a rank uses InfiniBand or RoCE.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rdma {
    /// Each as `DEVICE:PORT`. With none, TCP carries everything.
    pub ports: Vec<String>,
    pub gid_index: Option<u8>,
    pub traffic_class: Option<u8>,
}

pub(super) struct Settings {
    /// Names without `UCX_`, and values.
    pub values: Vec<(&'static str, String)>,
    pub only_tcp: bool,
}

impl Settings {
    pub fn new(version: (u32, u32), rdma: &Rdma) -> Result<Settings> {
        let given = |name: &str| std::env::var(format!("UCX_{name}")).ok();
        Ok(Self::of(version, rdma, &Interface::chosen()?.name, given))
    }

    fn of(
        version: (u32, u32),
        rdma: &Rdma,
        interface: &str,
        given: impl Fn(&str) -> Option<String>,
    ) -> Settings {
        let mut devices = rdma.ports.clone();
        // Naming the transports keeps out those for GPU memory, which would call the driver.
        let transports =
            given("TLS").unwrap_or(if devices.is_empty() { "tcp" } else { "tcp,ib" }.into());
        let only_tcp = transports == "tcp";
        devices.push(interface.into());
        let mut values = vec![("TLS", transports), ("NET_DEVICES", devices.join(","))];
        // Every body has its place before it is sent, so a handshake would only cost time.
        values.extend(only_tcp.then(|| ("RNDV_THRESH", "inf".into())));
        let for_rdma = |value: Option<u8>| value.filter(|_| !only_tcp).map(|it| it.to_string());
        values.extend(for_rdma(rdma.traffic_class).map(|it| ("IB_TRAFFIC_CLASS", it)));
        values.extend(for_rdma(rdma.gid_index).map(|it| ("IB_GID_INDEX", it)));
        values.push(("TCP_RX_SEG_SIZE", (LONGEST_TCP_BODY + HEADER_ROOM).to_string()));
        values.retain(|(name, _)| given(name).is_none());
        // Older releases take a component's own settings without its prefix.
        for (name, _) in values.iter_mut().filter(|_| version < (1, 17)) {
            *name = match *name {
                "TCP_RX_SEG_SIZE" => "RX_SEG_SIZE",
                "IB_GID_INDEX" => "GID_INDEX",
                other => other,
            };
        }
        Settings { values, only_tcp }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(version: (u32, u32), rdma: &Rdma, given: &[&str]) -> Vec<String> {
        let given = |name: &str| given.contains(&name).then(|| "the user's".to_owned());
        let values = Settings::of(version, rdma, "eth0", given).values.into_iter();
        let values = values.filter(|it| !it.0.contains("SEG_SIZE"));
        values.map(|(name, value)| format!("{name}={value}")).collect()
    }

    #[test]
    fn ucx_is_told_of_the_ports_unless_its_own_variables_say() {
        let ports = vec!["mlx5_2:1".to_owned()];
        let mut rdma = Rdma { ports, gid_index: Some(3), traffic_class: Some(106) };
        assert_eq!(
            values((1, 18), &rdma, &[]),
            ["TLS=tcp,ib", "NET_DEVICES=mlx5_2:1,eth0", "IB_TRAFFIC_CLASS=106", "IB_GID_INDEX=3"]
        );
        let given = ["NET_DEVICES", "IB_TRAFFIC_CLASS"];
        assert_eq!(values((1, 13), &rdma, &given), ["TLS=tcp,ib", "GID_INDEX=3"]);
        rdma.ports.clear();
        assert_eq!(values((1, 18), &rdma, &[]), ["TLS=tcp", "NET_DEVICES=eth0", "RNDV_THRESH=inf"]);
    }
}
