// A stand-in for hipRTC, over the one for NVRTC. It builds the kernel for the host with the target's lanes.

#include <nvrtc.h>

#include <mutex>
#include <string>

extern const char* shim_lanes;

extern "C" {

// The shim's primitives are global, so the namespace that encloses the source for hipRTC is left out.
nvrtcResult hiprtcCreateProgram(nvrtcProgram* out, const char* source, const char* name, int, const char**,
                                const char**) {
  const std::string text = source;
  if (!text.starts_with("namespace msccl {") || !text.ends_with("}\n")) return NVRTC_ERROR_INVALID_INPUT;
  return nvrtcCreateProgram(out, text.substr(0, text.size() - 2).c_str(), name, 0, nullptr, nullptr);
}

// All of a stand-in's GPUs are of one target.
nvrtcResult hiprtcCompileProgram(nvrtcProgram program, int count, const char** options) {
  static std::once_flag once;
  for (int k = 0; k < count; k++) {
    const std::string option = options[k];
    if (!option.starts_with("--offload-arch=")) continue;
    std::call_once(once, [&] {
      const bool is_wide = option.starts_with("--offload-arch=gfx9");
      shim_lanes = is_wide ? "64 4" : "32 4";
    });
    return nvrtcCompileProgram(program, count, options);
  }
  return NVRTC_ERROR_INVALID_OPTION;
}

nvrtcResult hiprtcDestroyProgram(nvrtcProgram* program) { return nvrtcDestroyProgram(program); }
nvrtcResult hiprtcGetProgramLogSize(nvrtcProgram program, size_t* out) { return nvrtcGetProgramLogSize(program, out); }
nvrtcResult hiprtcGetProgramLog(nvrtcProgram program, char* out) { return nvrtcGetProgramLog(program, out); }
nvrtcResult hiprtcGetCodeSize(nvrtcProgram program, size_t* out) { return nvrtcGetCUBINSize(program, out); }
nvrtcResult hiprtcGetCode(nvrtcProgram program, char* out) { return nvrtcGetCUBIN(program, out); }
}
