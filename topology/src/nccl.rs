//! Reads the XML that NCCL and RCCL dump: a PCI tree under each CPU, with GPUs and NICs as leaves.
//!
//! The dump gives widths and link counts but no latencies, so those are the presets' values.

use crate::{Host, Kind, Link, Parameters};
use quick_xml::events::{BytesStart, Event};
use std::collections::BTreeMap;

const PCIE_LATENCY_US: f64 = 0.25;
const GPU_LINK_LATENCY_US: f64 = 0.7;
const BETWEEN_CPUS: Link = Link { gb_per_s: 20.0, latency_us: 0.5, message_us: 0.0 };
const NVSWITCH_CLASS: &str = "0x068000";
const CPU_CLASS: &str = "0x068001";
const CPU_LIMIT: usize = 256;

struct Attributes(BTreeMap<String, String>);

impl Attributes {
    fn of(tag: &BytesStart<'_>) -> Result<Self, quick_xml::Error> {
        let pairs = tag.attributes().map(|attribute| {
            let attribute = attribute?;
            let name = String::from_utf8_lossy(attribute.key.as_ref()).into_owned();
            Ok((name, attribute.unescape_value()?.to_ascii_lowercase()))
        });
        pairs.collect::<Result<_, _>>().map(Attributes)
    }

    fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// The positive number that the value starts with. NCCL writes 0 or words where it found none.
    fn number(&self, name: &str) -> Option<f64> {
        let number: f64 = self.text(name).split_whitespace().next()?.parse().ok()?;
        (1.0..1e9).contains(&number).then_some(number)
    }
}

/// An NVLink or xGMI link, as one of its ends tells it.
struct GpuLink {
    gpu: usize,
    attributes: Attributes,
}

#[derive(Default)]
struct Dump {
    /// For each GPU: its rank or else its device number, its part, and the rate of one of its links.
    gpus: Vec<(u64, usize, f64)>,
    gpu_links: Vec<GpuLink>,
    cpus: Vec<usize>,
    /// The part that each open element belongs to.
    open: Vec<usize>,
}

pub(crate) fn read(text: &str) -> Result<Host, String> {
    let mut host = Host::new(Parameters::of("h100", toml::Table::new())?);
    let mut dump = Dump::default();
    let mut reader = quick_xml::Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    loop {
        let start = reader.buffer_position() as usize;
        let placed = |problem: String| {
            let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
            format!("line {line}: {problem}")
        };
        match reader.read_event().map_err(|cause| placed(cause.to_string()))? {
            Event::Start(tag) => dump.enter(&tag, &mut host).map_err(placed)?,
            Event::End(_) => drop(dump.open.pop()),
            Event::Eof if dump.open.is_empty() => return dump.finish(host),
            Event::Eof => return Err(placed("the file ends inside an element".into())),
            _ => {}
        }
    }
}

impl Dump {
    fn enter(&mut self, tag: &BytesStart<'_>, host: &mut Host) -> Result<(), String> {
        let attributes = Attributes::of(tag).map_err(|cause| cause.to_string())?;
        let parent = self.open.last().copied();
        let part = match (tag.name().as_ref(), parent) {
            (b"system", None) => 0,
            (_, None) => return Err("a topology dump starts with <system>".into()),
            (b"cpu", _) => self.add_cpu(host, &attributes)?,
            (b"pci", Some(parent @ 1..)) => {
                let part = host.add(attributes.text("busid").to_owned(), Kind::Switch);
                host.connect(part, parent, pcie(&attributes));
                part
            }
            (b"gpu", Some(part @ 1..)) if host.parts[part].kind == Kind::Switch => {
                host.parts[part].kind = Kind::Gpu;
                let order = ["rank", "dev"].iter().find_map(|it| attributes.text(it).parse().ok());
                let order = order.ok_or("<gpu> needs a `rank` or a `dev`")?;
                self.gpus.push((order, part, gpu_link_gb_per_s(&attributes)));
                part
            }
            (b"nvlink" | b"xgmi", Some(gpu)) if host.parts[gpu].kind == Kind::Gpu => {
                self.gpu_links.push(GpuLink { gpu, attributes });
                gpu
            }
            (b"net", Some(parent @ 1..)) => {
                let nic = host.add(attributes.text("name").to_owned(), Kind::Nic);
                let gb_per_s = attributes.number("speed").unwrap_or(10_000.0) / 8e3;
                let inside = Link { gb_per_s: f64::INFINITY, latency_us: 0.0, message_us: 0.0 };
                let outside = Link { gb_per_s, latency_us: 1.5, message_us: 1.0 };
                host.connect(nic, parent, inside);
                host.connect(nic, 0, outside);
                nic
            }
            (_, Some(parent)) => parent,
        };
        self.open.push(part);
        Ok(())
    }

    fn add_cpu(&mut self, host: &mut Host, attributes: &Attributes) -> Result<usize, String> {
        if self.cpus.len() == CPU_LIMIT {
            return Err(format!("a host has at most {CPU_LIMIT} CPUs"));
        }
        let cpu = host.add(format!("cpu{}", attributes.text("numaid")), Kind::Cpu);
        self.cpus.iter().for_each(|&other| host.connect(cpu, other, BETWEEN_CPUS));
        self.cpus.push(cpu);
        Ok(cpu)
    }

    fn finish(mut self, mut host: Host) -> Result<Host, String> {
        let by_bus: BTreeMap<_, _> =
            self.gpus.iter().map(|gpu| (host.parts[gpu.1].name.clone(), gpu.1)).collect();
        if self.gpus.is_empty() {
            return Err("the dump has no <gpu>; NCCL_TOPO_DUMP_FILE writes one that has".into());
        } else if by_bus.len() < self.gpus.len() {
            return Err("two GPUs have one bus id; give the dump of one host, as FILE:NODES".into());
        }
        let rates: BTreeMap<_, _> = self.gpus.iter().map(|&(_, part, rate)| (part, rate)).collect();
        let nvswitch = host.add("nvswitch".into(), Kind::Switch);
        for GpuLink { gpu, attributes } in &self.gpu_links {
            // Both ends tell of a link between two GPUs, so each gives half of it.
            let (to, share, latency_us) = match attributes.text("tclass") {
                NVSWITCH_CLASS => (Some(nvswitch), 1.0, GPU_LINK_LATENCY_US / 2.0),
                CPU_CLASS => (self.cpus.iter().rfind(|&cpu| cpu < gpu).copied(), 1.0, 0.5),
                _ => (by_bus.get(attributes.text("target")).copied(), 0.5, GPU_LINK_LATENCY_US),
            };
            // A link to a GPU that the job did not use leads nowhere.
            let Some(to) = to.filter(|to| to != gpu) else { continue };
            let gb_per_s = attributes.number("count").unwrap_or(1.0) * rates[gpu] * share;
            let wire = Link { gb_per_s, latency_us, message_us: 0.0 };
            host.connect(*gpu, to, wire);
        }
        self.gpus.sort_by_key(|&(order, ..)| order);
        Ok(self.order_by_rank(host))
    }

    /// Moves the GPUs to the end of the parts, in the order of their ranks.
    fn order_by_rank(&self, mut host: Host) -> Host {
        let others = (0..host.parts.len()).filter(|&part| host.parts[part].kind != Kind::Gpu);
        let order: Vec<_> = others.chain(self.gpus.iter().map(|gpu| gpu.1)).collect();
        self.gpus.iter().zip(0..).for_each(|(gpu, it)| host.parts[gpu.1].name = format!("gpu{it}"));
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &part)| places[part] = place);
        host.parts = order.iter().map(|&part| host.parts[part].clone()).collect();
        for it in std::mem::take(&mut host.links) {
            host.connect(places[it.ends[0]], places[it.ends[1]], it.link);
        }
        host
    }
}

/// NCCL too takes a link that states nothing for sixteen lanes of the third generation.
fn pcie(attributes: &Attributes) -> Link {
    let transfers = attributes.number("link_speed").unwrap_or(8.0);
    let coding = if transfers < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
    let gb_per_s = transfers * coding / 8.0 * attributes.number("link_width").unwrap_or(16.0);
    Link { gb_per_s, latency_us: PCIE_LATENCY_US, message_us: 0.0 }
}

fn gpu_link_gb_per_s(gpu: &Attributes) -> f64 {
    match (gpu.text("gcn"), gpu.number("sm").unwrap_or(70.0) as u32) {
        ("", ..70) => 20.0,
        ("", 86) => 14.0,
        ("", 100..) => 50.0,
        ("", _) => 25.0,
        (amd, _) if amd.starts_with("gfx94") || amd.starts_with("gfx95") => 64.0,
        _ => 50.0,
    }
}
