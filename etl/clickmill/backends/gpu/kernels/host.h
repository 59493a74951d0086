// The parts of CUDA that the kernels use, for a host compiler.
//
// By default a launch is a grid of one thread. With -DHOST_THREADS=N, a few blocks run one after
// another, each as N real threads with real atomics, so that a sanitizer can find races.

#include <cmath>

#define __global__
#define __device__
#define __popc __builtin_popcount

struct float4 { float x, y, z, w; };
struct uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };

// The arguments of a kernel are all passed as 64-bit words, and it ignores those that it lacks.
#define WORDS(w) w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13]
typedef long long Word;
typedef void (*Kernel)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

#ifndef HOST_THREADS

// Several tasks may launch at once, so each gets shared memory of its own.
#define __shared__ static thread_local
#define __syncthreads()
static const Index threadIdx{0}, blockIdx{0}, blockDim{1}, gridDim{1};

template <class T> T atomicAdd(T* at, T value) { T old = *at; *at = old + value; return old; }
template <class T> T atomicMin(T* at, T value) { T old = *at; if (value < old) *at = value; return old; }
template <class T> T atomicCAS(T* at, T expected, T value) { T old = *at; if (old == expected) *at = value; return old; }

extern "C" void launch_on_host(Kernel kernel, const Word* arguments) { kernel(WORDS(arguments)); }

#else

#include <mutex>
#include <pthread.h>
#include <thread>
#include <vector>

static std::mutex launching;
static pthread_barrier_t barrier;

#define __shared__ static
#define __syncthreads() pthread_barrier_wait(&barrier)
static thread_local Index threadIdx, blockIdx;
static const Index blockDim{HOST_THREADS}, gridDim{3};

// CUDA's atomics order no other memory, so these are relaxed too.
template <class T> T atomicAdd(T* at, T value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }

template <class T> T atomicCAS(T* at, T expected, T value) {
    __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

template <class T> T atomicMin(T* at, T value) {
    T old = __atomic_load_n(at, __ATOMIC_RELAXED);
    while (value < old && !__atomic_compare_exchange_n(at, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
    return old;
}

extern "C" void launch_on_host(Kernel kernel, const Word* arguments) {
    std::lock_guard<std::mutex> only_launch(launching);
    pthread_barrier_init(&barrier, nullptr, HOST_THREADS);
    std::vector<std::thread> threads;
    for (unsigned thread = 0; thread < HOST_THREADS; thread++)
        threads.emplace_back([=] {
            threadIdx.x = thread;
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
                kernel(WORDS(arguments));
                __syncthreads();  // The next block reuses the shared memory.
            }
        });
    for (std::thread& thread : threads) thread.join();
    pthread_barrier_destroy(&barrier);
}

#endif
