#include "server/calls/plan_call.h"

#include <utility>

#include "server/codec/sha256.h"

namespace shardplan::server {

// Hashing a long request is too slow for gRPC's thread. The call keeps its
// upload's slot meanwhile, which bounds the requests that wait here.
void PlanCall::OnRequest() {
  handler_.capacity.turns.Post(
      static_cast<Call*>(this),
      [this, self = shared_from_this()] { JoinSearch(); });
}

void PlanCall::OnCancel() {
  LongCall::OnCancel();
  if (has_joined_) LeaveSearch();
}

void PlanCall::JoinSearch() {
  if (const absl::Status wanted = CheckWanted(); !wanted.ok()) {
    FreeSlot();
    return End(wanted);
  }
  Reservation memory(handler_.memory);
  memory.Resize(static_cast<int64_t>(request_.Length()));
  std::string request = Flatten(request_);
  request_.Clear();
  // The search reads the very bytes that are hashed.
  sort_maps_(request);
  // Two methods may be sent the same bytes.
  const std::string key = record_.method().name + Sha256(request);
  FreeSlot();

  const SharedSearches::Joined joined = searches_.Join(
      key, this,
      {deadline_, [this, self = shared_from_this()](const Outcome& outcome) {
         End(outcome);
       }});
  const Metrics& metrics = handler_.environment.metrics;
  if (joined.cached != nullptr) {
    metrics.CountPlanRequest(PlanSource::kCache);
    return End(joined.cached);
  }
  metrics.CountPlanRequest(joined.is_first ? PlanSource::kOwnSearch
                                           : PlanSource::kSharedSearch);
  memory.Resize(0);
  search_ = joined.search;
  if (joined.is_first) StartSearch(std::move(request));
  has_joined_ = true;
  if (!CheckWanted().ok()) LeaveSearch();
}

void PlanCall::StartSearch(std::string request) const {
  Reservation memory(handler_.capacity.plan_request_memory);
  if (!memory.TryResize(std::ssize(request))) {
    return searches_.Finish(*search_, memory.budget().Full());
  }
  // The search may outlive this call.
  SharedSearches& all = searches_;
  const auto search = search_;
  Execute(
      handler_, {std::move(request), std::move(memory)},
      {.id = search.get(),
       .check_wanted = [&all, search] { return all.CheckWanted(*search); },
       .finish = [&all, search](
                     const auto& outcome) { all.Finish(*search, outcome); }});
}

void PlanCall::LeaveSearch() {
  if (!searches_.Leave(*search_, this)) return;
  if (!searches_.CheckWanted(*search_).ok()) {
    handler_.capacity.Flush(search_.get());
  }
  End(CheckWanted());
}

}  // namespace shardplan::server
