// Runs a CUDA kernel on the host. Each thread is a fibre, and each warp runs as far as it can before
// the next starts, so that a missing barrier reads stale data. The caller can reverse the order.

#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

using std::fabs;
using std::sqrt;

#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(threads, blocks)
// `extern __shared__ T memory[]` becomes a pointer to a heap block, which the sanitizer guards.
#define memory (*shared_memory)

struct Dimension { unsigned x; };
static Dimension threadIdx, blockIdx, gridDim;

namespace emulate {

enum Wait { SHUFFLE, BARRIER, DONE };
constexpr int STACK = 1 << 16;

struct Thread {
  ucontext_t context;
  Wait wait;
  double offered, published;
};

static std::vector<Thread> threads;
static ucontext_t scheduler;
static bool vote, result;
static void (*body)();

[[noreturn]] static void fail(const char* message) {
  std::fprintf(stderr, "emulated kernel: %s\n", message);
  std::abort();
}

static void pause(Wait wait) {
  threads[threadIdx.x].wait = wait;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

template <class V> V exchange(unsigned mask, V value, unsigned source) {
  if (mask != ~0u) fail("a shuffle names only part of its warp");
  threads[threadIdx.x].offered = value;
  pause(SHUFFLE);
  return threads[source].published;
}

static Wait run_warp(int first, bool reversed) {
  for (;;) {
    for (int n = 0; n < 32; n++) {
      threadIdx.x = first + (reversed ? 31 - n : n);
      swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
    for (int t = first; t < first + 32; t++) {
      if (threads[t].wait != threads[first].wait) fail("the threads of a warp diverge at a wait");
      threads[t].published = threads[t].offered;
    }
    if (threads[first].wait != SHUFFLE) return threads[first].wait;
  }
}

static void run_block(std::vector<char>& stacks, bool reversed) {
  const int warps = threads.size() / 32;
  for (size_t t = 0; t < threads.size(); t++) {
    getcontext(&threads[t].context);
    threads[t].context.uc_stack = {&stacks[t * STACK], 0, STACK};
    makecontext(&threads[t].context, +[] { body(), pause(DONE); }, 0);
  }
  for (int done = 0; !done; result = vote) {
    vote = false;
    for (int n = 0; n < warps; n++) done += run_warp(32 * (reversed ? warps - 1 - n : n), reversed) == DONE;
    if (done && done != warps) fail("only some warps reach a barrier");
  }
}

template <class V> std::string name() {
  if constexpr (std::is_pointer_v<V>) return name<std::remove_cv_t<std::remove_pointer_t<V>>>() + "*";
  else return (std::is_floating_point_v<V> ? "float" : "int") + std::to_string(8 * sizeof(V));
}

template <class... V> std::string signature(void (*)(V...)) { return ((name<V>() + " ") + ...); }

template <class... V, size_t... I> void call(void (*kernel)(V...), void** values, std::index_sequence<I...>) {
  kernel(*static_cast<V*>(values[I])...);
}

template <class... V> void call(void (*kernel)(V...), void** values) {
  call(kernel, values, std::index_sequence_for<V...>());
}

}  // namespace emulate

static void __syncthreads() { emulate::pause(emulate::BARRIER); }

static int __syncthreads_or(int predicate) {
  emulate::vote |= predicate != 0;
  __syncthreads();
  return emulate::result;
}

template <class V> V __shfl_sync(unsigned mask, V value, int lane, int width) {
  return emulate::exchange(mask, value, threadIdx.x / width * width + lane % width);
}

template <class V> V __shfl_xor_sync(unsigned mask, V value, int bits) {
  if (bits >= 32) emulate::fail("a shuffle leaves its warp");
  return emulate::exchange(mask, value, threadIdx.x ^ bits);
}

// Follows the kernel's source, to give Python its signature and a way to launch it.
#define EXPORT(kernel)                                                                      \
  std::remove_reference_t<decltype(memory[0])> (*shared_memory)[];                          \
  extern "C" const char* signature() {                                                      \
    static std::string text = emulate::signature(kernel);                                   \
    return text.c_str();                                                                    \
  }                                                                                         \
  extern "C" void launch(int blocks, int size, int bytes, void** values, int reversed) {    \
    static void** arguments;                                                                \
    arguments = values, gridDim.x = blocks;                                                 \
    emulate::body = [] { emulate::call(kernel, arguments); };                               \
    emulate::threads.resize(size);                                                          \
    static std::vector<char> stacks;                                                        \
    stacks.resize(size * emulate::STACK);                                                   \
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {                            \
      void* block = std::memset(std::malloc(bytes), 0xff, bytes); /* NaN, if read unset */  \
      shared_memory = static_cast<decltype(shared_memory)>(block);                          \
      emulate::run_block(stacks, reversed);                                                 \
      std::free(block);                                                                     \
    }                                                                                       \
  }
