#ifndef SHARDPLAN_SERVER_CAPACITY_REPLY_CACHE_H_
#define SHARDPLAN_SERVER_CAPACITY_REPLY_CACHE_H_

#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/capacity/budget.h"

namespace shardplan::server {

// A serialized reply. The calls that send it and the cache share one copy,
// which is charged for until the last of them lets go.
struct Reply {
  std::vector<std::string> chunks;
  Reservation memory;
};

// Keeps the replies that were used last. Not thread-safe.
class ReplyCache {
 public:
  explicit ReplyCache(Budget& budget) : budget_(budget) {}

  // Null if there is none.
  std::shared_ptr<const Reply> Find(const std::string& key);

  // Keeps `reply` if room can be made, and then charges it to the cache's
  // budget in place of its own. Nobody else may be using it yet.
  void Offer(const std::string& key, const std::shared_ptr<Reply>& reply);

 private:
  using Entry = std::pair<std::string, std::shared_ptr<const Reply>>;

  Budget& budget_;
  std::list<Entry> entries_;  // The most recently used first.
  std::map<std::string, std::list<Entry>::iterator> by_key_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_REPLY_CACHE_H_
