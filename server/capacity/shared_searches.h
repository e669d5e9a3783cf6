// Lets callers with equal requests share one search, and keeps recent replies.
#ifndef SHARDPLAN_SERVER_CAPACITY_SHARED_SEARCHES_H_
#define SHARDPLAN_SERVER_CAPACITY_SHARED_SEARCHES_H_

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "server/capacity/budget.h"
#include "server/capacity/reply_cache.h"

namespace shardplan::server {

// Thread-safe. A search belongs to none of its callers: it goes on for as long
// as any of them waits.
class SharedSearches {
 public:
  using Outcome = absl::StatusOr<std::shared_ptr<const Reply>>;
  using CallerId = const void*;

  struct Caller {
    std::chrono::system_clock::time_point deadline;
    // Called once, under no lock, unless the caller leaves first.
    std::function<void(const Outcome&)> answer;
  };

  struct Search;

  struct Joined {
    std::shared_ptr<const Reply>
        cached;  // If set, there is nothing to wait for.
    std::shared_ptr<Search> search;
    // If so, this caller must see to it that the search is run and finished.
    bool is_first = false;
  };

  explicit SharedSearches(Budget& cache_budget) : cache_(cache_budget) {}

  // Equal keys must mean equal replies.
  Joined Join(const std::string& key, CallerId id, Caller caller);

  // Returns whether the caller was still waiting. If so, it gets no answer.
  bool Leave(Search& search, CallerId id);

  // OK while some caller waits whose deadline has not passed. An error is
  // final: later callers begin a new search, so that they never inherit it.
  absl::Status CheckWanted(Search& search);

  // Answers those who wait. Errors are not cached.
  void Finish(Search& search,
              const absl::StatusOr<std::shared_ptr<Reply>>& outcome);

 private:
  void Close(Search& search);

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Search>> open_;  // By key.
  ReplyCache cache_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_SHARED_SEARCHES_H_
