// The process's heap. heap.cc replaces operator new and delete with ones that
// report to the thread's MemoryMeter, so only the server's binary links it.
#ifndef SHARDPLAN_SERVER_PROCESS_HEAP_H_
#define SHARDPLAN_SERVER_PROCESS_HEAP_H_

#include <cstdint>

namespace shardplan::server {

// These ask tcmalloc. Under a sanitizer, they give 0 and do nothing.

// Allocated and not freed, by any means.
int64_t HeapBytes();
// Returns some freed memory to the system, if much has piled up.
void TrimHeap();

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_PROCESS_HEAP_H_
