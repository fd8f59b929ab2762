// A stand-in for NVML that poses as the machine of `machine.h`. It returns the errors that NVML's
// manual gives for a call before nvmlInit, a wrong handle or link, and a buffer that is too small.
// Its types are declared here, from the manual, so that they also check those of the binding.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, INSUFFICIENT_SIZE = 7 };
enum { MAX_LINKS = 18, LINK_STATE = 165, C2C_COUNT = 170, C2C_STATUS, C2C_MAX_BW };

typedef struct {
  const char* bus_id;
  int type, up;
} Link;
typedef struct {
  const char *name, *bus_id;
  int sm, denied, peer_access, c2c_links;
  Link links[MAX_LINKS];
} Gpu;
typedef struct {
  char legacy[16];
  unsigned domain, bus, device, id, subsystem;
  char bus_id[32];
} PciInfo;
typedef struct {
  unsigned field, scope;
  long long timestamp, latency;
  int type, status;
  union {
    double real;
    unsigned integer;
  } value;
} Field;

// It defines `gpus`, COUNT and INIT_STATUS, and OLD_DRIVER for one that lacks newer functions.
#include "machine.h"

static int users;

__attribute__((destructor)) static void check_that_every_user_left(void) {
  if (users) abort();
}

#define CHECK(gpu)                  \
  if (!users) return UNINITIALIZED; \
  if (gpu < gpus || gpu >= gpus + COUNT || gpu->denied) return INVALID_ARGUMENT
#define CHECK_LINK(gpu, link)                      \
  CHECK(gpu);                                      \
  if (!gpu->links[0].bus_id) return NOT_SUPPORTED; \
  if (link >= MAX_LINKS || !gpu->links[link].bus_id) return INVALID_ARGUMENT
#define GIVE(out, value) return *(out) = (value), SUCCESS

static int give_text(char* out, unsigned room, const char* start, const char* rest) {
  return (unsigned)snprintf(out, room, "%s%s", start, rest) < room ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlInit_v2(void) { return INIT_STATUS ? INIT_STATUS : (users++, SUCCESS); }
int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }
int nvmlDeviceGetCount_v2(unsigned* out) { return users ? (*out = COUNT, SUCCESS) : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Gpu** out) {
  if (!users) return UNINITIALIZED;
  if (index >= COUNT) return INVALID_ARGUMENT;
  if (gpus[index].denied) return NO_PERMISSION;
  GIVE(out, &gpus[index]);
}
int nvmlDeviceGetName(const Gpu* gpu, char* out, unsigned room) {
  CHECK(gpu);
  return give_text(out, room, "", gpu->name);
}
int nvmlDeviceGetUUID(const Gpu* gpu, char* out, unsigned room) {
  CHECK(gpu);
  return give_text(out, room, "GPU-", gpu->bus_id + 9);
}
int nvmlDeviceGetCudaComputeCapability(const Gpu* gpu, int* major, int* minor) {
  CHECK(gpu);
  *major = gpu->sm / 10;
  GIVE(minor, gpu->sm % 10);
}
int nvmlDeviceGetPciInfo_v3(const Gpu* gpu, PciInfo* out) {
  CHECK(gpu);
  return give_text(out->bus_id, sizeof out->bus_id, "", gpu->bus_id);
}
int nvmlDeviceGetP2PStatus(const Gpu* one, const Gpu* other, int capability, int* out) {
  CHECK(one);
  CHECK(other);
  if (capability > 4) return INVALID_ARGUMENT;
  GIVE(out, !one->peer_access);
}

int nvmlDeviceGetNvLinkCapability(const Gpu* gpu, unsigned link, int capability, unsigned* out) {
  CHECK_LINK(gpu, link);
  GIVE(out, capability == 0);
}
int nvmlDeviceGetNvLinkState(const Gpu* gpu, unsigned link, int* out) {
  CHECK_LINK(gpu, link);
  // NCCL does not rely on this call from Hopper on, so neither may detection.
  if (gpu->sm >= 90) return NOT_SUPPORTED;
  GIVE(out, gpu->links[link].up);
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(const Gpu* gpu, unsigned link, PciInfo* out) {
  CHECK_LINK(gpu, link);
  return give_text(out->bus_id, sizeof out->bus_id, "", gpu->links[link].bus_id);
}
#ifndef OLD_DRIVER
int nvmlDeviceGetNvLinkRemoteDeviceType(const Gpu* gpu, unsigned link, int* out) {
  CHECK_LINK(gpu, link);
  GIVE(out, gpu->links[link].type);
}
#endif

static int read_field(const Gpu* gpu, unsigned field, unsigned scope, unsigned* out) {
  if (field == LINK_STATE && gpu->sm >= 90) {
    CHECK_LINK(gpu, scope);
    GIVE(out, gpu->links[scope].up);
  }
  if (field < C2C_COUNT || field > C2C_MAX_BW || !gpu->c2c_links) return NOT_SUPPORTED;
  if (field == C2C_COUNT) GIVE(out, gpu->c2c_links);
  if (scope >= (unsigned)gpu->c2c_links) return INVALID_ARGUMENT;
  GIVE(out, field == C2C_STATUS ? 1 : 45000);
}
// The value of a field that fails is undefined, so here it looks like a link that is up.
int nvmlDeviceGetFieldValues(const Gpu* gpu, int count, Field* fields) {
  CHECK(gpu);
  for (Field* it = fields; it < fields + count; it++) {
    it->value.integer = 1;
    it->status = read_field(gpu, it->field, it->scope, &it->value.integer);
  }
  return SUCCESS;
}
