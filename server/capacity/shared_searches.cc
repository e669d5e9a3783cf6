#include "server/capacity/shared_searches.h"

#include <algorithm>
#include <utility>

namespace shardplan::server {

struct SharedSearches::Search {
  std::string key;
  std::map<CallerId, Caller> callers;
  bool is_open = true;  // To new callers.
};

SharedSearches::Joined SharedSearches::Join(const std::string& key, CallerId id,
                                            Caller caller) {
  const std::lock_guard lock(mutex_);
  if (auto reply = cache_.Find(key)) return {.cached = std::move(reply)};
  const auto [entry, is_first] = open_.try_emplace(key);
  if (is_first) entry->second = std::make_shared<Search>(Search{key});
  entry->second->callers.emplace(id, std::move(caller));
  return {.search = entry->second, .is_first = is_first};
}

bool SharedSearches::Leave(Search& search, CallerId id) {
  const std::lock_guard lock(mutex_);
  return search.callers.erase(id) > 0;
}

absl::Status SharedSearches::CheckWanted(Search& search) {
  const auto now = std::chrono::system_clock::now();
  const std::lock_guard lock(mutex_);
  if (search.is_open &&
      std::any_of(search.callers.begin(), search.callers.end(),
                  [&](const auto& c) { return c.second.deadline > now; })) {
    return absl::OkStatus();
  }
  Close(search);
  return absl::DeadlineExceededError("the call's deadline has passed");
}

void SharedSearches::Finish(
    Search& search, const absl::StatusOr<std::shared_ptr<Reply>>& outcome) {
  std::unique_lock lock(mutex_);
  // Under one lock, so that a new caller finds the search or its reply.
  if (outcome.ok()) cache_.Offer(search.key, *outcome);
  Close(search);
  const std::map<CallerId, Caller> callers = std::exchange(search.callers, {});
  lock.unlock();
  const Outcome shared = outcome;
  for (const auto& [id, caller] : callers) caller.answer(shared);
}

void SharedSearches::Close(Search& search) {
  if (std::exchange(search.is_open, false)) open_.erase(search.key);
}

}  // namespace shardplan::server
