#include "server/capacity/worker_pool.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/capacity/refusal.h"

namespace shardplan::server {

WorkerPool::WorkerPool(Options options) : options_(std::move(options)) {
  for (int i = 0; i < options_.threads; ++i) {
    threads_.emplace_back([this] { Work(); });
  }
}

WorkerPool::~WorkerPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

int WorkerPool::queued() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(task_counts_.size());
}

int WorkerPool::busy() const {
  const std::lock_guard lock(mutex_);
  return busy_;
}

absl::Status WorkerPool::TryPost(Owner owner, std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  const int idle = options_.threads - busy_;
  if (std::ssize(task_counts_) - idle >= options_.max_queued &&
      !task_counts_.contains(owner)) {
    return Refusal(kQueueFull, "the queue for ", options_.name,
                   " is full, with ", options_.max_queued, " waiting");
  }
  Enqueue({owner, std::move(task)});
  return absl::OkStatus();
}

void WorkerPool::Post(Owner owner, std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  Enqueue({owner, std::move(task)});
}

void WorkerPool::Flush(Owner owner) {
  std::unique_lock lock(mutex_);
  if (task_counts_.erase(owner) == 0) return;
  const auto first = std::stable_partition(
      tasks_.begin(), tasks_.end(),
      [owner](const Task& task) { return task.owner != owner; });
  const std::vector<Task> flushed(std::make_move_iterator(first),
                                  std::make_move_iterator(tasks_.end()));
  tasks_.erase(first, tasks_.end());
  lock.unlock();
  for (const Task& task : flushed) task.run();
}

void WorkerPool::Enqueue(Task task) {
  ++task_counts_[task.owner];
  tasks_.push_back(std::move(task));
  // Under the lock: once it is released, the task may end the last call, and
  // the pool be destroyed while another pool's thread is still here.
  changed_.notify_one();
}

void WorkerPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    if (--task_counts_[task.owner] == 0) task_counts_.erase(task.owner);
    ++busy_;
    lock.unlock();
    std::exchange(task.run, nullptr)();  // Also frees it outside the lock.
    lock.lock();
    --busy_;
  }
}

}  // namespace shardplan::server
