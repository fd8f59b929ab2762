// The machine that the stand-ins for the driver and for NVML both pose as.
//
// STAND_IN_MACHINE names a file with the matrix that `msccl topology` prints. GPUs have peer access
// over NVLink, and over PCIe too if STAND_IN_PCIE_PEERS is set. With STAND_IN_PCIE_ATOMICS, PCIe has
// native atomics as NVLink does. With STAND_IN_NO_PEER_READS, NVML says that peers can only be written.
//
// Processes with different STAND_IN_HOST are on different hosts. STAND_IN_NVLINK_DOMAIN is `CLUSTER.CLIQUE`, two
// numbers, for a host whose NVLinks reach others, and STAND_IN_IMEX_CHANNEL is the channel that the process may
// open, if any. With STAND_IN_FABRIC_STARTING, NVML says that the GPUs have yet to register with the fabric.
//
// With STAND_IN_NEEDS_FLUSH a kernel is not promised to see a NIC's writes in order, as before Hopper. With
// STAND_IN_COHERENT_CPU_LINK the GPUs are joined to their CPU as to Grace.

#pragma once

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace stand_in {

constexpr int FIRST_BUS = 0x1a;

// For each two GPUs, the GB/s of the NVLinks between them, or zero.
using Nvlinks = std::vector<std::vector<double>>;

inline Nvlinks read_nvlinks() {
  const char* path = getenv("STAND_IN_MACHINE");
  std::ifstream file(path ? path : "");
  Nvlinks rows;
  // The rows end at the first empty line after them. A cell is `-`, or a word and a rate.
  for (std::string line, word; getline(file, line) && (!line.empty() || rows.empty());) {
    std::istringstream cells(line);
    if (!(cells >> word) || line[0] == ' ' || word != "gpu" + std::to_string(rows.size())) continue;
    auto& row = rows.emplace_back();
    for (double rate; cells >> word && (word == "-" || cells >> rate);) row.push_back(word == "NVL" ? rate : 0);
  }
  for (auto& row : rows) row.resize(rows.size());
  return rows;
}

inline int number_in(const char* variable, int otherwise) {
  const char* text = getenv(variable);
  return text ? atoi(text) : otherwise;
}

inline int this_host() { return number_in("STAND_IN_HOST", 0); }

// The cluster is zero where NVLink stays within the host.
struct NvlinkDomain {
  int cluster, clique;
  bool operator==(const NvlinkDomain&) const = default;
};

inline NvlinkDomain nvlink_domain() {
  NvlinkDomain domain = {};
  if (const char* text = getenv("STAND_IN_NVLINK_DOMAIN")) sscanf(text, "%d.%d", &domain.cluster, &domain.clique);
  return domain;
}

inline bool has_peer_access(const Nvlinks& nvlinks, int gpu, int peer) {
  return gpu != peer && (nvlinks[gpu][peer] > 0 || getenv("STAND_IN_PCIE_PEERS"));
}

}  // namespace stand_in
