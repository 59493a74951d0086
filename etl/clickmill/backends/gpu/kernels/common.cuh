// This header comes before every kernel file, and defines the types and macros that they share.
//
// All kernels follow three rules, which let a host compiler build and run them too (see host.h):
//
// 1. They use grid-stride loops, so a grid of any size covers all of their items.
// 2. They use no warp primitives.
// 3. They take at most 14 arguments, each of which is a pointer or a 64-bit integer.
//
// Upper-case constants that these files do not define come from source.py.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define KERNEL extern "C" __global__ void

// Spreads the indices below n over all threads of the grid.
#define FOR_EACH(i, n) \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += (i64)gridDim.x * blockDim.x)

// Spreads the indices below n over the threads of one block. Every block visits all of them.
#define FOR_EACH_IN_BLOCK(i, n) for (int i = threadIdx.x; i < (n); i += blockDim.x)

// Reads a word that other threads may be changing, where a stale value does no harm.
#ifdef __CUDACC__
#define RELAXED_LOAD(word) (word)
#else
#define RELAXED_LOAD(word) __atomic_load_n(&(word), __ATOMIC_RELAXED)
#endif
