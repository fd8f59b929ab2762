// What bench.cc needs of a device, on msccl's CPU back end, where a call has ended when it returns.
#include <chrono>

struct Machine {
  std::string name;
  int devices;
};

inline Machine prepare_machine(int, int) {
  setenv("MSCCL_BACKEND", "cpu", 1);
  return {"CPU", 1};
}

struct Device {
  cudaStream_t stream = nullptr;

  explicit Device(int) {}
  char* allocate(size_t bytes) { return new char[bytes]; }
  char* allocate_on_host(size_t bytes) { return allocate(bytes); }
  void wait() {}
  void launch_empty_kernel() {}
  void spoil(void* memory, size_t bytes) { memset(memory, 0xff, bytes); }
  void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
  Work capture(const Work&) { fail("graph", "the CPU has no graphs"); }

  double microseconds(const Work& work) {
    const auto began = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - began).count();
  }
};

struct Products {
  explicit Products(Device&) { fail("beside", "it needs a GPU"); }
  void beside(Device&, int, const Work&) {}
};
