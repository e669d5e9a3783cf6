#ifndef SHARDPLAN_SERVER_CALLS_PLAN_CALL_H_
#define SHARDPLAN_SERVER_CALLS_PLAN_CALL_H_

#include <atomic>
#include <memory>
#include <string>

#include "server/calls/long_call.h"

namespace shardplan::server {

// Shares one search and its reply with equal requests. While it waits, it holds
// no thread, no place in a queue and no copy of the request.
class PlanCall final : public LongCall {
 public:
  // Makes equal requests equal bytes.
  using SortMaps = void(std::string& request);

  PlanCall(const CallRecord& record, UploadQueue& uploads, SortMaps* sort_maps)
      : LongCall(record, uploads), sort_maps_(sort_maps) {}

 private:
  void OnRequest() override;
  void OnCancel() override;

  void JoinSearch();
  void StartSearch(std::string request) const;
  void LeaveSearch();

  SortMaps* const sort_maps_;
  SharedSearches& searches_ = handler_.capacity.plan_searches;
  std::shared_ptr<SharedSearches::Search> search_;
  std::atomic<bool> has_joined_ = false;  // Set after `search_`.
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CALLS_PLAN_CALL_H_
