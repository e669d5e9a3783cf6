#include "server/transport/call.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan::server {
namespace {

// Empties `bytes`. Long ones are handed over, and not held twice.
grpc::Slice TakeBytes(std::string& bytes) {
  if (std::ssize(bytes) < kMiB) return grpc::Slice(std::exchange(bytes, {}));
  auto* const owner = new std::string(std::exchange(bytes, {}));
  return grpc::Slice(
      owner->data(), owner->size(),
      [](void* held) { delete static_cast<std::string*>(held); }, owner);
}

class Call final : public grpc::ServerUnaryReactor {
 public:
  Call(const Method& method, grpc::CallbackServerContext& context,
       const grpc::ByteBuffer& request, grpc::ByteBuffer& response)
      : method_(method),
        context_(context),
        request_(request),
        response_(response) {}

  // Does what is short enough for gRPC's own thread. Returns the outcome if
  // that was all.
  std::optional<grpc::Status> RunInline() {
    method_.metrics.CallStarted();
    const auto size = static_cast<int64_t>(request_.Length());
    if (size > method_.max_request_bytes.value) {
      return Conclude(PastLimit("request", size, "bytes",
                                method_.max_request_bytes,
                                absl::StatusCode::kResourceExhausted));
    }
    if (size >= method_.inline_bytes) return std::nullopt;
    return RunHandler(/*may_search=*/false);
  }

  // Does the rest, and deletes this when gRPC is done with the call.
  void ContinueOnPool() {
    ++method_.open_calls;
    Continue();
  }

 private:
  void OnCancel() override { cancelled_ = true; }
  void OnDone() override {
    --method_.open_calls;
    delete this;
  }

  absl::Status CheckStillWanted() const {
    if (context_.deadline() <= std::chrono::system_clock::now()) {
      return absl::DeadlineExceededError("the call's deadline has passed");
    }
    return cancelled_ || failed_
               ? absl::CancelledError("the call was cancelled")
               : absl::OkStatus();
  }

  // Returns the outcome of `work`, or nothing if it has to go on in the search
  // pool.
  std::optional<absl::Status> Attempt(
      bool may_search,
      absl::FunctionRef<absl::Status(const Stop&)> work) const {
    if (may_search) return work(Stop([this] { return CheckStillWanted(); }));
    bool too_long = false;
    absl::Status status = work(Stop([&too_long] {
      too_long = true;
      return absl::AbortedError("");
    }));
    if (too_long && !status.ok()) return std::nullopt;
    return status;
  }

  bool MaySearchIn(const WorkerPool& pool) const {
    return &pool != &method_.pools.turns;
  }

  absl::Status CallHandler(const Stop& stop) {
    if (!request_.TrySingleSlice(&request_bytes_).ok() &&
        !request_.DumpToSingleSlice(&request_bytes_).ok()) {
      return Invalid("request: got no readable message");
    }
    const absl::string_view request(
        reinterpret_cast<const char*>(request_bytes_.begin()),
        request_bytes_.size());
    ReplyWriter writer(head_, reply_bytes_, method_.max_reply_bytes);
    ASSIGN_OR_RETURN(
        parts_, method_.handler(method_.environment, request, stop, writer));
    return absl::OkStatus();
  }

  // Returns the outcome, unless work remains.
  std::optional<grpc::Status> RunHandler(bool may_search) {
    const std::optional<absl::Status> status = Attempt(
        may_search, [this](const Stop& stop) { return CallHandler(stop); });
    if (!status.has_value()) {
      handler_pool_ = &method_.pools.searches;
      return std::nullopt;
    }
    if (status->ok() && parts_.count > 0) return std::nullopt;
    return Conclude(*status);
  }

  void Continue() {
    if (parts_.count > 0) return StartParts();
    handler_pool_->Post([this] {
      const absl::Status wanted = CheckStillWanted();
      const std::optional<grpc::Status> outcome =
          wanted.ok() ? RunHandler(MaySearchIn(*handler_pool_))
                      : Conclude(wanted);
      outcome.has_value() ? Finish(*outcome) : Continue();
    });
  }

  void StartParts() {
    part_bytes_.resize(parts_.count);
    // The last runner may end the call before this loop does.
    WorkerPool& pool = method_.pools.turns;
    const int runners = std::min(parts_.count, pool.size());
    runners_ = runners;
    for (int i = 0; i < runners; ++i) pool.Post([this] { RunNextPart(); });
  }

  void RunNextPart() {
    const int part = next_part_++;
    if (part < parts_.count && !failed_) {
      return RunPart(part, /*may_search=*/false);
    }
    EndRunner();
  }

  // After one part, a runner queues again behind every other call's.
  void RunPart(int part, bool may_search) {
    std::optional<absl::Status> status =
        Attempt(may_search, [&](const Stop& stop) {
          RETURN_IF_ERROR(CheckStillWanted());
          ReplyWriter writer(part_bytes_[part], reply_bytes_,
                             method_.max_reply_bytes);
          return parts_.write(part, stop, writer);
        });
    if (!status.has_value()) {
      return method_.pools.searches.Post(
          [this, part] { RunPart(part, /*may_search=*/true); });
    }
    if (!status->ok() && !failed_.exchange(true)) failure_ = *std::move(status);
    if (next_part_ >= parts_.count) return EndRunner();
    method_.pools.turns.Post([this] { RunNextPart(); });
  }

  void EndRunner() {
    if (--runners_ == 0) Finish(Conclude(failure_));
  }

  grpc::Status Conclude(const absl::Status& status) {
    if (status.ok()) {
      absl::InlinedVector<grpc::Slice, 1> slices = {TakeBytes(head_)};
      for (std::string& bytes : part_bytes_) slices.push_back(TakeBytes(bytes));
      grpc::ByteBuffer(slices.data(), slices.size()).Swap(&response_);
    }
    const std::chrono::duration<double> elapsed =
        std::chrono::steady_clock::now() - start_;
    method_.metrics.CallEnded(status.code(), elapsed.count());
    return {static_cast<grpc::StatusCode>(status.code()),
            std::string(status.message())};
  }

  const Method& method_;
  grpc::CallbackServerContext& context_;
  const grpc::ByteBuffer& request_;
  grpc::ByteBuffer& response_;
  const std::chrono::steady_clock::time_point start_ =
      std::chrono::steady_clock::now();
  std::atomic<bool> cancelled_ = false;

  WorkerPool* handler_pool_ = &method_.first_pool;
  grpc::Slice request_bytes_;
  std::string head_;
  Parts parts_;
  std::vector<std::string> part_bytes_;
  std::atomic<int64_t> reply_bytes_ = 0;

  std::atomic<int> next_part_ = 0;
  std::atomic<int> runners_ = 0;
  std::atomic<bool> failed_ = false;
  absl::Status failure_;  // Set by the runner that set `failed_`.
};

}  // namespace

grpc::ServerUnaryReactor* StartCall(const Method& method,
                                    grpc::CallbackServerContext& context,
                                    const grpc::ByteBuffer& request,
                                    grpc::ByteBuffer& response) {
  auto call = std::make_unique<Call>(method, context, request, response);
  if (const std::optional<grpc::Status> outcome = call->RunInline()) {
    // gRPC ends any other reactor on a second thread, which would add a third
    // to the cost of a short call.
    grpc::ServerUnaryReactor* const reactor = context.DefaultReactor();
    reactor->Finish(*outcome);
    return reactor;
  }
  call->ContinueOnPool();
  return call.release();
}

}  // namespace shardplan::server
