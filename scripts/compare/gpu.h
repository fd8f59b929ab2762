// What bench.cc needs of a device, on NVIDIA GPUs.
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#define CUDA(call) \
  if (cudaError_t code = (call)) fail(#call, cudaGetErrorString(code))

struct Machine {
  std::string name;
  int devices;
};

// Call before any thread starts. Ranks that share a GPU wait for each other, so each needs its own
// hardware queue and room for all its blocks, and no kernel may be loaded late.
inline Machine prepare_machine(int ranks, int most_gpus) {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  int gpus;
  cudaDeviceProp properties;
  CUDA(cudaGetDeviceCount(&gpus));
  CUDA(cudaGetDeviceProperties(&properties, 0));
  gpus = std::min({gpus, most_gpus, ranks});
  if (const int sharing = (ranks + gpus - 1) / gpus; sharing > 1) {
    const unsigned blocks = std::clamp(properties.multiProcessorCount / sharing, 1, 64);
    setenv("NCCL_MAX_CTAS", std::to_string(std::bit_floor(blocks)).c_str(), 0);
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
    setenv("NCCL_NVLS_ENABLE", "0", 0);
  }
  return {properties.name, gpus};
}

__global__ void empty_kernel() {}

// One rank's stream and memory. They last until the process ends.
class Device {
  cudaEvent_t began, ended;

 public:
  cudaStream_t stream;

  explicit Device(int ordinal) {
    CUDA(cudaSetDevice(ordinal));
    // As a trainer's communication stream, it goes before those that compute.
    CUDA(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -1));
    CUDA(cudaEventCreate(&began));
    CUDA(cudaEventCreate(&ended));
    // The driver may queue the first kernels of two new streams one behind the other.
    launch_empty_kernel();
    wait();
  }

  char* allocate(size_t bytes) {
    char* memory;
    CUDA(cudaMalloc(&memory, bytes));
    return memory;
  }

  char* allocate_on_host(size_t bytes) {
    char* memory;
    CUDA(cudaMallocHost(&memory, bytes));
    return memory;
  }

  void wait() { CUDA(cudaStreamSynchronize(stream)); }
  void launch_empty_kernel() { empty_kernel<<<1, 32, 0, stream>>>(); }
  void spoil(void* memory, size_t bytes) { CUDA(cudaMemsetAsync(memory, 0xff, bytes, stream)); }

  void copy(void* to, const void* from, size_t bytes) {
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  }

  // The graph is never destroyed: NCCL would then free memory in its next call, which waits for the
  // peers' kernels on this GPU, which wait for that call.
  Work capture(const Work& work) {
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    work();
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    CUDA(cudaGraphUpload(ready, stream));
    return [=, this] { CUDA(cudaGraphLaunch(ready, stream)); };
  }

  double microseconds(const Work& work) {
    float milliseconds;
    CUDA(cudaEventRecord(began, stream));
    work();
    CUDA(cudaEventRecord(ended, stream));
    CUDA(cudaEventSynchronize(ended));
    CUDA(cudaEventElapsedTime(&milliseconds, began, ended));
    return milliseconds * 1e3;
  }
};

// A GPU draws more power for varied numbers than for zeros, and slows down for it.
__global__ void fill_with_noise(__nv_bfloat16* numbers) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  numbers[at] = float(int(at * 0x9e3779b1u >> 26) - 32);
}

// Matrix products of 8192 cubed in bf16, on a stream of their own.
class Products {
  static constexpr int SIDE = 8192, ELEMENTS = SIDE * SIDE;
  __nv_bfloat16* matrices;
  cublasHandle_t blas;
  cudaStream_t stream;
  cudaEvent_t mark;

 public:
  explicit Products(Device& device) : matrices((__nv_bfloat16*)device.allocate(3ul * ELEMENTS * sizeof *matrices)) {
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaEventCreate(&mark));
    if (cublasCreate(&blas) || cublasSetStream(blas, stream)) fail("cuBLAS", "it cannot start");
    fill_with_noise<<<2 * ELEMENTS / 256, 256, 0, stream>>>(matrices);
    beside(device, 1, [] {});
    device.wait();
  }

  // They run while the device's own stream does `work`, and that stream then waits for them.
  void beside(Device& device, int count, const Work& work) {
    const float one = 1, zero = 0;
    CUDA(cudaEventRecord(mark, device.stream));
    CUDA(cudaStreamWaitEvent(stream, mark));
    while (count--) {
      if (cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, SIDE, SIDE, SIDE, &one, matrices, CUDA_R_16BF, SIDE,
                       matrices + ELEMENTS, CUDA_R_16BF, SIDE, &zero, matrices + 2 * ELEMENTS, CUDA_R_16BF, SIDE,
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT))
        fail("cuBLAS", "a product failed");
    }
    work();
    CUDA(cudaEventRecord(mark, stream));
    CUDA(cudaStreamWaitEvent(device.stream, mark));
  }
};
