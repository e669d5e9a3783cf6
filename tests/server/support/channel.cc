#include "tests/server/support/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <utility>

#include "absl/time/clock.h"

namespace shardplan {

struct OpenCall::State {
  // Waits for the one operation that is pending, and says if it succeeded.
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue.Next(&tag, &ok) && ok;
  }

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  bool finished = false;
};

OpenCall::OpenCall() : state_(std::make_unique<State>()) {}

OpenCall::~OpenCall() {
  if (!state_->finished) {
    Cancel();
    Finish().IgnoreError();
  }
  state_->queue.Shutdown();
  state_->Await();
}

std::optional<std::string> OpenCall::Read() {
  grpc::ByteBuffer buffer;
  state_->stream->Read(&buffer, this);
  grpc::Slice bytes;
  if (!state_->Await() || !buffer.DumpToSingleSlice(&bytes).ok()) {
    return std::nullopt;
  }
  return std::string(reinterpret_cast<const char*>(bytes.begin()),
                     bytes.size());
}

absl::StatusOr<std::string> OpenCall::Finish() {
  std::optional<std::string> last;
  while (std::optional<std::string> reply = Read()) last = std::move(reply);
  grpc::Status status;
  state_->stream->Finish(&status, this);
  state_->Await();
  state_->finished = true;
  if (!status.ok()) {
    return absl::Status(static_cast<absl::StatusCode>(status.error_code()),
                        status.error_message());
  }
  if (!last.has_value()) return absl::DataLossError("OK came with no reply");
  return *std::move(last);
}

void OpenCall::Cancel() { state_->context.TryCancel(); }

Channel::Channel(const std::string& address, bool connect) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Probing would widen the flow-control window until any reply fits in it.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  channel_ = grpc::CreateCustomChannel(
      address, grpc::InsecureChannelCredentials(), arguments);
  // If it never connects, the calls say why.
  if (connect)
    channel_->WaitForConnected(
        absl::ToChronoTime(absl::Now() + absl::Seconds(30)));
}

std::unique_ptr<OpenCall> Channel::Open(const std::string& method,
                                        const std::string& request,
                                        const RawCallOptions& options) const {
  std::unique_ptr<OpenCall> call(new OpenCall);
  OpenCall::State& state = *call->state_;
  state.context.set_deadline(absl::ToChronoTime(absl::Now() + options.timeout));
  if (options.compression != Compression::kNone) {
    state.context.set_compression_algorithm(
        options.compression == Compression::kGzip ? GRPC_COMPRESS_GZIP
                                                  : GRPC_COMPRESS_DEFLATE);
  }
  state.stream = grpc::GenericStub(channel_).PrepareCall(&state.context, method,
                                                         &state.queue);
  state.stream->StartCall(call.get());
  if (state.Await()) {
    const grpc::Slice bytes(request);
    state.stream->WriteLast(grpc::ByteBuffer(&bytes, 1), {}, call.get());
    state.Await();  // Finish reports a failure.
  }
  return call;
}

}  // namespace shardplan
