// Performs a trace's operations through PyTorch's allocator interface, whoever implements it.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>

#include <chrono>
#include <span>

#include "support.h"

namespace vramscope {
namespace {

namespace cache = c10::cuda::CUDACachingAllocator;

// One operation, laid out as `encode` in cli/src/bench/gpu.rs writes it.
struct Op {
  enum : uint16_t { Allocate, Free, RecordStream, EmptyCache, EnterPool, LeavePool, ReleasePool, EndStep } kind;
  uint16_t stream;
  uint32_t slot_or_pool;
  uint64_t size;
};

// PyTorch's own pool of streams has only 32.
c10::cuda::CUDAStream new_stream() {
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
  return c10::cuda::getStreamFromExternal(stream, 0);
}

double perform(std::span<const Op> ops) {
  // Never deleted: freeing what is live at the end is no part of the trace.
  auto& blocks = *new std::vector<c10::DataPtr>;
  std::vector<c10::cuda::CUDAStream> streams{c10::cuda::getDefaultCUDAStream(0)};
  for (const Op& op : ops) {
    while (streams.size() <= op.stream) streams.push_back(new_stream());
    if (blocks.size() <= op.slot_or_pool) blocks.resize(op.slot_or_pool + 1);
  }
  auto* allocator = cache::get();
  uint16_t current = 0;
  auto start = std::chrono::steady_clock::now();
  for (const Op& op : ops) {
    c10::DataPtr& block = blocks[op.slot_or_pool];
    c10::cuda::MempoolId_t pool{0, op.slot_or_pool + 1};
    switch (op.kind) {
      case Op::Allocate:
        if (op.stream != current) c10::cuda::setCurrentCUDAStream(streams[current = op.stream]);
        block = allocator->allocate(op.size);
        break;
      case Op::Free: block.clear(); break;
      case Op::RecordStream: cache::recordStream(block, streams[op.stream]); break;
      case Op::EmptyCache: cache::emptyCache(); break;
      case Op::EnterPool: cache::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; }); break;
      case Op::LeavePool: cache::endAllocateToPool(0, pool); break;
      case Op::ReleasePool: cache::releasePool(0, pool); break;
      case Op::EndStep: break;
    }
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

// Leaves `seconds` alone if memory runs out. Returns null, or why it failed otherwise.
VRAMSCOPE_EXPORT const char* vramscope_replay(const void* ops, size_t bytes, double* seconds) noexcept {
  return failure_of([&] {
    try {
      *seconds = perform({static_cast<const Op*>(ops), bytes / sizeof(Op)});
    } catch (const c10::OutOfMemoryError&) {
    }
  });
}

}  // namespace vramscope
