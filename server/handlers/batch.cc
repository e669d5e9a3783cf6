#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "core/base/status_macros.h"
#include "server/codec/wire.h"
#include "server/constants/limits.h"
#include "server/handlers/handlers.h"
#include "server/handlers/inference.h"

namespace shardplan::server {
namespace {

class Batch {
 public:
  explicit Batch(const Environment& environment) : environment_(environment) {}

  // Finds the items without parsing them, and groups them into parts. So they
  // are counted before they cost memory, are parsed in parallel, and fail alone
  // even if malformed.
  absl::Status Split(absl::string_view bytes) {
    using Request = v1::BatchInferSpmdRequest;
    int64_t count = 0;
    RETURN_IF_ERROR(ForEachField<Request>(bytes, [&](const WireField& field) {
      if (field.number != Request::kRequestsFieldNumber || !field.payload) {
        return UnknownField(field.number, Request::descriptor()->name());
      }
      if (++count <= kMaxBatchItems.value) Add(*field.payload);
      return absl::OkStatus();
    }));
    if (count > kMaxBatchItems.value) {
      return PastLimit("requests", count, "items", kMaxBatchItems,
                       absl::StatusCode::kResourceExhausted);
    }
    return absl::OkStatus();
  }

  int part_count() const { return static_cast<int>(parts_.size()); }

  absl::Status Write(int index, const Stop& call_stop, ReplyWriter& writer) {
    // Unlike an item's own errors, this one concerns the whole call.
    absl::Status interruption;
    const Stop stop([&] {
      interruption.Update(call_stop.Check());
      if (interruption.ok()) interruption = CountWork();
      return interruption;
    });
    Inferrer inferrer(environment_);
    auto& one_result = inferrer.New<v1::BatchInferSpmdResponse>();
    auto& result = *one_result.add_results();
    for (Part& part = parts_[index]; part.answered < part.items.size();
         ++part.answered) {
      const auto response = inferrer.Answer(part.items[part.answered], stop);
      RETURN_IF_ERROR(interruption);
      if (response.ok()) {
        result.unsafe_arena_set_allocated_response(*response);
      } else {
        const absl::Status& error = response.status();
        environment_.metrics.CountFailedBatchItem(error.code());
        result.mutable_error()->set_code(static_cast<int>(error.code()));
        result.mutable_error()->set_message(std::string(error.message()));
      }
      RETURN_IF_ERROR(writer.Append(one_result));
    }
    return absl::OkStatus();
  }

 private:
  struct Part {
    std::vector<absl::string_view> items;
    size_t bytes = 0;
    size_t answered = 0;
  };

  void Add(absl::string_view item) {
    constexpr size_t kPartItems = 128;
    constexpr size_t kPartBytes = 32 * kKiB;
    if (parts_.empty() || parts_.back().items.size() == kPartItems ||
        parts_.back().bytes >= kPartBytes) {
      parts_.emplace_back().items.reserve(kPartItems);
    }
    parts_.back().bytes += item.size();
    parts_.back().items.push_back(item);
  }

  // A search polls at fixed points of its work, so whether the total passes the
  // limit does not depend on the order in which the parts run.
  absl::Status CountWork() {
    const int64_t work = work_ += WorkMeter::kUnitsPerPoll;
    if (work <= kMaxBatchWork.value) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(
        "requests: got searches that together need more work than ",
        kMaxBatchWork.name, ", which is ", kMaxBatchWork.value,
        "; send fewer in one batch"));
  }

  const Environment& environment_;
  std::vector<Part> parts_;
  std::atomic<int64_t> work_ = 0;
};

}  // namespace

absl::StatusOr<Parts> HandleBatchInferSpmd(const Environment& environment,
                                           absl::string_view request,
                                           const Stop& /*stop*/,
                                           ReplyWriter& /*writer*/) {
  const auto batch = std::make_shared<Batch>(environment);
  RETURN_IF_ERROR(batch->Split(request));
  return Parts{batch->part_count(),
               [batch](int part, const Stop& stop, ReplyWriter& writer) {
                 return batch->Write(part, stop, writer);
               }};
}

}  // namespace shardplan::server
