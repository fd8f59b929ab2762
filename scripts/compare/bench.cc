// The half of compare.py that times one library at one rank count, with a thread for each rank.
//
//   bench LIBRARY RANKS MOST_GPUS CALLS < cases
//
// A case is a line: COLLECTIVE f32|bf16 eager|graph|chained|beside plain|windows out|in BYTES. Once the ranks have
// met, it prints `= VERSION DEVICES NAME`, and then `= MICROSECONDS WRONG` for each case. The mark
// sets these lines apart from what the library prints.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "nccl.h"

using Work = std::function<void()>;

// Runs no destructor, since other ranks may be waiting for this one.
[[noreturn]] static void fail(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  _Exit(1);
}

#ifdef ON_CPU
#include "cpu.h"
#else
#include "gpu.h"
#endif

static void* library;

static void* symbol(const char* name) {
  void* found = dlsym(library, name);
  if (!found) fail(name, "the library lacks it");
  return found;
}

#define FUNCTION(name)                                        \
  ([] {                                                       \
    static const auto found = (decltype(&name))symbol(#name); \
    return found;                                             \
  }())
#define NCCL(name, ...) check(#name, FUNCTION(name)(__VA_ARGS__))

static void check(const char* name, ncclResult_t result) {
  if (result == ncclSuccess) return;
  const std::string kind = FUNCTION(ncclGetErrorString)(result);
  fail(name, (kind + ": " + FUNCTION(ncclGetLastError)(nullptr)).c_str());
}

enum class Collective { AllReduce, AllGather, ReduceScatter, AllToAll };

struct Case {
  Collective collective;
  bool bf16, graph, chained, beside, windows, in_place;
  // Of a rank's larger buffer, before it is rounded down to whole elements or shares.
  size_t bytes;
};

static std::vector<Case> read_cases() {
  const std::vector<std::string> names = {"allreduce", "allgather", "reducescatter", "alltoall"};
  std::vector<Case> cases;
  std::string name, type, mode, buffers, placement;
  for (size_t bytes; std::cin >> name >> type >> mode >> buffers >> placement >> bytes;) {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) fail(name.c_str(), "no such collective");
    cases.push_back({Collective(found - names.begin()), type == "bf16", mode == "graph" || mode == "chained",
                     mode == "chained", mode == "beside", buffers == "windows", placement == "in", bytes});
  }
  return cases;
}

// A case's buffers and values, as one rank sees them. Lengths and offsets are in elements.
struct Data {
  Collective collective;
  int rank, ranks;
  size_t width, share, inputs, outputs;
  uint32_t mask;

  Data(const Case& it, int rank, int ranks)
      : collective(it.collective), rank(rank), ranks(ranks), width(it.bf16 ? 2 : 4) {
    share = it.bytes / width / ranks;
    const size_t whole = collective == Collective::AllReduce ? it.bytes / width : share * ranks;
    inputs = collective == Collective::AllGather ? share : whole;
    outputs = collective == Collective::ReduceScatter ? share : whole;
    // Whole numbers whose sum the type holds exactly, in any order.
    mask = std::bit_floor((it.bf16 ? 1u << 8 : 1u << 24) / ranks) - 1;
  }

  uint32_t input(int owner, size_t at, uint32_t salt) const {
    const uint32_t mixed = (uint32_t(at) + salt * 7919 + owner * 0x3779b1u) * 0x85ebca6bu;
    return ((mixed ^ mixed >> 15) & mask) + 1;
  }

  uint32_t output(size_t at, uint32_t salt) const {
    if (collective == Collective::AllGather) return input(at / share, at % share, salt);
    if (collective == Collective::AllToAll) return input(at / share, rank * share + at % share, salt);
    if (collective == Collective::ReduceScatter) at += rank * share;
    uint32_t sum = 0;
    for (int owner = 0; owner < ranks; owner++) sum += input(owner, at, salt);
    return sum;
  }

  uint32_t bits(uint32_t value) const { return std::bit_cast<uint32_t>(float(value)) >> (32 - 8 * width); }

  void store(char* to, size_t at, uint32_t value) const {
    if (width == 2) ((uint16_t*)to)[at] = bits(value);
    else ((uint32_t*)to)[at] = bits(value);
  }

  bool holds(const char* from, size_t at, uint32_t value) const {
    return (width == 2 ? ((const uint16_t*)from)[at] : ((const uint32_t*)from)[at]) == bits(value);
  }
};

constexpr int ROUNDS = 7;

// What the ranks share.
struct Run {
  int ranks;
  // In each round of a size up to 1 MiB.
  int calls;
  size_t buffer_bytes;
  ncclUniqueId id;
  std::barrier<> barrier{ranks};
  std::vector<double> times = std::vector<double>(ranks);
  std::atomic<size_t> wrong{0};
};

class Rank {
  Run& run;
  const int rank;
  Device device;
  ncclComm_t comm;
  char *host, *plain[2], *windows[2] = {};
  std::optional<Products> products;

  // Afterwards the device is idle, so a call that waits for all its work cannot deadlock.
  void settle() {
    device.wait();
    run.barrier.arrive_and_wait();
  }

  void register_windows() {
    for (char*& buffer : windows) {
      ncclWindow_t window;
      NCCL(ncclMemAlloc, (void**)&buffer, run.buffer_bytes);
      NCCL(ncclCommWindowRegister, comm, buffer, run.buffer_bytes, &window, NCCL_WIN_COLL_SYMMETRIC);
      if (!window) fail("ncclCommWindowRegister", "the library has no windows on this machine");
    }
    settle();
  }

  void call(const Data& data, const char* in, char* out) {
    const ncclDataType_t type = data.width == 2 ? ncclBfloat16 : ncclFloat32;
    const cudaStream_t stream = device.stream;
    switch (data.collective) {
      case Collective::AllReduce: return NCCL(ncclAllReduce, in, out, data.inputs, type, ncclSum, comm, stream);
      case Collective::AllGather: return NCCL(ncclAllGather, in, out, data.share, type, comm, stream);
      case Collective::ReduceScatter: return NCCL(ncclReduceScatter, in, out, data.share, type, ncclSum, comm, stream);
      case Collective::AllToAll: return NCCL(ncclAlltoAll, in, out, data.share, type, comm, stream);
    }
  }

  void checked_call(const Data& data, char* in, char* out, uint32_t salt) {
    for (size_t at = 0; at < data.inputs; at++) data.store(host, at, data.input(rank, at, salt));
    device.spoil(out, data.outputs * data.width);
    device.copy(in, host, data.inputs * data.width);
    settle();
    call(data, in, out);
    settle();
    device.copy(host, out, data.outputs * data.width);
    device.wait();
    size_t wrong = 0;
    for (size_t at = 0; at < data.outputs; at++) wrong += !data.holds(host, at, data.output(at, salt));
    run.wrong += wrong;
    ncclResult_t late;
    NCCL(ncclCommGetAsyncError, comm, &late);
    check("a call", late);
    settle();
  }

  // The median, over the rounds after the first, of the slowest rank's time.
  double time(const Work& work) {
    std::vector<double> rounds;
    for (int round = 0; round <= ROUNDS; round++) {
      settle();
      run.times[rank] = device.microseconds(work);
      run.barrier.arrive_and_wait();
      rounds.push_back(*std::max_element(run.times.begin(), run.times.end()));
    }
    std::sort(rounds.begin() + 1, rounds.end());
    return rounds[1 + ROUNDS / 2];
  }

  // What `batch` adds to as many of rank 0's products as it has calls. The two kinds of round take turns, since the
  // GPU's clock follows its temperature.
  double added_time(const Work& batch, int calls) {
    if (rank == 0 && !products) products.emplace(device);
    const auto round = [&](const Work& work) {
      settle();
      return device.microseconds([&] { rank == 0 ? products->beside(device, calls, work) : work(); });
    };
    std::vector<double> added;
    for (int turn = 0; turn <= 3 * ROUNDS; turn++) {
      const double alone = round([] {});
      added.push_back(round(batch) - alone);
    }
    settle();
    std::sort(added.begin() + 1, added.end());
    return added[1 + 3 * ROUNDS / 2];
  }

 public:
  Rank(Run& run, int rank, int ordinal) : run(run), rank(rank), device(ordinal) {
    host = device.allocate_on_host(run.buffer_bytes);
    NCCL(ncclCommInitRank, &comm, run.ranks, run.id, rank);
    for (char*& buffer : plain) buffer = device.allocate(run.buffer_bytes);
    settle();
  }

  void measure(const Case& it, uint32_t number) {
    if (it.windows && !windows[0]) register_windows();
    const Data data(it, rank, run.ranks);
    char** buffers = it.windows ? windows : plain;
    char *in = buffers[0], *out = buffers[!it.in_place];
    if (it.in_place && data.inputs != data.outputs) {
      (data.inputs < data.outputs ? in : out) += rank * data.share * data.width;
    }
    const int calls = it.bytes <= 1 << 20 ? run.calls : (run.calls + 9) / 10;
    const Work batch = [&] {
      for (int i = 0; i < calls; i++) {
        if (it.chained) device.launch_empty_kernel();
        call(data, in, out);
      }
    };
    checked_call(data, in, out, 2 * number);
    const double microseconds =
        (it.beside ? added_time(batch, calls) : time(it.graph ? device.capture(batch) : batch)) / calls;
    checked_call(data, in, out, 2 * number + 1);
    if (rank == 0) printf("= %.3f %zu\n", microseconds, run.wrong.exchange(0));
  }
};

int main(int argc, char** argv) {
  if (argc != 5) fail("usage", "bench LIBRARY RANKS MOST_GPUS CALLS < cases");
  setvbuf(stdout, nullptr, _IOLBF, 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  const std::vector<Case> cases = read_cases();
  const int ranks = atoi(argv[2]);
  const Machine machine = prepare_machine(ranks, atoi(argv[3]));
  library = dlopen(argv[1], RTLD_NOW);
  if (!library) fail("dlopen", dlerror());

  size_t largest = 0;
  for (const Case& it : cases) largest = std::max(largest, it.bytes);
  constexpr size_t PAGE = 2 << 20;
  Run run{ranks, atoi(argv[4]), (largest + PAGE - 1) / PAGE * PAGE, {}};
  int version;
  NCCL(ncclGetVersion, &version);
  NCCL(ncclGetUniqueId, &run.id);

  std::vector<std::thread> threads;
  for (int number = 0; number < ranks; number++) {
    threads.emplace_back([&, number] {
      Rank rank(run, number, number % machine.devices);
      if (number == 0) printf("= %d %d %s\n", version, machine.devices, machine.name.c_str());
      for (size_t at = 0; at < cases.size(); at++) rank.measure(cases[at], at);
    });
  }
  for (std::thread& thread : threads) thread.join();
  _Exit(0);
}
