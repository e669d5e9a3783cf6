// The floor for the server's cost: a tuned gRPC service that parses each
// request with the generated code and replies with the request's own tensors.
// It prints its loopback address, and serves until it is killed.
#include <google/protobuf/arena.h>
#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/message_allocator.h>
#include <malloc.h>

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <memory>
#include <string>

#include "shardplan/v1/service.grpc.pb.h"

namespace shardplan::bench {
namespace {

using ::google::protobuf::Arena;

// The two messages of one inference, on an arena that seldom needs the heap.
class Messages final
    : public grpc::MessageHolder<v1::InferSpmdRequest, v1::InferSpmdResponse> {
 public:
  Messages() : arena_(first_block_, sizeof(first_block_)) {
    set_request(Arena::CreateMessage<v1::InferSpmdRequest>(&arena_));
    set_response(Arena::CreateMessage<v1::InferSpmdResponse>(&arena_));
  }

  void Release() override { delete this; }

 private:
  alignas(std::max_align_t) char first_block_[8 << 10];
  Arena arena_;
};

class ArenaAllocator final
    : public grpc::MessageAllocator<v1::InferSpmdRequest,
                                    v1::InferSpmdResponse> {
 public:
  Messages* AllocateMessages() override { return new Messages; }
};

// The messages share an arena, so this moves pointers and copies nothing. gRPC
// owns the request as a mutable object, and does not read it again.
void Echo(const v1::InferSpmdRequest& request,
          v1::InferSpmdResponse& response) {
  response.mutable_inputs()->Swap(
      const_cast<v1::InferSpmdRequest&>(request).mutable_inputs());
}

// Takes one item at a time, as the server does. Parsed whole, a batch of the
// mix outgrows the cache and costs more, which would flatter the server.
bool EchoBatch(const grpc::Slice& batch, std::string& reply) {
  google::protobuf::io::CodedInputStream stream(batch.begin(),
                                                static_cast<int>(batch.size()));
  reply.reserve(batch.size());
  while (stream.ReadTag() != 0) {
    int size = 0;
    if (!stream.ReadVarintSizeAsInt(&size)) return false;
    const uint8_t* const item = batch.begin() + stream.CurrentPosition();
    Messages messages;
    v1::InferSpmdRequest& request = *messages.request();
    if (!stream.Skip(size) || !request.ParseFromArray(item, size)) return false;
    auto& response =
        *Arena::CreateMessage<v1::BatchInferSpmdResponse>(request.GetArena());
    response.add_results()->unsafe_arena_set_allocated_response(
        messages.response());
    Echo(request, *messages.response());
    response.AppendToString(&reply);
  }
  return true;
}

grpc::ServerUnaryReactor* Finish(grpc::CallbackServerContext& context,
                                 const grpc::Status& status) {
  grpc::ServerUnaryReactor* const reactor = context.DefaultReactor();
  reactor->Finish(status);
  return reactor;
}

using Planner = v1::ShardPlanner;

// No method is left synchronous, which would start polling threads.
class EchoService final : public Planner::WithRawCallbackMethod_BatchInferSpmd<
                              Planner::CallbackService> {
 public:
  EchoService() { SetMessageAllocatorFor_InferSpmd(&allocator_); }

  grpc::ServerUnaryReactor* InferSpmd(
      grpc::CallbackServerContext* context, const v1::InferSpmdRequest* request,
      v1::InferSpmdResponse* response) override {
    Echo(*request, *response);
    return Finish(*context, grpc::Status::OK);
  }

  grpc::ServerUnaryReactor* BatchInferSpmd(
      grpc::CallbackServerContext* context, const grpc::ByteBuffer* request,
      grpc::ByteBuffer* response) override {
    grpc::Slice batch;
    std::string reply;
    if (!request->DumpToSingleSlice(&batch).ok() || !EchoBatch(batch, reply)) {
      return Finish(*context, {grpc::INVALID_ARGUMENT, "got no valid batch"});
    }
    const grpc::Slice bytes(reply);
    grpc::ByteBuffer(&bytes, 1).Swap(response);
    return Finish(*context, grpc::Status::OK);
  }

 private:
  ArenaAllocator allocator_;
};

// Otherwise glibc hands a batch's memory back to the kernel after each call,
// and faulting it in again costs more than the call.
void KeepFreedMemory() {
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  mallopt(M_TOP_PAD, 16 << 20);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
}

}  // namespace
}  // namespace shardplan::bench

int main() {
  shardplan::bench::KeepFreedMemory();
  shardplan::bench::EchoService service;
  int port = 0;
  const std::unique_ptr<grpc::Server> server =
      grpc::ServerBuilder()
          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(),
                            &port)
          .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
          .RegisterService(&service)
          .BuildAndStart();
  if (server == nullptr) {
    std::cerr << "echo_server: cannot listen on 127.0.0.1\n";
    return 1;
  }
  std::cout << "127.0.0.1:" << port << std::endl;
  server->Wait();
}
