// The fixed-width integer types. The device source includes no header, so that NVRTC and hipRTC can compile it without
// a toolkit. The types have Rust's names, because the records that the host shares with the device are generated from
// Rust (kernels/src/records.rs).

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// A *line* is 16 bytes, the most that one thread loads or stores with one instruction. It is not a cache line.
struct alignas(16) Line {
  u64 low, high;
};
