// As much of NVIDIA's driver and of NVRTC as is needed to choose among them. The driver has no GPU,
// and the compiler always fails. RELEASE is that of CUDA, as in 12080, or zero for the toolkit's stubs.

enum { SUCCESS, COMPILATION_FAILED = 6, STUB_LIBRARY = 34, NO_DEVICE = 100 };
enum { STATUS = RELEASE ? SUCCESS : STUB_LIBRARY };

int cuDriverGetVersion(int* out) { return *out = RELEASE, STATUS; }
int cuInit(unsigned flags) { return RELEASE ? NO_DEVICE : STUB_LIBRARY; }

int nvrtcVersion(int* major, int* minor) { return *major = RELEASE / 1000, *minor = RELEASE / 10 % 100, STATUS; }
int nvrtcGetNumSupportedArchs(int* out) { return *out = 3, STATUS; }
int nvrtcGetSupportedArchs(int* out) { return out[0] = RELEASE < 13000 ? 70 : 75, out[1] = 90, out[2] = 990, STATUS; }

int nvrtcCreateProgram() { return STATUS; }
int nvrtcDestroyProgram() { return STATUS; }
int nvrtcCompileProgram() { return COMPILATION_FAILED; }
int nvrtcGetProgramLogSize() { return COMPILATION_FAILED; }
int nvrtcGetProgramLog() { return COMPILATION_FAILED; }
int nvrtcGetCUBINSize() { return COMPILATION_FAILED; }
int nvrtcGetCUBIN() { return COMPILATION_FAILED; }
