//! What UCX is told where its own variables say nothing.

use crate::Result;
use crate::interface::Interface;

/// Names without `UCX_`, and values.
pub(super) fn defaults() -> Result<Vec<(&'static str, String)>> {
    let mut devices = rdma_ports();
    // Naming the transports keeps out those for GPU memory, which would call the driver.
    let transports = if devices.is_empty() { "tcp" } else { "tcp,ib" };
    devices.push(Interface::chosen()?.name);
    let mut settings = vec![("TLS", transports.to_owned()), ("NET_DEVICES", devices.join(","))];
    settings.retain(|(name, _)| std::env::var_os(format!("UCX_{name}")).is_none());
    Ok(settings)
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
