#ifndef SHARDPLAN_SERVER_TRANSPORT_WORKER_POOL_H_
#define SHARDPLAN_SERVER_TRANSPORT_WORKER_POOL_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardplan::server {

// Runs long work off gRPC's threads, which must stay free for short calls and
// health checks. Tasks start in the order in which they were posted.
class WorkerPool {
 public:
  explicit WorkerPool(int threads);
  // Runs the tasks that are left.
  ~WorkerPool();

  int size() const { return static_cast<int>(threads_.size()); }
  void Post(std::function<void()> task);

 private:
  void Work();

  // Not abseil's mutex, which ThreadSanitizer misreads in Debian's build.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

// Work waits only behind work of its own scale.
struct Pools {
  // Milliseconds: long requests, and the parts of long replies.
  WorkerPool turns;
  // Up to seconds: searches for one op or one reshard.
  WorkerPool searches;
  // Up to minutes: whole graphs.
  WorkerPool plans;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_WORKER_POOL_H_
