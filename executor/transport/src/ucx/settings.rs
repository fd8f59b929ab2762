//! A rank's rails, and what UCX is told for each.
//!
//! UCX reads its `UCX_*` variables for every library in the process, and jobs set them for MPI. So each
//! setting that decides where data goes is overridden here, and users change ours by `MSCCL_UCX_*`.

use super::MemoryType;
use super::api::{Api, ContextParams, Handle, VERSION};
use crate::interface::Interface;
use crate::{Error, ErrorKind, Result};
use msccl_base::variables;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::net::IpAddr;
use std::ptr::null;
use std::slice::from_ref;

const PREFIX: &str = "MSCCL_UCX_";
/// UCX refuses these if it lacks its verbs module. TCP then carries the data, which has a warning of its own.
const VERBS_SETTINGS: [&str; 3] = ["IB_TRAFFIC_CLASS", "IB_GID_INDEX", "UD_TIMEOUT"];

/// UCX takes a message of one TCP segment with one system call and one copy, so longer bodies are
/// cut to this. RDMA does better with them whole.
const LONGEST_TCP_BODY: u64 = 256 << 10;
/// A shorter body fits UCX's own buffer for a message, together with our header.
const LEAST_UNCOPIED_TCP_BODY: u64 = 4 << 10;
const HEADER_ROOM: u64 = 4 << 10;
/// The proxy polls each rail with a system call, and some clouds' hosts have 32 interfaces of one prefix.
const MOST_TCP_RAILS: usize = 8;
/// The first release that can be told not to emulate puts.
const GPU_PUTS_VERSION: (u32, u32) = (1, 21);
/// Where UCX has no direct way, it would copy to and from the GPU on the proxy's thread. Such a copy may wait for the
/// very kernel that waits for its bytes. So these are off whatever the variables say, and the put then fails. Each
/// comes with the first release that has it.
const EMULATIONS: [(&str, (u32, u32)); 2] =
    [("PROTO_EMULATION_ENABLE", GPU_PUTS_VERSION), ("RMA_PPLN_ENABLE", (1, 22))];
/// It writes the GPU memory of another process on the same machine, which lets posed hosts try puts without a NIC.
const LOCAL_TRANSPORT: &str = "cuda_ipc";

/// The network devices that a rank is to use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Devices {
    /// The ports of InfiniBand or RoCE on which it sends, each as `DEVICE:PORT`. With none, TCP carries everything.
    pub rdma_ports: Vec<String>,
    /// If a port reaches only its like on other hosts: all of this host's ports, in the same order on every host.
    pub rdma_rails: Vec<String>,
    pub gid_index: Option<u8>,
    pub traffic_class: Option<u8>,
    /// The address from which start-up has reached other hosts.
    pub own_address: Option<IpAddr>,
}

impl Devices {
    /// Whether any of the rank's transports might write a GPU's memory.
    pub fn may_reach_gpus(&self) -> bool {
        let has_rdma =
            !self.rdma_ports.is_empty() && given_transports().is_none_or(|it| it != "tcp");
        has_rdma || self.lets_peers_map_memory()
    }

    /// Whether other processes of this machine may map the memory that the rank registers. UCX never unmaps it.
    pub fn lets_peers_map_memory(&self) -> bool {
        given_transports().is_some_and(|it| has_local_transport(&it))
    }
}

impl MemoryType {
    /// Fails if the installed UCX is too old to put to such memory safely.
    pub fn check_ucx(self) -> Result<()> {
        self.check_version(Api::get()?.version())
    }

    fn check_version(self, version: (u32, u32)) -> Result<()> {
        if self == MemoryType::Host || version >= GPU_PUTS_VERSION {
            return Ok(());
        }
        let (major, minor) = version;
        Err(Error::new(ErrorKind::System, format!("UCX is of version {major}.{minor}")))
    }
}

fn given_transports() -> Option<String> {
    variables::get(&format!("{PREFIX}TLS"))
}

/// A list that starts with `^` rules its transports out.
fn has_local_transport(transports: &str) -> bool {
    !transports.starts_with('^') && transports.contains(LOCAL_TRANSPORT)
}

/// Names without `UCX_`, and values.
type Values = BTreeMap<String, String>;

/// Those of one rail's worker.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Settings {
    pub values: Values,
    /// A longer body is better sent as several.
    pub longest_body: u64,
    /// The type of the memory that it registers, if any.
    pub puts: Option<MemoryType>,
}

impl Settings {
    /// Also gives the indexes of the rails on which the rank sends. There is at least one.
    pub fn of_rails(
        version: (u32, u32),
        devices: &Devices,
        puts: Option<MemoryType>,
    ) -> Result<(Vec<Settings>, Vec<usize>)> {
        puts.map_or(Ok(()), |it| it.check_version(version))?;
        let own = |name: String| Some((name.strip_prefix(PREFIX)?.into(), variables::get(&name)?));
        let given = variables::all().into_keys().filter_map(own).collect();
        Ok(rails(version, (devices, puts), &Interface::chosen(devices.own_address)?, given))
    }

    pub fn has_local_transport(&self) -> bool {
        self.puts.is_some() && has_local_transport(&self.values["TLS"])
    }

    pub fn first_device(&self) -> &str {
        self.values["NET_DEVICES"].split(',').next().unwrap_or_default()
    }

    pub fn open_context(&self, api: &Api) -> Result<Handle> {
        let puts = self.puts.map_or(0, |_| ContextParams::FEATURE_PUTS);
        let params = ContextParams {
            mask: ContextParams::FEATURES,
            features: ContextParams::FEATURE_MESSAGES | ContextParams::FEATURE_WAKEUP | puts,
            ..ContextParams::default()
        };
        let (mut config, mut context) = (0, 0);
        // SAFETY: the strings are C strings, and the configuration is released after its last use.
        unsafe {
            api.check((api.ucp_config_read)(null(), null(), &mut config), "read its variables")?;
            let set = |(name, value): (&String, &String)| {
                let text = |text: &str| CString::new(text).map_err(Error::usage);
                let status =
                    (api.ucp_config_modify)(config, text(name)?.as_ptr(), text(value)?.as_ptr());
                let is_optional = VERBS_SETTINGS.contains(&name.as_str());
                if is_optional {
                    Ok(())
                } else {
                    api.check(status, format_args!("take {name}={value}"))
                }
            };
            let opened = self.values.iter().try_for_each(set).and_then(|()| {
                let status =
                    (api.ucp_init_version)(VERSION.0, VERSION.1, &params, config, &mut context);
                api.check(status, "start (see NCCL_SOCKET_IFNAME)")
            });
            (api.ucp_config_release)(config);
            opened.map(|()| context)
        }
    }
}

fn rails(
    version: (u32, u32),
    (devices, puts): (&Devices, Option<MemoryType>),
    interfaces: &[Interface],
    mut values: Values,
) -> (Vec<Settings>, Vec<usize>) {
    let Devices { rdma_ports, rdma_rails, .. } = devices;
    let mut set = |name: &str, value: &dyn ToString| {
        values.entry(name.into()).or_insert_with(|| value.to_string()).clone()
    };
    // Naming the transports keeps out those for GPU memory, which would call the driver.
    let only_tcp = set("TLS", if rdma_ports.is_empty() { &"tcp" } else { &"tcp,ib" }) == "tcp";
    // Every body has its place before it is sent, so over TCP a handshake would only cost time.
    set("RNDV_THRESH", if only_tcp { &"inf" } else { &"auto" });
    set("TCP_AF_PRIO", if interfaces[0].address.is_ipv4() { &"inet" } else { &"inet6" });
    set("TCP_RX_SEG_SIZE", &(LONGEST_TCP_BODY + HEADER_ROOM));
    if only_tcp {
        // Left to itself, UCX 1.22 copies every body into fragments of 8 KiB, with a system call for each.
        set("ZCOPY_THRESH", &LEAST_UNCOPIED_TCP_BODY);
    } else {
        devices.traffic_class.iter().for_each(|it| _ = set("IB_TRAFFIC_CLASS", it));
        devices.gid_index.iter().for_each(|it| _ = set("IB_GID_INDEX", it));
        // UCX 1.13 must not give up by itself on a connection that it is making, since it aborts when it closes one.
        // The proxy has a limit of its own.
        set("UD_TIMEOUT", &"2600000s");
    }
    if puts == Some(MemoryType::Cuda) {
        // UCX's record of which addresses are a GPU's is wrong where it cannot load its hooks into the CUDA runtime.
        set("MEMTYPE_CACHE", &"n");
        if has_local_transport(&set("TLS", &"")) {
            // Without NVLink, UCX would pass this transport over.
            set("CUDA_IPC_ENABLE_GET_ZCOPY", &"on");
        }
        let emulations = EMULATIONS.iter().filter(|it| version >= it.1);
        values.extend(emulations.map(|it| (it.0.into(), "n".into())));
        // UCX recognises and registers a GPU's memory through this one.
        values
            .entry("TLS".into())
            .and_modify(|it| it.extend((!it.starts_with('^')).then_some(",cuda_copy")));
    }

    // For each rail, its devices and whether the rank sends on it.
    let beside_tcp = |ports: &[String]| [ports, from_ref(&interfaces[0].name)].concat().join(",");
    let rails: Vec<_> = match values.remove("NET_DEVICES") {
        Some(given) => vec![(given, true)],
        None if only_tcp => {
            let mut named: Vec<_> = interfaces.iter().map(|it| (it.name.clone(), true)).collect();
            named.truncate(MOST_TCP_RAILS);
            // Hosts may list their interfaces in different orders.
            named.sort();
            named
        }
        // UCX would give all puts to one port, and might send a flag through another NIC than its data.
        None if rdma_rails.is_empty() && puts.is_some() && !rdma_ports.is_empty() => {
            rdma_ports.iter().map(|it| (beside_tcp(from_ref(it)), true)).collect()
        }
        None if rdma_rails.is_empty() => vec![(beside_tcp(rdma_ports), true)],
        None => rdma_rails
            .iter()
            .map(|it| (beside_tcp(from_ref(it)), rdma_ports.contains(it)))
            .collect(),
    };
    let settings = |(names, _): &(String, bool)| {
        let values =
            values.iter().map(|(name, value)| (spelt(version, name).into(), value.clone()));
        Settings {
            values: values.chain([("NET_DEVICES".into(), names.clone())]).collect(),
            longest_body: if only_tcp { LONGEST_TCP_BODY } else { u64::MAX },
            puts,
        }
    };
    (rails.iter().map(settings).collect(), (0..rails.len()).filter(|&it| rails[it].1).collect())
}

/// Older releases take a component's own settings without its prefix.
fn spelt(version: (u32, u32), name: &str) -> &str {
    match name {
        _ if version >= (1, 17) => name,
        "IB_GID_INDEX" => "GID_INDEX",
        _ => name.strip_prefix("TCP_").unwrap_or(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rails_of(
        version: (u32, u32),
        devices: &Devices,
        given: &[(&str, &str)],
    ) -> (Vec<Settings>, Vec<usize>) {
        let interface =
            |name: &str| Interface { name: name.into(), address: [192, 0, 2, 1].into() };
        let given = given.iter().map(|it| (it.0.into(), it.1.into())).collect();
        rails(version, (devices, None), &["eth1", "eth0"].map(interface), given)
    }

    fn with_ports(own: &[&str], rails: &[&str]) -> Devices {
        let [rdma_ports, rdma_rails] =
            [own, rails].map(|it| it.iter().map(|&it| it.into()).collect());
        let (gid_index, traffic_class) = (Some(3), Some(106));
        Devices { rdma_ports, rdma_rails, gid_index, traffic_class, own_address: None }
    }

    #[test]
    fn our_variables_override_what_ucx_is_told() {
        let values = |version, devices: &Devices, given: &[(&str, &str)]| {
            let values = rails_of(version, devices, given).0.remove(0).values.into_iter();
            let values = values.filter(|it| {
                !it.0.contains("SEG_SIZE") && !["NET_DEVICES", "UD_TIMEOUT"].contains(&&*it.0)
            });
            values.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
        };
        let devices = with_ports(&["mlx5_2:1"], &[]);
        assert_eq!(
            values((1, 18), &devices, &[]),
            "IB_GID_INDEX=3 IB_TRAFFIC_CLASS=106 RNDV_THRESH=auto TCP_AF_PRIO=inet TLS=tcp,ib"
        );
        assert_eq!(
            values((1, 13), &devices, &[("IB_TRAFFIC_CLASS", "8"), ("TCP_KEEPCNT", "5")]),
            "AF_PRIO=inet GID_INDEX=3 IB_TRAFFIC_CLASS=8 KEEPCNT=5 RNDV_THRESH=auto TLS=tcp,ib"
        );
        let over_tcp = "RNDV_THRESH=inf TCP_AF_PRIO=inet TLS=tcp ZCOPY_THRESH=4096";
        assert_eq!(values((1, 18), &devices, &[("TLS", "tcp")]), over_tcp);
        assert_eq!(values((1, 18), &with_ports(&[], &[]), &[]), over_tcp);
    }

    #[test]
    fn puts_have_a_worker_for_each_port_and_no_variable_lets_ucx_emulate_them() {
        let interfaces = [Interface { name: "eth0".into(), address: [192, 0, 2, 1].into() }];
        let devices = (&with_ports(&["a:1", "b:1"], &[]), Some(MemoryType::Cuda));
        let given = EMULATIONS.map(|it| (it.0.into(), "y".into())).into();
        let (settings, own) = rails((1, 22), devices, &interfaces, given);
        let names = ["NET_DEVICES", "TLS", "PROTO_EMULATION_ENABLE", "RMA_PPLN_ENABLE"];
        assert_eq!(own, [0, 1]);
        assert_eq!(
            names.map(|it| &*settings[1].values[it]),
            ["b:1,eth0", "tcp,ib,cuda_copy", "n", "n"]
        );
        let refusal = Settings::of_rails((1, 20), devices.0, devices.1).unwrap_err().to_string();
        assert!(refusal.contains("version 1.20"), "{refusal}");
    }

    #[test]
    fn a_rank_listens_on_every_rail_and_sends_on_its_own() {
        let rails = |devices: Devices, given: &[(&str, &str)]| {
            let (settings, own) = rails_of((1, 18), &devices, given);
            let names: Vec<_> = settings.iter().map(|it| &*it.values["NET_DEVICES"]).collect();
            format!("{} {own:?}", names.join(" "))
        };
        assert_eq!(rails(with_ports(&[], &[]), &[]), "eth0 eth1 [0, 1]");
        assert_eq!(rails(with_ports(&["b:1", "c:1"], &[]), &[]), "b:1,c:1,eth1 [0]");
        let apart = with_ports(&["b:1"], &["a:1", "b:1", "c:1"]);
        assert_eq!(rails(apart.clone(), &[]), "a:1,eth1 b:1,eth1 c:1,eth1 [1]");
        assert_eq!(rails(apart, &[("NET_DEVICES", "a:1,c:1")]), "a:1,c:1 [0]");
    }
}
