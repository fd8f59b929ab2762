// What the stand-in runtime tells the suite's check of memory ordering, once `stand_in_observe` has named
// it. executor/tests/suite/ordering/stand_in.rs has the same record. Each function first takes a GPU's ordinal.

#pragma once

#include <cstddef>
#include <cstdint>

struct Observer {
  // No GPU caches this memory.
  void (*allocated_uncached)(int device, const void* start, size_t bytes);
  void (*freed)(int device, const void* start, size_t bytes);
  // A copy between the host and these bytes of a GPU is about to be made.
  void (*copies)(int device, const void* start, size_t bytes, bool to_gpu);
  // Runs a launch on its stream's thread. `routine` is the function of the host shim that takes `Conditions`.
  void (*run)(int device, const char* name, void* routine, const void* arguments, size_t argument_bytes,
              unsigned blocks, unsigned threads);
};

extern "C" void stand_in_observe(const Observer*);
