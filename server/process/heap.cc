#include "server/process/heap.h"

#include <malloc.h>

#include <cstdlib>
#include <new>

#include "server/capacity/memory_meter.h"
#include "server/limits.h"

#ifdef SHARDPLAN_TCMALLOC
// From tcmalloc's C interface, whose header Debian packages with a profiler.
extern "C" int MallocExtension_GetNumericProperty(const char* property,
                                                  size_t* value);
extern "C" void MallocExtension_ReleaseToSystem(size_t bytes);
#else
static int MallocExtension_GetNumericProperty(const char*, size_t*) {
  return 0;
}
static void MallocExtension_ReleaseToSystem(size_t) {}
#endif

namespace shardplan::server {
namespace {

int64_t Property(const char* name) {
  size_t value = 0;
  MallocExtension_GetNumericProperty(name, &value);
  return static_cast<int64_t>(value);
}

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

int64_t HeapBytes() { return Property("generic.current_allocated_bytes"); }

void TrimHeap() {
  // Keeping some saves page faults, and a small step holds the heap's lock for
  // only a moment.
  constexpr int64_t kKeptBytes = 64 * kMiB;
  constexpr size_t kStepBytes = 32 * kMiB;
  if (Property("tcmalloc.pageheap_free_bytes") > kKeptBytes) {
    MallocExtension_ReleaseToSystem(kStepBytes);
  }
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
