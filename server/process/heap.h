// The process's heap. heap.cc replaces operator new and delete with ones that
// report to the thread's MemoryMeter, so only the server's binary links it.
#ifndef SHARDPLAN_SERVER_PROCESS_HEAP_H_
#define SHARDPLAN_SERVER_PROCESS_HEAP_H_

namespace shardplan::server {

// Returns some freed memory to the system, if much has piled up. It asks
// tcmalloc, so under a sanitizer it does nothing.
void TrimHeap();

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_PROCESS_HEAP_H_
