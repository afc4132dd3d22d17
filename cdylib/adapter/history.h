// PyTorch's memory history. The library keeps it; the notes in it are PyTorch's objects.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <mutex>

#include "support.h"

namespace vramscope {

namespace native = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using Context = std::shared_ptr<c10::GatheredContext>;
using Fields = std::vector<std::pair<std::string, std::string>>;
using MempoolId = decltype(native::SegmentInfo::owner_private_pool_id);
using native::RecordContext;

inline PoolId convert(MempoolId pool) { return {pool.first, pool.second}; }

inline std::atomic<RecordContext> recorded_contexts = RecordContext::NEVER;
inline std::atomic<native::CreateContextFn> create_context = nullptr;

// What a thread has asked to have in its notes.
struct Labels {
  ~Labels() { are_gone = true; }
  std::vector<std::string> compile_contexts;
  std::string metadata;
  // An ending thread can still free tensors, from the destructors of its other variables.
  static inline thread_local bool are_gone = false;
};
inline thread_local Labels labels;

// Gathers the caller's context, for the notes that are made during one call. Gathering may take the
// GIL, so it is done before the library takes any lock.
class Gathered {
 public:
  explicit Gathered(RecordContext from) {
    if (recorded_contexts.load(std::memory_order_relaxed) < from) return;
    if (auto create = create_context.load()) context_ = create();
    if (context_) outer_ = std::exchange(current_, &context_);
  }
  Gathered(const Gathered&) = delete;
  ~Gathered() {
    if (context_) current_ = outer_;
  }
  static Context current() { return current_ ? *current_ : nullptr; }

 private:
  static inline thread_local Context* current_ = nullptr;
  Context context_, *outer_ = nullptr;
};

struct Note {
  Context context = Gathered::current();
  bool entries_have_contexts = recorded_contexts >= RecordContext::ALLOC;
  std::string compile_context =
      Labels::are_gone || labels.compile_contexts.empty() ? "N/A" : labels.compile_contexts.back();
  std::string metadata = Labels::are_gone ? "" : labels.metadata;
  time_t microseconds = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  Fields fields;
};

inline Context context_of(const Note* note) { return note ? note->context : nullptr; }

inline native::TraceEntry convert(const Entry& entry) {
  const Note& note = *entry.note;
  Context context = note.context ? note.context : context_of(entry.first_note);
  native::TraceEntry theirs(static_cast<native::TraceEntry::Action>(entry.action),
                            static_cast<DeviceIndex>(entry.device), entry.address, entry.size,
                            static_cast<cudaStream_t>(entry.stream), {entry.pool._0, entry.pool._1},
                            c10::getApproximateTime(), note.entries_have_contexts ? context : nullptr,
                            note.compile_context);
#if HAS_USER_METADATA
  theirs.user_metadata_ = note.metadata;
#endif
  return theirs;
}

inline Callbacks<native::AllocatorTraceTracker>& trackers = *new Callbacks<native::AllocatorTraceTracker>;

inline void track(const Entry* entry) noexcept {
  for (auto& tracker : trackers.all()) {
    // The pool is in the middle of a change, which it must finish.
    if (auto why = failure_of([&] { tracker(convert(*entry)); })) {
      vramscope_private_say_failed("a trace tracker", why);
    }
  }
}

class History : public native::CUDAAllocator {
 public:
  bool isHistoryEnabled() override { return is_on_; }
  void recordHistory(bool on, native::CreateContextFn create, size_t capacity, RecordContext when,
                     bool clear SINCE_2_11(const std::vector<std::string>& skipped)) override {
    TORCH_CHECK(!on || when == RecordContext::NEVER || create, "a context needs a recorder");
    uint32_t mask = bits_of(SINCE_2_11_OR(skipped, {}));
    call(vramscope_private_record_history, Recording{on, clear, mask, capacity});
    create_context = on ? create : nullptr;
    recorded_contexts = on ? when : RecordContext::NEVER;
    is_on_ = on;
  }
  void attachAllocatorTraceTracker(native::AllocatorTraceTracker tracker) override {
    trackers.add(std::move(tracker));
    call(vramscope_private_start_tracking);
  }
  void recordAnnotation(const Fields& fields) override {
    if (!is_on_) return;
    DeviceIndex device = c10::cuda::current_device();
    call(vramscope_private_add_annotation, device, own(Note{.fields = fields}));
  }
  void pushCompileContext(std::string& name) override {
    if (is_on_) labels.compile_contexts.push_back(name);
  }
  void popCompileContext() override {
    if (!labels.compile_contexts.empty()) labels.compile_contexts.pop_back();
  }
#if HAS_USER_METADATA
  void setUserMetadata(const std::string& metadata) override { labels.metadata = metadata; }
  std::string getUserMetadata() override { return labels.metadata; }
#endif
#if HAS_POINTER_CONTEXTS
  Context getContextForPointer(const void* address) override {
    Context context;
    auto copy = [](void* to, const Note* note) noexcept { *static_cast<Context*>(to) = context_of(note); };
    call(vramscope_private_note_of_block, const_cast<void*>(address), +copy, &context);
    return context;
  }
#endif
#if HAS_ANNOTATIONS
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* address, const std::string& metadata) override {
    Gathered gathered(RecordContext::ALLOC);
    auto restore = c10::make_scope_exit([old = std::exchange(labels.metadata, metadata)] { labels.metadata = old; });
    call(vramscope_private_annotate_block, const_cast<void*>(address));
  }
#endif

 private:
  static uint32_t bits_of(const std::vector<std::string>& actions) {
    uint32_t bits = 0;
    for ([[maybe_unused]] auto& name : actions) {
      bits |= SINCE_2_11_OR(1u << c10::CachingDeviceAllocator::parseTraceEntryAction(name), 0);
    }
    return bits;
  }

  std::atomic<bool> is_on_ = false;
};

}  // namespace vramscope
