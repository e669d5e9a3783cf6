#include "tests/bench/load.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <optional>

#include "absl/strings/str_cat.h"

namespace shardplan::bench {
namespace {

constexpr int kConnections = 4;
// How long to wait for any reply. A deadline on each call would instead add a
// timer to the cost that is measured.
constexpr std::chrono::seconds kPatience(60);

// Holds one call after another.
struct Slot {
  grpc::GenericStub stub;
  std::optional<grpc::ClientContext> context;
  grpc::ByteBuffer reply;
  grpc::Status status;
};

void StartCall(const std::string& method, const std::string& request,
               grpc::CompletionQueue& queue, Slot& slot) {
  const grpc::Slice bytes(request.data(), request.size(),
                          grpc::Slice::STATIC_SLICE);
  // The reader lives in the call's arena, which the context keeps.
  const auto reader = slot.stub.PrepareUnaryCall(
      &slot.context.emplace(), method, grpc::ByteBuffer(&bytes, 1), &queue);
  reader->StartCall();
  reader->Finish(&slot.reply, &slot.status, &slot);
}

absl::Status CheckOutcome(const Load& load, const Slot& slot) {
  if (!slot.status.ok()) {
    return {static_cast<absl::StatusCode>(slot.status.error_code()),
            absl::StrCat(load.rpc, ": ", slot.status.error_message())};
  }
  if (!load.check_reply) return absl::OkStatus();
  grpc::Slice bytes;
  if (!slot.reply.DumpToSingleSlice(&bytes).ok()) {
    return absl::InternalError(absl::StrCat(load.rpc, ": got no reply"));
  }
  return load.check_reply(
      {reinterpret_cast<const char*>(bytes.begin()), bytes.size()});
}

}  // namespace

LoadGenerator::LoadGenerator(const std::string& address) {
  grpc::ChannelArguments arguments;
  // Otherwise the channels share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  for (int i = 0; i < kConnections; ++i) {
    connections_.push_back(grpc::CreateCustomChannel(
        address, grpc::InsecureChannelCredentials(), arguments));
  }
}

absl::Status LoadGenerator::Send(const Load& load, int64_t calls) const {
  const std::string method = "/shardplan.v1.ShardPlanner/" + load.rpc;
  grpc::CompletionQueue queue;
  std::vector<std::unique_ptr<Slot>> slots;
  int64_t started = 0;
  const auto start_next = [&](Slot& slot) {
    StartCall(method, load.requests[started++ % load.requests.size()], queue,
              slot);
  };
  while (started < calls && started < load.calls_in_flight) {
    slots.emplace_back(
        new Slot{grpc::GenericStub(connections_[started % kConnections])});
    start_next(*slots.back());
  }

  absl::Status status;
  for (int64_t ended = 0; ended < started;) {
    void* tag = nullptr;
    bool ok = false;
    const auto deadline = std::chrono::system_clock::now() + kPatience;
    if (queue.AsyncNext(&tag, &ok, deadline) != queue.GOT_EVENT) {
      status.Update(absl::DeadlineExceededError(
          absl::StrCat(load.rpc, ": the server stopped answering")));
      for (const auto& slot : slots) slot->context->TryCancel();
      continue;
    }
    ++ended;
    Slot& slot = *static_cast<Slot*>(tag);
    status.Update(CheckOutcome(load, slot));
    if (status.ok() && started < calls) start_next(slot);
  }
  return status;
}

}  // namespace shardplan::bench
