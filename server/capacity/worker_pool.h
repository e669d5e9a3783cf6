#ifndef SHARDPLAN_SERVER_CAPACITY_WORKER_POOL_H_
#define SHARDPLAN_SERVER_CAPACITY_WORKER_POOL_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"

namespace shardplan::server {

// Runs long work off gRPC's threads, which must stay free for short calls and
// health checks. Tasks start in the order in which they were posted.
class WorkerPool {
 public:
  struct Options {
    std::string name;
    int threads;
    int max_queued;  // Owners whose tasks wait for a thread.
  };
  // Tells the tasks of one call or search from those of others.
  using Owner = const void*;

  explicit WorkerPool(Options options);
  // Runs the tasks that are left.
  ~WorkerPool();

  const Options& options() const { return options_; }
  int queued() const;
  int busy() const;

  // Refuses a new owner if the queue is full.
  absl::Status TryPost(Owner owner, std::function<void()> task);
  // For work that was admitted before.
  void Post(Owner owner, std::function<void()> task);

  // Takes the owner's tasks out of the queue and runs them on this thread. It
  // is for work that nobody wants any more, whose tasks only clean up.
  void Flush(Owner owner);

 private:
  struct Task {
    Owner owner;
    std::function<void()> run;
  };

  void Enqueue(Task task);
  void Work();

  const Options options_;
  // Not abseil's mutex, which ThreadSanitizer misreads in Debian's build.
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::map<Owner, int> task_counts_;  // Of those in the queue.
  int busy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_WORKER_POOL_H_
