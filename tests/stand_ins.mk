# Builds the stand-ins for CUDA into target/cuda-driver, and those for HIP into target/hip-runtime, which
# then serves as ROCM_PATH. The two share most of their code. INCLUDE is the folder of cuda.h and nvrtc.h;
# HIP's headers are the system's. `.ci/stand_ins` runs this from the repository's root.

CUDA := target/cuda-driver
HIP := target/hip-runtime
OBJECTS := target/stand-in-objects
CXXFLAGS := -std=c++20 -O1 -Wall -Werror -pthread -fPIC -isystem $(INCLUDE) -D__HIP_PLATFORM_AMD__ \
    -DKERNELS='"$(CURDIR)/kernels"'

objects = $(patsubst %,$(OBJECTS)/%.o,$(1))
DRIVER := $(call objects,devices memory streams modules)
LINK = mkdir -p $(@D) && $(CXX) -shared -pthread -Wl,-soname,$(@F) -o $@ $(filter %.o,$^)
HIP_EXPORTS := -Wl,--version-script=tests/hip_runtime/exports.map

.PHONY: cuda hip
cuda: $(addprefix $(CUDA)/,libcuda.so.1 libnvrtc.so.13 libnvidia-ml.so.1 refusals)
hip: $(addprefix $(HIP)/lib/,libamdhip64.so.7 libhiprtc.so.7)

vpath %.cc tests/cuda_driver tests/hip_runtime
$(OBJECTS)/%.o: %.cc $(wildcard tests/cuda_driver/*.h tests/hip_runtime/*.h) tests/stand_ins.mk
	mkdir -p $(@D) && $(CXX) $(CXXFLAGS) -c -o $@ $<

$(CUDA)/libcuda.so.1: $(DRIVER) $(call objects,virtual_memory for_ucx)
	$(LINK) && ln -sf $(@F) $(basename $@)
$(CUDA)/libnvidia-ml.so.1: $(call objects,nvml)
	$(LINK)
$(CUDA)/refusals: $(call objects,refusals) $(CUDA)/libcuda.so.1 $(CUDA)/libnvrtc.so.13
	$(CXX) -pthread -o $@ $^
$(HIP)/lib/libamdhip64.so.7: $(DRIVER) $(call objects,runtime) tests/hip_runtime/exports.map
	$(LINK) $(HIP_EXPORTS)

# The key of msccl's cache has the kernel's source, but not the shim's, so a new shim empties the cache.
$(CUDA)/libnvrtc.so.13: $(call objects,nvrtc) $(wildcard kernels/host/*)
	$(LINK) && ln -sf $(@F) $(basename $@) && rm -rf $(CUDA)/cache
$(HIP)/lib/libhiprtc.so.7: $(call objects,hiprtc nvrtc) $(wildcard kernels/host/*)
	$(LINK) $(HIP_EXPORTS) && rm -rf $(HIP)/cache
