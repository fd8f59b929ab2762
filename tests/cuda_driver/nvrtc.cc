// A stand-in for NVRTC. It builds the kernel behind the host shim. KERNELS is the folder of the kernel's crate.

#include <nvrtc.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <sstream>
#include <string>

struct _nvrtcProgram {
  std::string source, log, image;
};

// Those of a warp and of a line. The stand-in for hipRTC sets others.
const char* shim_lanes = "32 8";

namespace {

std::string contents(const std::string& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

nvrtcResult give_size(size_t* out, const std::string& bytes) { return *out = bytes.size(), NVRTC_SUCCESS; }
nvrtcResult give(char* out, const std::string& bytes) { return bytes.copy(out, bytes.size()), NVRTC_SUCCESS; }

// The image is empty if the compiler failed.
_nvrtcProgram build(const std::string& body) {
  std::string folder = std::filesystem::temp_directory_path() / "nvrtc-XXXXXX";
  if (!mkdtemp(folder.data())) abort();
  std::ofstream(folder + "/kernel.cc") << body;
  const std::string command =
      "cd '" + folder + "' && '" KERNELS "/host/build' " + shim_lanes + " <kernel.cc >kernel.so 2>log";
  const bool built = system(command.c_str()) == 0;
  const std::string library = contents(folder + "/kernel.so"), log = contents(folder + "/log") + '\0';
  const size_t bytes = library.size();
  std::filesystem::remove_all(folder);
  return {body, log, built ? std::string((const char*)&bytes, sizeof bytes) + library : ""};
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetNumSupportedArchs(int* out) { return *out = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int* out) { return *out = 90, NVRTC_SUCCESS; }
nvrtcResult nvrtcCreateProgram(nvrtcProgram* out, const char* source, const char*, int, const char* const*,
                               const char* const*) {
  return *out = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }

// Programs that differ only in the routines that they omit are built once, with all of them.
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const*) {
  static auto& mutex = *new std::mutex;
  static auto& builds = *new std::map<std::string, std::shared_future<_nvrtcProgram>>;
  const size_t start = program->source.find("#line 1 \"records\"");
  if (start == std::string::npos) return NVRTC_ERROR_INVALID_INPUT;
  const std::string body = program->source.substr(start);
  std::unique_lock lock(mutex);
  const auto built = builds.try_emplace(body, std::async(std::launch::deferred, build, body)).first->second;
  lock.unlock();
  *program = built.get();
  return program->image.empty() ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* out) { return give_size(out, program->log); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* out) { return give(out, program->log); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* out) { return give_size(out, program->image); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* out) { return give(out, program->image); }
