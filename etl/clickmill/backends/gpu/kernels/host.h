// This header emulates the parts of CUDA that the kernels use, so that a host compiler can build them.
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

// Every kernel is called with 14 arguments of 64 bits, and ignores those that it does not declare.
#define WORDS(w) w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13]
typedef long long Word;
typedef void (*Kernel)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

#ifndef HOST_THREADS

// Several tasks may launch at once, so each gets shared memory of its own.
#define __shared__ static thread_local
#define __syncthreads()
static const Index threadIdx{0}, blockIdx{0}, blockDim{1}, gridDim{1};

template <class T> T atomicAdd(T* address, T value) { T old = *address; *address = old + value; return old; }
template <class T> T atomicMin(T* address, T value) { T old = *address; if (value < old) *address = value; return old; }
template <class T> T atomicCAS(T* address, T expected, T value) { T old = *address; if (old == expected) *address = value; return old; }

extern "C" void launch_on_host(Kernel kernel, const Word* arguments) { kernel(WORDS(arguments)); }

#else

#include <mutex>
#include <pthread.h>
#include <thread>
#include <vector>

// The barrier and the shared memory are static, so only one launch may run at a time.
static std::mutex launch_mutex;
static pthread_barrier_t barrier;

#define __shared__ static
#define __syncthreads() pthread_barrier_wait(&barrier)
static thread_local Index threadIdx, blockIdx;
static const Index blockDim{HOST_THREADS}, gridDim{3};

// CUDA's atomics do not order other memory accesses, so these use relaxed ordering too.
template <class T> T atomicAdd(T* address, T value) { return __atomic_fetch_add(address, value, __ATOMIC_RELAXED); }

template <class T> T atomicCAS(T* address, T expected, T value) {
    __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

template <class T> T atomicMin(T* address, T value) {
    T old = __atomic_load_n(address, __ATOMIC_RELAXED);
    while (value < old && !__atomic_compare_exchange_n(address, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
    return old;
}

extern "C" void launch_on_host(Kernel kernel, const Word* arguments) {
    std::lock_guard<std::mutex> lock(launch_mutex);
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
