//! The matrix that `nvidia-smi topo -m` prints, as people paste it: among other text, with tabs or spaces.
//!
//! It tells which devices share a PCIe switch or a CPU, and how many NVLinks join two GPUs. It names
//! no model and no rate, so those are guessed from the number of NVLinks that a GPU has.

use super::{Gpu, GpuLink, Inventory, LinkEnd, Nic, Parent, PciDevice, rates};
use crate::{GPU_LIMIT, Host, without_styling};
use std::collections::BTreeSet;

/// No GPU has more NVLinks, and of three GPUs without a switch no two share more than the second number.
const MOST_LINKS: u32 = 18;
const MOST_BONDED_LINKS: u32 = 6;

/// By the most NVLinks that it has: a model, its architecture, and its generation and speed of PCIe.
const MODELS: [(u32, &str, &str, u32, f64); 4] = [
    (0, "L40S", "sm_89", 4, 16.0),
    (6, "V100", "sm_70", 3, 8.0),
    (12, "A100", "sm_80", 4, 16.0),
    (MOST_LINKS, "H100", "sm_90", 5, 32.0),
];

/// What lies between two devices, from the nearest to the farthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cell {
    Itself,
    OneSwitch,
    Switches,
    OneCpu,
    TwoCpus,
    /// It hides where on PCIe the two are.
    NvLinks(u32),
}

struct Matrix<'a> {
    /// The GPUs come first.
    names: Vec<&'a str>,
    cells: Vec<Vec<Cell>>,
    /// For each GPU, the cores that are near it.
    affinities: Vec<Option<&'a str>>,
}

impl Cell {
    fn parse(word: &str) -> Option<Cell> {
        Some(match word {
            "X" => Cell::Itself,
            "PIX" => Cell::OneSwitch,
            "PXB" => Cell::Switches,
            "PHB" | "NODE" => Cell::OneCpu,
            "SYS" | "SOC" => Cell::TwoCpus,
            _ => Cell::NvLinks(
                word.strip_prefix("NV")?.parse().ok().filter(|it| (1..=MOST_LINKS).contains(it))?,
            ),
        })
    }
}

/// The heading is underlined even in a file, and a copy from a terminal may have lost only the escape character.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let words = line.split_whitespace();
    words
        .map(|it| it.trim_start_matches("[4m").trim_start_matches("[0m").trim_end_matches("[0m"))
        .filter(|it| !it.is_empty())
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\n', '\r']).filter(|line| !line.trim().is_empty())
}

fn is_first_row(line: &str) -> bool {
    words(line).take(2).eq(["GPU0", "X"])
}

fn is_gpu(name: &str) -> bool {
    name.strip_prefix("GPU").is_some_and(|number| number.parse::<u32>().is_ok())
}

pub(crate) fn is_matrix(text: &str) -> bool {
    lines(&without_styling(text)).any(is_first_row)
}

impl Host {
    /// Reads the first matrix of `nvidia-smi topo -m` in the text.
    pub fn from_smi_matrix(text: &str) -> Result<Host, String> {
        let text = &without_styling(text);
        let matrix = Matrix::parse(text)
            .map_err(|it| format!("in the matrix of `nvidia-smi topo -m`: {it}"))?;
        let mut host = matrix.inventory(text)?.host()?;
        // The inventory needed them as keys, but they are not the hardware's.
        host.parts.iter_mut().for_each(|part| part.hardware = Default::default());
        Ok(host)
    }
}

impl<'a> Matrix<'a> {
    fn parse(text: &'a str) -> Result<Self, String> {
        let lines: Vec<_> = lines(text).collect();
        let first =
            lines.iter().position(|it| is_first_row(it)).ok_or("there is no row for GPU0")?;
        let heading = first.checked_sub(1).map_or("", |it| lines[it]);
        let names: Vec<_> = words(heading).take_while(|&it| it != "CPU").collect();
        let gpus = names.iter().take_while(|it| is_gpu(it)).count();
        if names.first() != Some(&"GPU0") {
            return Err("its heading must be the one line above the row of GPU0".into());
        } else if names.len() > GPU_LIMIT || BTreeSet::from_iter(&names).len() < names.len() {
            return Err(format!("its heading must name up to {GPU_LIMIT} devices, each once"));
        }
        let (mut cells, mut affinities) = (Vec::new(), Vec::new());
        for (index, &name) in names.iter().enumerate() {
            let mut row = words(lines.get(first + index).unwrap_or(&""));
            if row.next() != Some(name) {
                return Err(format!(
                    "the row of {name} is missing, or the one before it is wrapped"
                ));
            }
            let cell = |(column, &other): (usize, &&str)| {
                let word =
                    row.next().ok_or_else(|| format!("the row of {name} ends before {other}"))?;
                let cell = Cell::parse(word).filter(|&it| match it {
                    Cell::NvLinks(_) => index != column && index.max(column) < gpus,
                    _ => (it == Cell::Itself) == (index == column),
                });
                cell.ok_or_else(|| format!("`{word}` is no path from {name} to {other}"))
            };
            cells.push(names.iter().enumerate().map(cell).collect::<Result<Vec<_>, _>>()?);
            affinities.extend((index < gpus).then(|| row.next().filter(|&it| it != "N/A")));
        }
        let mut pairs = (0..names.len()).flat_map(|one| (0..one).map(move |other| (one, other)));
        match pairs.find(|&(one, other)| cells[one][other] != cells[other][one]) {
            Some((one, other)) => {
                Err(format!("{} and {} differ on their path", names[other], names[one]))
            }
            None => Ok(Matrix { names, cells, affinities }),
        }
    }

    /// For each device, the first of those that paths of at most `farthest` join it with.
    fn groups(&self, farthest: Cell) -> Vec<usize> {
        let affinity = |device: usize| self.affinities.get(device).copied().flatten();
        let mut joined = petgraph::unionfind::UnionFind::new(self.names.len());
        for (one, row) in self.cells.iter().enumerate() {
            for (other, &cell) in row.iter().enumerate() {
                let shares_cpu =
                    matches!(cell, Cell::NvLinks(_)) && affinity(one) == affinity(other);
                if cell <= farthest || (farthest == Cell::OneCpu && shares_cpu) {
                    joined.union(one, other);
                }
            }
        }
        let labels = joined.into_labeling();
        labels.iter().map(|label| labels.iter().take_while(|&it| it != label).count()).collect()
    }

    fn nvlinks(&self, gpu: usize) -> Vec<GpuLink> {
        let counts =
            self.cells[gpu].iter().zip(&self.names).filter_map(|(cell, name)| match cell {
                Cell::NvLinks(count) => Some((*count, LinkEnd::Gpu(name.to_string()))),
                _ => None,
            });
        let counts: Vec<_> = counts.collect();
        let link = |(count, to): (u32, _)| GpuLink { to, count: count.into(), gb_per_s: None };
        let (all, most) =
            (counts.iter().map(|it| it.0).sum::<u32>(), counts.iter().map(|it| it.0).max());
        // Behind a switch, a GPU shows all of its links towards every other.
        match most.filter(|&most| all > MOST_LINKS || (all > most && most > MOST_BONDED_LINKS)) {
            Some(most) => vec![link((most, LinkEnd::NvSwitch))],
            None => counts.into_iter().map(link).collect(),
        }
    }

    fn inventory(&self, text: &str) -> Result<Inventory, String> {
        let mut links: Vec<_> = (0..self.affinities.len()).map(|gpu| self.nvlinks(gpu)).collect();
        if links.iter().flatten().any(|it| it.to == LinkEnd::NvSwitch) {
            // A GPU that has lost links may look as if it had a few to each other GPU.
            for own in &mut links {
                let count = own.iter().map(|it| it.count).reduce(f64::max);
                *own = Vec::from_iter(count.map(|count| GpuLink {
                    to: LinkEnd::NvSwitch,
                    count,
                    gb_per_s: None,
                }));
            }
        }
        let most = links.iter().map(|own| own.iter().map(|it| it.count).sum()).fold(0.0, f64::max);
        let &(_, model, arch, generation, gt_per_s) =
            MODELS.iter().find(|it| most <= it.0.into()).ok_or("a GPU has too many NVLinks")?;
        let device = |parent| PciDevice {
            parent,
            gt_per_s: Some(gt_per_s),
            lanes: Some(16.0),
            class: None,
            ids: [None; 4],
        };

        let mut inventory = Inventory::default();
        let [leaves, trees, cpus] =
            [Cell::OneSwitch, Cell::Switches, Cell::OneCpu].map(|it| self.groups(it));
        let size = |groups: &[usize], device: usize| {
            groups.iter().filter(|&&it| it == groups[device]).count()
        };
        let mut switches = Vec::new();
        for (index, name) in self.names.iter().enumerate() {
            let earlier_cpus =
                BTreeSet::from_iter(cpus.iter().filter(|&&it| it < cpus[index])).len();
            let mut parent = Parent::Cpu(earlier_cpus as i32);
            let (in_leaf, in_tree) = (size(&leaves, index), size(&trees, index));
            for (switch, exists) in
                [((0, trees[index]), in_tree > in_leaf), ((1, leaves[index]), in_leaf > 1)]
            {
                if exists {
                    switches.extend((!switches.contains(&switch)).then_some(switch));
                    let name =
                        format!("pcie{}", switches.iter().take_while(|&&it| it != switch).count());
                    inventory.pci.insert(name.clone(), device(parent));
                    parent = Parent::Pci(name);
                }
            }
            inventory.pci.insert(name.to_string(), device(parent));
        }
        let gbit_per_s = rates::fastest_port_gbit_per_s(&device(Parent::Cpu(0)));
        let (gpus, nics) = self.names.split_at(links.len());
        let gpu = |(name, links): (&&str, _)| Gpu {
            bus_id: name.to_string(),
            arch: Some(arch.into()),
            links,
            ..Gpu::default()
        };
        inventory.gpus = gpus.iter().zip(links).map(gpu).collect();
        for &column in nics {
            // The legend has lines such as `NIC0: mlx5_0`.
            let named =
                lines(text).find_map(|line| line.trim().strip_prefix(column)?.strip_prefix(':'));
            let (name, adapter) =
                (named.map_or(column, str::trim).into(), Some(Parent::Pci(column.into())));
            inventory.nics.push(Nic { name, adapter, gbit_per_s: Some(gbit_per_s) });
        }
        let ports = if nics.is_empty() {
            String::new()
        } else {
            format!(", and NICs of {gbit_per_s} Gb/s")
        };
        inventory.notes.push(format!(
            "the matrix has no rates: assumed GPUs like the {model} on PCIe {generation} x16{ports}"
        ));
        Ok(inventory)
    }
}
