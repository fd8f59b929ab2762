// The integer names that the records use, and the widest unit of memory access.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

struct alignas(16) Line {
  u64 low, high;
};
