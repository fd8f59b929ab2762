//! The GPUs that the drivers' variables leave to this process. NVML and sysfs ignore those.

use msccl_topology::inventory::Gpu;
use std::collections::{BTreeMap, BTreeSet};

type Variables = BTreeMap<String, String>;

/// A GPU with the UUID that a variable may name it by.
#[derive(Clone)]
pub struct Identified {
    pub uuid: String,
    pub gpu: Gpu,
}

pub fn to_cuda(
    mut gpus: Vec<Identified>,
    variables: &Variables,
    notes: &mut Vec<String>,
) -> Vec<Gpu> {
    gpus.sort_by(|a, b| a.gpu.bus_id.cmp(&b.gpu.bus_id));
    let by_bus = variables.get("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    if !by_bus && gpus.iter().any(|it| it.gpu.model != gpus[0].gpu.model) {
        notes.push(
            "numbered the GPUs by bus id; CUDA puts the fastest first, unless \
             CUDA_DEVICE_ORDER is PCI_BUS_ID"
                .into(),
        );
    }
    distinct(select(gpus, "CUDA_VISIBLE_DEVICES", variables, notes))
}

/// HIP chooses among the GPUs that the runtime below it was left with.
pub fn to_hip(gpus: Vec<Identified>, variables: &Variables, notes: &mut Vec<String>) -> Vec<Gpu> {
    let gpus = select(gpus, "ROCR_VISIBLE_DEVICES", variables, notes);
    let name = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
        .into_iter()
        .find(|&name| variables.get(name).is_some_and(|list| !list.is_empty()));
    distinct(match name {
        Some(name) => select(gpus, name, variables, notes),
        None => gpus,
    })
}

/// A list has indices, or the starts of UUIDs. It ends at the first entry that names no one GPU.
fn select(
    gpus: Vec<Identified>,
    name: &str,
    variables: &Variables,
    notes: &mut Vec<String>,
) -> Vec<Identified> {
    let Some(list) = variables.get(name).filter(|_| !gpus.is_empty()) else { return gpus };
    if list.starts_with("MIG-") {
        notes.push(format!("ignored {name}, which names MIG instances, and took whole GPUs"));
        return gpus;
    }
    let find = |entry: &str| match entry.parse::<usize>() {
        Ok(index) => gpus.get(index),
        Err(_) => {
            let mut named =
                gpus.iter().filter(|it| entry.starts_with("GPU-") && it.uuid.starts_with(entry));
            named.next().filter(|_| named.next().is_none())
        }
    };
    let chosen: Vec<_> = list.split(',').map(str::trim).map_while(find).cloned().collect();
    if !chosen.iter().map(|it| &it.gpu).eq(gpus.iter().map(|it| &it.gpu)) {
        notes.push(format!(
            "{name} chose {} of the {} GPUs, and their order",
            chosen.len(),
            gpus.len()
        ));
    }
    chosen
}

fn distinct(gpus: Vec<Identified>) -> Vec<Gpu> {
    let mut seen = BTreeSet::new();
    gpus.into_iter().map(|it| it.gpu).filter(|gpu| seen.insert(gpu.bus_id.clone())).collect()
}
