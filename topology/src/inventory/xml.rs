//! Reads NCCL's and RCCL's XML: a PCI tree under each CPU, with GPUs and NICs as leaves.
//!
//! A dump, from NCCL_TOPO_DUMP_FILE, has a `<gpu>` for each rank and a `<net>` for each port. A
//! cloud's file, for NCCL_TOPO_FILE, may have the PCI tree alone. In an NVLink domain a dump has the CPUs of
//! all its hosts, each with a `host_hash`, and the hosts' bus ids may be the same.

use super::{Gpu, GpuLink, Inventory, LinkEnd, Nic, PCI_IDS, Parent, PciDevice, rates};
use super::{bus_id, hexadecimal, leading_number};
use crate::{GPU_LIMIT, abridge};
use quick_xml::events::{BytesStart, Event};
use std::collections::{BTreeMap, BTreeSet};

const DEPTH_LIMIT: usize = 64;
const ELEMENT_LIMIT: usize = 8 * GPU_LIMIT;
const ONE_HOST: &str = "give the dump of one host, as FILE:NODES";

struct Attributes(BTreeMap<String, String>);

impl Attributes {
    fn of(tag: &BytesStart<'_>) -> Result<Self, quick_xml::Error> {
        let pairs = tag.attributes().map(|attribute| {
            let attribute = attribute?;
            let name = String::from_utf8_lossy(attribute.key.as_ref()).into_owned();
            Ok((name, attribute.unescape_value()?.trim().to_owned()))
        });
        pairs.collect::<Result<_, _>>().map(Attributes)
    }

    fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    fn number(&self, name: &str) -> Option<f64> {
        leading_number(self.text(name))
    }

    /// `None` if the attribute is absent or empty.
    fn integer(&self, name: &str) -> Result<Option<i64>, String> {
        let text = Some(self.text(name)).filter(|text| !text.is_empty());
        let parse = |text: &str| {
            text.parse().map_err(|_| format!("`{name}` is `{text}`, not a whole number"))
        };
        text.map(parse).transpose()
    }

    fn bus_id(&self, name: &str) -> String {
        bus_id(self.text(name)).unwrap_or_else(|| self.text(name).to_ascii_lowercase())
    }
}

/// What an open element stands for.
#[derive(Clone)]
enum Scope {
    System,
    /// A `<cpu>`, a `<pci>`, or a `<nic>` in either.
    Under(Parent),
    /// A place in the list of GPUs.
    Gpu(usize),
    Skipped,
}

/// A `<gpu>`.
struct ListedGpu {
    gpu: Gpu,
    dev: Option<i64>,
}

/// A `<net>`.
struct ListedPort {
    nic: Nic,
    has_dev: bool,
    /// The adapter's GUID and the port's number, which NCCL knows a port by.
    identity: Option<(String, String)>,
}

#[derive(Default)]
struct Reader {
    open: Vec<Scope>,
    elements: usize,
    /// That of the latest `<cpu>`.
    host: ListedHost,
    host_hash: Option<String>,
    other_hosts: BTreeMap<String, ListedHost>,
}

/// All that is under the `<cpu>`s with one `host_hash`.
#[derive(Default)]
struct ListedHost {
    inventory: Inventory,
    gpus: Vec<ListedGpu>,
    ports: Vec<ListedPort>,
    /// For each reason to leave something out, the names of what was.
    left_out: BTreeMap<&'static str, BTreeSet<String>>,
}

impl Inventory {
    /// Only what the file states, as it is used to correct detection.
    pub fn from_nccl_xml(text: &str) -> Result<Self, String> {
        match <[_; 1]>::try_from(Self::hosts_from_nccl_xml(text)?) {
            Ok([only]) => Ok(only),
            Err(all) => {
                Err(format!("it has {} hosts, by `host_hash`, and can correct only one", all.len()))
            }
        }
    }

    /// There is one at least.
    pub(crate) fn hosts_from_nccl_xml(text: &str) -> Result<Vec<Self>, String> {
        let mut reader = Reader::default();
        let mut events = quick_xml::Reader::from_str(text);
        events.config_mut().expand_empty_elements = true;
        loop {
            let start = events.buffer_position() as usize;
            let placed = |problem: String| {
                let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
                format!("line {line}: {problem}")
            };
            match events.read_event().map_err(|cause| placed(cause.to_string()))? {
                Event::Start(tag) => reader.enter(&tag).map_err(placed)?,
                Event::End(_) => drop(reader.open.pop()),
                Event::Eof if reader.elements == 0 => return Err("it has no <system>".into()),
                Event::Eof if reader.open.is_empty() => return Ok(reader.finish()),
                Event::Eof => return Err(placed("the file ends inside an element".into())),
                _ => {}
            }
        }
    }

    /// For a file that stands alone: takes PCI devices for GPUs or NICs by their class, if it lists
    /// none of that kind. GPUs then go in the order of their bus ids, as CUDA numbers equal ones.
    pub(crate) fn complete_by_class(&mut self) -> Result<(), String> {
        let is_ignored = |device: &PciDevice| {
            device.has_gpu_class() && !self.gpus.is_empty()
                || device.has_nic_class() && !self.nics.is_empty()
        };
        let ignored = self.pci.iter().filter(|it| is_ignored(it.1)).map(|it| it.0.clone());
        let list = abridge(ignored, ", ");
        if !list.is_empty() {
            self.notes.push(format!("ignored GPUs and NICs without a <gpu> or a <net>: {list}"));
        }
        if self.gpus.is_empty() {
            let gpus = self.pci.iter().filter(|(_, device)| device.has_gpu_class());
            self.gpus = gpus.map(|(it, _)| Gpu { bus_id: it.clone(), ..Gpu::default() }).collect();
            if self.gpus.is_empty() {
                return Err(
                    "it has no <gpu>, and no PCI device of a GPU's class. Such a file only \
                    corrects detection: name it in NCCL_TOPO_FILE on its machine"
                        .into(),
                );
            }
            self.notes.push(format!(
                "the file knows its {} GPUs only by PCI class: assumed the order of their bus ids, \
                 and no NVLink or xGMI. For the true links, name it in NCCL_TOPO_FILE on its \
                 machine and run `msccl topology -o FILE`",
                self.gpus.len()
            ));
        }
        if self.nics.is_empty() {
            self.add_nics_by_class();
        }
        Ok(())
    }

    fn add_nics_by_class(&mut self) {
        let adapters = self.pci.iter().filter(|(_, it)| it.has_nic_class());
        let mut assumed = BTreeSet::new();
        for (index, (bus_id, adapter)) in adapters.enumerate() {
            let gbit_per_s = rates::fastest_port_gbit_per_s(adapter);
            assumed.insert(format!("{gbit_per_s} Gb/s"));
            let adapter = Some(Parent::Pci(bus_id.clone()));
            self.nics.push(Nic {
                name: format!("nic{index}"),
                adapter,
                gbit_per_s: Some(gbit_per_s),
            });
        }
        if !assumed.is_empty() {
            self.notes.push(format!(
                "the file knows its {} NICs only by PCI class: assumed {}, the fastest that their \
                 PCIe links can feed",
                self.nics.len(),
                abridge(assumed, " or ")
            ));
        }
    }
}

impl Reader {
    fn enter(&mut self, tag: &BytesStart<'_>) -> Result<(), String> {
        self.elements += 1;
        if self.open.len() == DEPTH_LIMIT || self.elements > ELEMENT_LIMIT {
            return Err(format!("a file has at most {ELEMENT_LIMIT} elements, {DEPTH_LIMIT} deep"));
        }
        let attributes = Attributes::of(tag).map_err(|cause| cause.to_string())?;
        let name = String::from_utf8_lossy(tag.name().into_inner());
        let scope = match (&*name, self.open.last().cloned()) {
            ("system", None) if self.elements == 1 => Scope::System,
            ("system", None) => return Err(format!("a second <system> starts; {ONE_HOST}")),
            (_, None) => return Err(wrong_root(&name)),
            (_, Some(Scope::Skipped)) => Scope::Skipped,
            ("cpu", Some(Scope::System)) => self.cpu(&attributes)?,
            ("pci", Some(Scope::Under(parent))) => self.pci(parent, &attributes),
            ("gpu", Some(Scope::Under(Parent::Pci(bus_id)))) => self.gpu(bus_id, &attributes)?,
            ("nic", Some(scope @ Scope::Under(_))) => scope,
            ("net", Some(Scope::Under(adapter))) => self.port(adapter, &attributes),
            ("nvlink" | "xgmi" | "c2c", Some(Scope::Gpu(gpu))) => {
                self.host.gpus[gpu].gpu.links.extend(gpu_link(&name, &attributes)?);
                Scope::Skipped
            }
            _ => self.host.leave_out("unknown or misplaced elements", format!("<{name}>")),
        };
        self.open.push(scope);
        Ok(())
    }

    /// A device that has a `<gpu>` or a `<net>` is not to be judged by its class, even if that is
    /// left out.
    fn forget_class(&mut self, bus_id: &str) {
        if let Some(device) = self.host.inventory.pci.get_mut(bus_id) {
            device.class = None;
        }
    }

    fn cpu(&mut self, attributes: &Attributes) -> Result<Scope, String> {
        if let Some(hash) = attributes.0.get("host_hash")
            && let Some(former) = self.host_hash.replace(hash.clone()).filter(|it| it != hash)
        {
            let next = self.other_hosts.remove(hash).unwrap_or_default();
            self.other_hosts.insert(former, std::mem::replace(&mut self.host, next));
        }
        let node = attributes.integer("numaid")?.and_then(|it| it.try_into().ok());
        Ok(Scope::Under(Parent::Cpu(node.unwrap_or(-1))))
    }

    fn pci(&mut self, parent: Parent, attributes: &Attributes) -> Scope {
        let hex = |name| hexadecimal(&attributes.text(name).to_ascii_lowercase());
        // NCCL writes only the base class, `0x03` or `0x02`, of a device that sysfs lacks.
        let class =
            hex("class").map(|it| if attributes.text("class").len() == 4 { it << 16 } else { it });
        let (gt_per_s, lanes) = (attributes.number("link_speed"), attributes.number("link_width"));
        let mut bus_id = attributes.bus_id("busid");
        // The switches that a cloud makes up need not have ids of their own.
        if self.host.inventory.pci.contains_key(&bus_id) {
            bus_id = format!("{bus_id}#{}", self.elements);
        }
        let device = PciDevice { parent, gt_per_s, lanes, class, ids: PCI_IDS.map(hex) };
        self.host.inventory.pci.insert(bus_id.clone(), device);
        Scope::Under(Parent::Pci(bus_id))
    }

    fn gpu(&mut self, bus_id: String, attributes: &Attributes) -> Result<Scope, String> {
        if bus_id.contains('#') {
            return Err(format!("this GPU has the bus id of an earlier device; {ONE_HOST}"));
        }
        self.forget_class(&bus_id);
        let (rank, dev) = (attributes.integer("rank")?, attributes.integer("dev")?);
        let ranks = Vec::from_iter(rank.and_then(|rank| u64::try_from(rank).ok()));
        // Ranks that share a device each tell of all its links, which count only once.
        if let Some(shared) = self.host.gpus.last_mut().filter(|it| it.gpu.bus_id == bus_id) {
            shared.gpu.ranks.extend(ranks);
            return Ok(Scope::Skipped);
        }
        let gpu = Gpu { bus_id, arch: arch(attributes)?, ranks, ..Gpu::default() };
        self.host.gpus.push(ListedGpu { gpu, dev });
        Ok(Scope::Gpu(self.host.gpus.len() - 1))
    }

    fn port(&mut self, adapter: Parent, attributes: &Attributes) -> Scope {
        let name = attributes.0.get("name").cloned();
        let name = name.unwrap_or_else(|| format!("nic{}", self.host.ports.len()));
        if let Parent::Pci(bus_id) = &adapter {
            self.forget_class(bus_id);
        }
        if attributes.text("net") == "0" {
            return self.host.leave_out("NICs with net=\"0\", as NCCL does", name);
        }
        let [guid, port] = ["guid", "port"].map(|it| attributes.text(it).to_ascii_lowercase());
        let identity = (!matches!(&*guid, "" | "0x0")).then_some((guid, port));
        let gbit_per_s = attributes.number("speed").map(|mbit_per_s| mbit_per_s / 1e3);
        let nic = Nic { name, adapter: Some(adapter), gbit_per_s };
        self.host.ports.push(ListedPort {
            nic,
            has_dev: attributes.0.contains_key("dev"),
            identity,
        });
        Scope::Skipped
    }

    /// The hosts are in the order of their ranks.
    fn finish(self) -> Vec<Inventory> {
        let hosts = self.other_hosts.into_values().chain([self.host]);
        let mut hosts: Vec<_> = hosts.map(ListedHost::finish).collect();
        hosts.sort_by_key(|it| it.gpus.first().and_then(|gpu| gpu.ranks.first().copied()));
        hosts
    }
}

impl ListedHost {
    fn leave_out(&mut self, reason: &'static str, name: String) -> Scope {
        self.left_out.entry(reason).or_default().insert(name);
        Scope::Skipped
    }

    /// NCCL uses only the GPUs with a `rank` and the ports with a `dev`. A file in which none has
    /// one was written by hand, and all of them count.
    fn finish(mut self) -> Inventory {
        let mut gpus = std::mem::take(&mut self.gpus);
        gpus.iter_mut().for_each(|it| it.gpu.ranks.sort_unstable());
        gpus.sort_by_key(|it| (it.gpu.ranks.first().copied(), it.dev));
        let ranked = gpus.iter().any(|it| !it.gpu.ranks.is_empty());
        for ListedGpu { gpu, .. } in gpus {
            if ranked && gpu.ranks.is_empty() {
                self.leave_out("GPUs without a `rank`, as NCCL does", gpu.bus_id);
            } else {
                self.inventory.gpus.push(gpu);
            }
        }
        let numbered = self.ports.iter().any(|port| port.has_dev);
        let (mut names, mut identities) = (BTreeSet::new(), BTreeSet::new());
        for ListedPort { nic, has_dev, identity } in std::mem::take(&mut self.ports) {
            if numbered && !has_dev {
                self.leave_out("NICs without a `dev`, as NCCL does", nic.name);
            } else if names.insert(nic.name.clone())
                && identity.is_none_or(|it| identities.insert(it))
            {
                self.inventory.nics.push(nic);
            } else {
                self.leave_out("further listings of a NIC's port", nic.name);
            }
        }
        let note = |(reason, names)| format!("ignored {reason}: {}", abridge(names, ", "));
        self.inventory.notes.extend(self.left_out.into_iter().map(note));
        self.inventory
    }
}

fn wrong_root(name: &str) -> String {
    let format = match name {
        "algo" => "; this is an MSCCL schedule",
        "graphs" => "; this is NCCL's list of rings and trees, from NCCL_GRAPH_DUMP_FILE",
        "topology" => "; this is hwloc's XML, which has no GPU's links",
        _ => "",
    };
    format!("NCCL's topology starts with <system>, not <{name}>{format}")
}

/// RCCL's `sm` counts compute units, so `gcn` comes first. Its older dumps give that as a number.
fn arch(attributes: &Attributes) -> Result<Option<String>, String> {
    let gcn = attributes.text("gcn").to_ascii_lowercase();
    Ok(match gcn.split(':').next().unwrap_or_default() {
        "" => attributes.integer("sm")?.map(|sm| format!("sm_{sm}")),
        "910" => Some("gfx90a".into()),
        name => Some(format!("gfx{}", name.trim_start_matches("gfx"))),
    })
}

fn gpu_link(element: &str, attributes: &Attributes) -> Result<Option<GpuLink>, String> {
    let count = attributes.integer("count")?.unwrap_or(1);
    let (to, gb_per_s) = if element == "c2c" {
        let mb_per_s = attributes.number("bw").ok_or("<c2c> needs its rate in MB/s, as `bw`")?;
        (LinkEnd::Cpu, Some(mb_per_s / 1e3))
    } else {
        let class = hexadecimal(&attributes.text("tclass").to_ascii_lowercase());
        (LinkEnd::of_class(class, attributes.bus_id("target")), None)
    };
    Ok((count > 0).then_some(GpuLink { to, count: count as f64, gb_per_s }))
}
