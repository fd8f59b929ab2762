//! What UCX is told where its own variables say nothing.

use crate::Result;
use crate::interface::Interface;

/// UCX takes a message of one TCP segment with one system call and one copy, so longer bodies are
/// cut to this. RDMA does better with them whole.
pub(super) const LONGEST_TCP_BODY: u64 = 256 << 10;
const HEADER_ROOM: u64 = 4 << 10;

pub(super) struct Settings {
    /// Names without `UCX_`, and values.
    pub values: Vec<(&'static str, String)>,
    pub only_tcp: bool,
}

impl Settings {
    pub fn new(version: (u32, u32)) -> Result<Settings> {
        let given = |name: &str| std::env::var(format!("UCX_{name}")).ok();
        let mut devices = rdma_ports();
        // Naming the transports keeps out those for GPU memory, which would call the driver.
        let transports =
            given("TLS").unwrap_or(if devices.is_empty() { "tcp" } else { "tcp,ib" }.into());
        let only_tcp = transports == "tcp";
        devices.push(Interface::chosen()?.name);
        let mut values = vec![("TLS", transports), ("NET_DEVICES", devices.join(","))];
        // Every body has its place before it is sent, so a handshake would only cost time.
        values.extend(only_tcp.then(|| ("RNDV_THRESH", "inf".into())));
        values.retain(|(name, _)| given(name).is_none());
        if given("TCP_RX_SEG_SIZE").is_none() {
            let name = if version < (1, 17) { "RX_SEG_SIZE" } else { "TCP_RX_SEG_SIZE" };
            values.push((name, (LONGEST_TCP_BODY + HEADER_ROOM).to_string()));
        }
        Ok(Settings { values, only_tcp })
    }
}

/// The active InfiniBand and RoCE ports, as UCX names them.
fn rdma_ports() -> Vec<String> {
    let list = |folder| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut ports = Vec::new();
    for device in list("/sys/class/infiniband".into()) {
        for port in list(device.path().join("ports")) {
            let state = std::fs::read_to_string(port.path().join("state"));
            if state.is_ok_and(|it| it.contains("ACTIVE")) {
                let (device, port) = (device.file_name(), port.file_name());
                ports.push(format!("{}:{}", device.display(), port.display()));
            }
        }
    }
    ports
}
