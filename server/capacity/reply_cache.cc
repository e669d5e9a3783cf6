#include "server/capacity/reply_cache.h"

namespace shardplan::server {

std::shared_ptr<const Reply> ReplyCache::Find(const std::string& key) {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->second;
}

void ReplyCache::Offer(const std::string& key,
                       const std::shared_ptr<Reply>& reply) {
  // What an entry takes beside the reply's bytes.
  constexpr int64_t kEntryBytes = 512;
  const int64_t bytes = reply->memory.bytes() + kEntryBytes;
  if (bytes > budget_.limit_bytes() || by_key_.contains(key)) return;
  Reservation memory(budget_);
  while (!memory.TryResize(bytes)) {
    // The rest is held by evicted replies that are still being sent.
    if (entries_.empty()) return;
    by_key_.erase(entries_.back().first);
    entries_.pop_back();
  }
  reply->memory = std::move(memory);
  entries_.emplace_front(key, reply);
  by_key_[key] = entries_.begin();
}

}  // namespace shardplan::server
