// What every kernel file starts with.
//
// Each kernel strides over its items, so a grid of any size covers them all. None uses a warp
// primitive, and each takes at most 14 arguments, which are pointers or 64-bit integers. Those rules
// let a host compiler build and launch the same source (see host.h). Constants in capitals that are
// not defined in these files come from source.py.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define KERNEL extern "C" __global__ void
#define FOR_EACH(i, n) \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += (i64)gridDim.x * blockDim.x)
#define FOR_EACH_IN_BLOCK(i, n) for (int i = threadIdx.x; i < (n); i += blockDim.x)

// Reads a word that other threads may be changing, where an out-of-date value does no harm.
#ifdef __CUDACC__
#define RELAXED_LOAD(word) (word)
#else
#define RELAXED_LOAD(word) __atomic_load_n(&(word), __ATOMIC_RELAXED)
#endif
