#include "server/process/heap.h"

#include <malloc.h>

#include <cstdlib>
#include <new>

#include "server/capacity/memory_meter.h"
#include "server/constants/limits.h"

#ifdef SHARDPLAN_TCMALLOC
// From tcmalloc's C interface, whose header Debian packages with a profiler.
extern "C" int MallocExtension_GetNumericProperty(const char* property,
                                                  size_t* value);
extern "C" void MallocExtension_ReleaseToSystem(size_t bytes);
#endif

namespace shardplan::server {
namespace {

// Out of line, so that threads without a meter pay only for one test.
[[gnu::noinline]] void Report(void* block, int64_t sign) {
  MemoryMeter::Current()->Count(
      sign * static_cast<int64_t>(malloc_usable_size(block)));
}

// The block is counted before it is touched, and so before it takes memory.
void* Allocate(size_t bytes) noexcept {
  void* const block = std::malloc(bytes);
  if (MemoryMeter::Current() != nullptr) Report(block, 1);
  return block;
}

void* AllocateOrThrow(size_t bytes) {
  void* const block = Allocate(bytes);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

void Free(void* block) noexcept {
  if (MemoryMeter::Current() != nullptr) Report(block, -1);
  std::free(block);
}

}  // namespace

void TrimHeap() {
#ifdef SHARDPLAN_TCMALLOC
  // Keeping some saves page faults, and releasing a little at a time holds the
  // heap's lock for only a moment.
  size_t free_bytes = 0;
  MallocExtension_GetNumericProperty("tcmalloc.pageheap_free_bytes",
                                     &free_bytes);
  if (free_bytes > 64 * kMiB) MallocExtension_ReleaseToSystem(32 * kMiB);
#endif
}

}  // namespace shardplan::server

using shardplan::server::Allocate;
using shardplan::server::AllocateOrThrow;
using shardplan::server::Free;

void* operator new(size_t bytes) { return AllocateOrThrow(bytes); }
void* operator new[](size_t bytes) { return AllocateOrThrow(bytes); }
void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return Allocate(bytes);
}
void* operator new[](size_t bytes, const std::nothrow_t&) noexcept {
  return Allocate(bytes);
}
void operator delete(void* block) noexcept { Free(block); }
void operator delete[](void* block) noexcept { Free(block); }
void operator delete(void* block, size_t) noexcept { Free(block); }
void operator delete[](void* block, size_t) noexcept { Free(block); }
