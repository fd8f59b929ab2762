// A stand-in for NVML, for the same machine as the driver's. Like the real one it sees every GPU,
// whatever CUDA_VISIBLE_DEVICES says. It has no PCI tree, which NCCL_TOPO_FILE can supply.

#include <algorithm>
#include <atomic>
#include <cstdio>

#include "machine.h"

using namespace stand_in;

namespace {

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, VERSION_MISMATCH = 25 };
enum { FABRIC_IN_PROGRESS = 2, FABRIC_COMPLETED };
enum { TO_GPU, TO_SWITCH = 2 };
enum { PEER_READS };
constexpr int MAX_LINKS = 18, LINK_GB_PER_S = 25, SWITCH = -1;

struct PciInfo {
  char legacy[16];
  unsigned domain, bus, device, id, subsystem;
  char bus_id[32];
};

// The second version of the record.
struct FabricInfo {
  unsigned version;
  unsigned char cluster[16];
  int status;
  unsigned clique;
  unsigned char state;
  unsigned health;
};

struct Gpu {
  int number;
  // The GPU at the far end of each link, or SWITCH.
  std::vector<int> links;
};

const Nvlinks nvlinks = read_nvlinks();
std::atomic<int> users;

// A GPU whose peers would take more links than it has reaches them through a switch.
const std::vector<Gpu> gpus = [] {
  std::vector<Gpu> all;
  for (const auto& row : nvlinks) {
    Gpu gpu = {int(all.size())};
    for (size_t peer = 0; peer < row.size(); peer++) gpu.links.insert(gpu.links.end(), row[peer] / LINK_GB_PER_S, peer);
    if (gpu.links.size() > MAX_LINKS)
      gpu.links.assign(*std::max_element(row.begin(), row.end()) / LINK_GB_PER_S, SWITCH);
    all.push_back(gpu);
  }
  return all;
}();

template <class T, class Value> int give(T* out, Value value) { return *out = T(value), SUCCESS; }

int give_bus_id(PciInfo* out, int gpu) {
  snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", FIRST_BUS + gpu);
  return SUCCESS;
}

}  // namespace

#define REQUIRE(condition) \
  if (!users || !(condition)) return users ? INVALID_ARGUMENT : UNINITIALIZED

extern "C" {

int nvmlInit_v2() { return users++, SUCCESS; }
int nvmlShutdown() {
  REQUIRE(true);
  return users--, SUCCESS;
}
const char* nvmlErrorString(int) { return "an error of the stand-in"; }
int nvmlDeviceGetCount_v2(unsigned* out) {
  REQUIRE(out);
  return give(out, gpus.size());
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Gpu** out) {
  REQUIRE(index < gpus.size());
  return give(out, &gpus[index]);
}
int nvmlDeviceGetName(const Gpu* gpu, char* out, unsigned room) {
  REQUIRE(gpu);
  return snprintf(out, room, "Stand-in"), SUCCESS;
}
int nvmlDeviceGetCudaComputeCapability(const Gpu* gpu, int* major, int* minor) {
  REQUIRE(gpu);
  return *major = 9, give(minor, 0);
}
int nvmlDeviceGetPciInfo_v3(const Gpu* gpu, PciInfo* out) {
  REQUIRE(gpu);
  return give_bus_id(out, gpu->number);
}
int nvmlDeviceGetP2PStatus(const Gpu* one, const Gpu* other, int capability, int* out) {
  REQUIRE(one && other);
  if (capability == PEER_READS && getenv("STAND_IN_NO_PEER_READS")) return give(out, 1);
  return give(out, !has_peer_access(nvlinks, one->number, other->number));
}
int nvmlDeviceGetGpuFabricInfoV(const Gpu* gpu, FabricInfo* out) {
  REQUIRE(gpu && out);
  if (out->version != (2 << 24 | sizeof *out)) return VERSION_MISMATCH;
  if (gpu->links.empty() || gpu->links[0] != SWITCH) return NOT_SUPPORTED;
  *out = {.version = out->version, .clique = unsigned(nvlink_domain().clique)};
  out->cluster[15] = nvlink_domain().cluster;
  return give(&out->state, getenv("STAND_IN_FABRIC_STARTING") ? FABRIC_IN_PROGRESS : FABRIC_COMPLETED);
}
// UCX does without these two.
int nvmlDeviceGetGpuFabricInfo(const Gpu*, void*) { return NOT_SUPPORTED; }
int nvmlDeviceGetFieldValues(const Gpu*, int, void*) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkState(const Gpu* gpu, unsigned link, int* out) {
  REQUIRE(link < gpu->links.size());
  return give(out, 1);
}
int nvmlDeviceGetNvLinkCapability(const Gpu* gpu, unsigned link, int capability, unsigned* out) {
  REQUIRE(link < gpu->links.size());
  return give(out, capability == 0);
}
int nvmlDeviceGetNvLinkRemoteDeviceType(const Gpu* gpu, unsigned link, int* out) {
  REQUIRE(link < gpu->links.size());
  return give(out, gpu->links[link] == SWITCH ? TO_SWITCH : TO_GPU);
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(const Gpu* gpu, unsigned link, PciInfo* out) {
  REQUIRE(link < gpu->links.size());
  return give_bus_id(out, gpu->links[link]);
}
}
