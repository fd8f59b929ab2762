// The parts of a mock installation of PyTorch for ROCm. A macro chooses the part.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(RUNTIME)

__attribute__((constructor)) static void announce(void) { puts("loaded " RUNTIME); }
int hipGetDevice(int* out) { return *out = 0; }
int hipGetDeviceCount(int* out) { return puts("asked " RUNTIME), *out = 0; }

#elif defined(RCCL)

int ncclGetVersion(int* out) { abort(); }

#elif defined(TORCH)

int hipGetDeviceCount(int*), ncclGetVersion(int*);
__attribute__((constructor)) static void start(void) {
  int value;
  hipGetDeviceCount(&value);
  ncclGetVersion(&value);
}

#else

// Each argument is a library to load, or `communicate`, which ends in an error as there is no GPU.
int main(int count, char** arguments) {
  for (int k = 1; k < count; k++) {
    if (strcmp(arguments[k], "communicate") == 0) {
      void* comm;
      ((int (*)(void**, int, const int*))dlsym(RTLD_DEFAULT, "ncclCommInitAll"))(&comm, 1, NULL);
    } else if (!dlopen(arguments[k], RTLD_NOW)) {
      return fputs(dlerror(), stderr), 1;
    }
  }
}

#endif
