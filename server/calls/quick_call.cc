#include "server/calls/quick_call.h"

#include <memory>
#include <optional>

#include "core/base/status_macros.h"
#include "server/calls/call.h"

namespace shardplan::server {
namespace {

constexpr size_t kMostInlineBytes = 4 * kKiB;

// Returns the outcome, or nothing if the call needs a pool.
std::optional<absl::Status> AnswerInline(const BoundHandler& handler,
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
    ReplyWriter writer(chunks, reply_bytes, handler.max_reply_bytes);
    RETURN_IF_ERROR(
        handler.function(handler.environment, bytes, stop, writer).status());
    if (reply_bytes > kBytesPerCall) {
      // A short request can have a long reply, which may never be read.
      const auto reply = std::make_shared<Reply>(
          Reply{{chunks.begin(), chunks.end()}, Reservation(handler.memory)});
      if (!reply->memory.TryResize(reply_bytes)) return handler.memory.Full();
      Borrow(reply).Swap(&response);
      return absl::OkStatus();
    }
    const absl::InlinedVector<grpc::Slice, 1> slices(chunks.begin(),
                                                     chunks.end());
    grpc::ByteBuffer(slices.data(), slices.size()).Swap(&response);
    return absl::OkStatus();
  });
}

// One that turns out to need a pool.
class PooledCall final : public Call, public grpc::ServerUnaryReactor {
 public:
  PooledCall(const CallRecord& record, grpc::ByteBuffer& response)
      : Call(record), response_(response) {}

  void Start(const grpc::ByteBuffer& request) {
    const absl::Status opened = Open();
    opened.ok() ? Answer(request) : End(opened);
  }

 private:
  void Send(grpc::ByteBuffer& reply, const grpc::Status& status) override {
    response_.Swap(&reply);
    Finish(status);
  }
  void OnCancel() override { Cancel(); }
  void OnDone() override { Close(); }

  grpc::ByteBuffer& response_;
};

}  // namespace

grpc::ServerUnaryReactor* StartQuickCall(const Method& method,
                                         grpc::CallbackServerContext& context,
                                         const grpc::ByteBuffer& request,
                                         grpc::ByteBuffer& response) {
  CallRecord record(method, context);
  std::optional<absl::Status> status = record.CheckSize(request);
  if (status->ok()) status = AnswerInline(method.handler, request, response);
  if (status.has_value()) {
    // gRPC ends any other reactor on a second thread, which would add a third
    // to the cost of a short call.
    grpc::ServerUnaryReactor* const reactor = context.DefaultReactor();
    reactor->Finish(record.Conclude(*status));
    return reactor;
  }
  const auto call = std::make_shared<PooledCall>(record, response);
  call->Start(request);
  // gRPC would keep its copy until the call ends.
  const_cast<grpc::ByteBuffer&>(request).Clear();
  return call.get();
}

}  // namespace shardplan::server
