#include "server/transport/call.h"

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/codec/sha256.h"
#include "server/codec/sort_maps.h"

namespace shardplan::server {
namespace {

using Clock = std::chrono::steady_clock;
using Outcome = SharedSearches::Outcome;

constexpr size_t kMostInlineBytes = 4 * kKiB;
// About what gRPC and this file keep for an open call.
constexpr int64_t kBytesPerCall = 32 * kKiB;

// A call, from its start to its outcome, as metrics and the log see it.
class Record {
 public:
  Record(const Method& method, grpc::CallbackServerContext& context)
      : method_(method), context_(context) {
    method.metrics.CallStarted();
  }

  absl::Status CheckSize(const grpc::ByteBuffer& request) {
    request_bytes_ = static_cast<int64_t>(request.Length());
    if (request_bytes_ <= method_.max_request_bytes.value) {
      return absl::OkStatus();
    }
    return PastLimit("request", request_bytes_, "bytes",
                     method_.max_request_bytes,
                     absl::StatusCode::kResourceExhausted);
  }

  grpc::Status Conclude(const absl::Status& status) const {
    const double seconds =
        std::chrono::duration<double>(Clock::now() - start_).count();
    if (method_.log.WantsCall(status.code(), seconds)) {
      method_.log.Call(method_.name, context_.peer(), request_bytes_, status,
                       seconds);
    }
    if (!status.ok()) method_.work.environment.metrics.CountRefusal(status);
    method_.metrics.CallEnded(status.code(), seconds);
    return {static_cast<grpc::StatusCode>(status.code()),
            std::string(status.message())};
  }

 private:
  const Method& method_;
  grpc::CallbackServerContext& context_;
  const Clock::time_point start_ = Clock::now();
  int64_t request_bytes_ = 0;
};

// Copies nothing. Each slice keeps the reply alive until gRPC has sent it.
grpc::ByteBuffer Borrow(const std::shared_ptr<const Reply>& reply) {
  using Share = std::shared_ptr<const Reply>;
  std::vector<grpc::Slice> slices;
  slices.reserve(reply->chunks.size());
  for (const std::string& chunk : reply->chunks) {
    slices.emplace_back(
        const_cast<char*>(chunk.data()), chunk.size(),
        [](void* share) { delete static_cast<Share*>(share); },
        new Share(reply));
  }
  return {slices.data(), slices.size()};
}

// Returns the outcome, or nothing if the call needs a pool.
std::optional<absl::Status> AnswerInline(const Work& work,
                                         const grpc::ByteBuffer& request,
                                         grpc::ByteBuffer& response) {
  if (request.Length() >= kMostInlineBytes) return std::nullopt;
  grpc::Slice slice;
  if (!request.TrySingleSlice(&slice).ok() &&
      !request.DumpToSingleSlice(&slice).ok()) {
    return Invalid("request: got no readable message");
  }
  const absl::string_view bytes(reinterpret_cast<const char*>(slice.begin()),
                                slice.size());
  return RunIfShort([&](const Stop& stop) {
    ReplyChunks chunks;
    std::atomic<int64_t> reply_bytes = 0;
    ReplyWriter writer(chunks, reply_bytes, work.max_reply_bytes);
    RETURN_IF_ERROR(
        work.handler(work.environment, bytes, stop, writer).status());
    if (reply_bytes > kBytesPerCall) {
      // A short request can have a long reply, which may never be read.
      const auto reply = std::make_shared<Reply>(
          Reply{{chunks.begin(), chunks.end()}, Ticket(work.memory)});
      if (!reply->memory.TryResize(reply_bytes)) return work.memory.Full();
      Borrow(reply).Swap(&response);
      return absl::OkStatus();
    }
    const absl::InlinedVector<grpc::Slice, 1> slices(chunks.begin(),
                                                     chunks.end());
    grpc::ByteBuffer(slices.data(), slices.size()).Swap(&response);
    return absl::OkStatus();
  });
}

std::string Flatten(const grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  std::string bytes;
  if (!buffer.Dump(&slices).ok()) return bytes;
  bytes.reserve(buffer.Length());
  for (const grpc::Slice& slice : slices) {
    bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  return bytes;
}

// A call that goes on after gRPC's thread has returned. It lives until gRPC and
// all who work for it are done with it.
template <typename Reactor>
class Call : public Reactor,
             public std::enable_shared_from_this<Call<Reactor>> {
 public:
  Call(const Method& method, const Record& record,
       grpc::CallbackServerContext& context, grpc::ByteBuffer& response)
      : method_(method),
        work_(method.work),
        record_(record),
        deadline_(context.deadline()),
        response_(response) {}

  // Comes first. Fails if there is no room even for the call itself.
  absl::Status Open() {
    self_ = this->shared_from_this();
    ++method_.open_calls;
    return overhead_.TryResize(kBytesPerCall) ? absl::OkStatus()
                                              : work_.memory.Full();
  }

  void Answer(const grpc::ByteBuffer& request) {
    Ticket memory(work_.memory);
    if (!memory.TryResize(static_cast<int64_t>(request.Length()))) {
      return End(work_.memory.Full());
    }
    StartJob(work_, method_.first_pool, {Flatten(request), std::move(memory)},
             {.id = this,
              .check_wanted = [this] { return CheckWanted(); },
              .finish = [this, self = this->shared_from_this()](
                            const Outcome& outcome) { End(outcome); }});
  }

  // Comes once. After it, `method_` and all of gRPC's may be gone.
  void End(const Outcome& outcome) {
    if (outcome.ok()) Borrow(*outcome).Swap(&response_);
    this->Finish(record_.Conclude(outcome.status()));
  }

 protected:
  absl::Status CheckWanted() const {
    if (deadline_ <= std::chrono::system_clock::now()) {
      return absl::DeadlineExceededError("the call's deadline has passed");
    }
    return cancelled_ ? absl::CancelledError("the call was cancelled")
                      : absl::OkStatus();
  }

  void OnCancel() override {
    cancelled_ = true;
    work_.capacity.Flush(this);
  }

  const Method& method_;
  const Work work_;
  Record record_;
  const std::chrono::system_clock::time_point deadline_;

 private:
  void OnDone() override {
    overhead_.Resize(0);
    --method_.open_calls;
    self_.reset();
  }

  grpc::ByteBuffer& response_;
  Ticket overhead_{work_.memory};
  std::atomic<bool> cancelled_ = false;
  std::shared_ptr<Call> self_;  // gRPC's share.
};

// Reads its request when the gate lets it.
class PacedCall : public Call<PacedReactor>, public UploadGate::Upload {
 public:
  using Call::Call;

  void Start(UploadGate::Lane lane) {
    absl::Status status = Open();
    if (status.ok()) status = gate().Enter(lane, {shared_from_this(), this});
    if (!status.ok()) Shed(status);
  }

 protected:
  UploadGate& gate() const { return work_.capacity.uploads; }

  // `request_` is there, and within its limit. Must leave the gate.
  virtual void OnRequest() {
    gate().Leave(this);
    Answer(request_);
    request_.Clear();
  }

  void OnCancel() override {
    Call::OnCancel();
    Shed(CheckWanted());
  }

  void LeaveAndEnd(const absl::Status& error) {
    gate().Leave(this);
    End(error);
  }

  grpc::ByteBuffer request_;

 private:
  // An upload arrives, or is shed or cancelled. True for the first of those.
  bool Settle() {
    const std::lock_guard lock(mutex_);
    return !std::exchange(settled_, true);
  }

  void BeginReading() override {
    const std::lock_guard lock(mutex_);
    if (!settled_) StartRead(&request_);
  }

  void Shed(const absl::Status& why) override {
    if (Settle()) LeaveAndEnd(why);
  }

  void OnReadDone(bool arrived) override {
    if (!Settle()) return;
    const absl::Status status =
        arrived ? record_.CheckSize(request_)
                : absl::CancelledError("the call ended without a request");
    status.ok() ? OnRequest() : LeaveAndEnd(status);
  }

  std::mutex mutex_;
  bool settled_ = false;
};

// Waits for a shared search, holding no thread, no place in a queue and no copy
// of the request.
class PlanCall final : public PacedCall {
 public:
  using PacedCall::PacedCall;

 private:
  SharedSearches& searches() const { return work_.capacity.plan_searches; }

  // Hashing a long request is too slow for gRPC's thread. The call keeps its
  // turn at the gate meanwhile, which bounds the requests that wait here.
  void OnRequest() override {
    work_.capacity.turns.Post(static_cast<Call*>(this),
                              [this, self = shared_from_this()] { Join(); });
  }

  void Join() {
    if (const absl::Status wanted = CheckWanted(); !wanted.ok()) {
      return LeaveAndEnd(wanted);
    }
    Ticket memory(work_.memory);
    memory.Resize(static_cast<int64_t>(request_.Length()));
    std::string request = Flatten(request_);
    request_.Clear();
    // The search reads the very bytes that are hashed.
    SortMaps(request);
    const std::string key = Sha256(request);
    gate().Leave(this);

    const SharedSearches::Joined joined = searches().Join(
        key, this,
        {deadline_, [this, self = shared_from_this()](const Outcome& outcome) {
           End(outcome);
         }});
    const Metrics& metrics = work_.environment.metrics;
    if (joined.cached != nullptr) {
      metrics.CountPlanRequest(PlanSource::kCache);
      return End(joined.cached);
    }
    metrics.CountPlanRequest(joined.is_first ? PlanSource::kOwnSearch
                                             : PlanSource::kSharedSearch);
    memory.Resize(0);
    if (joined.is_first) StartSearch(joined.search, std::move(request));
    search_ = joined.search;
    has_joined_ = true;
    if (!CheckWanted().ok()) LeaveSearch();
  }

  void StartSearch(const std::shared_ptr<SharedSearches::Search>& search,
                   std::string request) const {
    SharedSearches& all = searches();
    Ticket memory(work_.capacity.plan_request_memory);
    if (!memory.TryResize(std::ssize(request))) {
      return all.Finish(*search, memory.budget().Full());
    }
    StartJob(
        work_, method_.first_pool, {std::move(request), std::move(memory)},
        {.id = search.get(),
         .check_wanted = [&all, search] { return all.CheckWanted(*search); },
         .finish = [&all, search](
                       const auto& outcome) { all.Finish(*search, outcome); }});
  }

  void OnCancel() override {
    PacedCall::OnCancel();
    if (has_joined_) LeaveSearch();
  }

  void LeaveSearch() {
    if (!searches().Leave(*search_, this)) return;
    if (!searches().CheckWanted(*search_).ok()) {
      work_.capacity.Flush(search_.get());
    }
    End(CheckWanted());
  }

  std::shared_ptr<SharedSearches::Search> search_;
  std::atomic<bool> has_joined_ = false;  // Set after `search_`.
};

template <typename Kind>
PacedReactor* StartPaced(UploadGate::Lane lane, const Method& method,
                         grpc::CallbackServerContext& context,
                         grpc::ByteBuffer& response) {
  const auto call = std::make_shared<Kind>(method, Record(method, context),
                                           context, response);
  call->Start(lane);
  return call.get();
}

}  // namespace

grpc::ServerUnaryReactor* StartQuickCall(const Method& method,
                                         grpc::CallbackServerContext& context,
                                         const grpc::ByteBuffer& request,
                                         grpc::ByteBuffer& response) {
  Record record(method, context);
  std::optional<absl::Status> status = record.CheckSize(request);
  if (status->ok()) status = AnswerInline(method.work, request, response);
  if (status.has_value()) {
    // gRPC ends any other reactor on a second thread, which would add a third
    // to the cost of a short call.
    grpc::ServerUnaryReactor* const reactor = context.DefaultReactor();
    reactor->Finish(record.Conclude(*status));
    return reactor;
  }
  const auto call = std::make_shared<Call<grpc::ServerUnaryReactor>>(
      method, record, context, response);
  const absl::Status opened = call->Open();
  opened.ok() ? call->Answer(request) : call->End(opened);
  // gRPC would keep its copy until the call ends.
  const_cast<grpc::ByteBuffer&>(request).Clear();
  return call.get();
}

PacedReactor* StartPacedCall(const Method& method,
                             grpc::CallbackServerContext& context,
                             grpc::ByteBuffer& response) {
  return StartPaced<PacedCall>(UploadGate::kOthers, method, context, response);
}

PacedReactor* StartPlanCall(const Method& method,
                            grpc::CallbackServerContext& context,
                            grpc::ByteBuffer& response) {
  return StartPaced<PlanCall>(UploadGate::kPlans, method, context, response);
}

}  // namespace shardplan::server
