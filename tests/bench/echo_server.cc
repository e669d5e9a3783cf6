// The floor for the server's cost: a tuned gRPC service that parses each
// request with the generated code and replies with the request's own tensors.
// It prints its loopback address, and serves until it is killed.
#include <google/protobuf/arena.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/message_allocator.h>
#include <malloc.h>

#include <cstddef>
#include <iostream>
#include <memory>

#include "shardplan/v1/service.grpc.pb.h"

namespace shardplan::bench {
namespace {

using ::google::protobuf::Arena;

// Puts both messages of a call on one arena.
template <typename Request, typename Response>
class ArenaAllocator final : public grpc::MessageAllocator<Request, Response> {
 public:
  grpc::MessageHolder<Request, Response>* AllocateMessages() override {
    return new Holder;
  }

 private:
  class Holder final : public grpc::MessageHolder<Request, Response> {
   public:
    Holder() : arena_(Options()) {
      this->set_request(Arena::CreateMessage<Request>(&arena_));
      this->set_response(Arena::CreateMessage<Response>(&arena_));
    }

    void Release() override { delete this; }

   private:
    // The first block holds a unary call, and a batch needs few more.
    google::protobuf::ArenaOptions Options() {
      google::protobuf::ArenaOptions options;
      options.initial_block = first_block_;
      options.initial_block_size = sizeof(first_block_);
      options.start_block_size = 16 << 10;
      options.max_block_size = 256 << 10;
      return options;
    }

    alignas(std::max_align_t) char first_block_[4 << 10];
    Arena arena_;
  };
};

// The messages share an arena, so this moves pointers and copies nothing. gRPC
// owns the request as a mutable object, and does not read it again.
void Echo(const v1::InferSpmdRequest& request,
          v1::InferSpmdResponse& response) {
  response.mutable_inputs()->Swap(
      const_cast<v1::InferSpmdRequest&>(request).mutable_inputs());
}

grpc::ServerUnaryReactor* Succeed(grpc::CallbackServerContext& context) {
  grpc::ServerUnaryReactor* const reactor = context.DefaultReactor();
  reactor->Finish(grpc::Status::OK);
  return reactor;
}

class EchoService final : public v1::ShardPlanner::CallbackService {
 public:
  EchoService() {
    SetMessageAllocatorFor_InferSpmd(&unary_allocator_);
    SetMessageAllocatorFor_BatchInferSpmd(&batch_allocator_);
  }

  grpc::ServerUnaryReactor* InferSpmd(
      grpc::CallbackServerContext* context, const v1::InferSpmdRequest* request,
      v1::InferSpmdResponse* response) override {
    Echo(*request, *response);
    return Succeed(*context);
  }

  grpc::ServerUnaryReactor* BatchInferSpmd(
      grpc::CallbackServerContext* context,
      const v1::BatchInferSpmdRequest* batch,
      v1::BatchInferSpmdResponse* response) override {
    response->mutable_results()->Reserve(batch->requests_size());
    for (const v1::InferSpmdRequest& request : batch->requests()) {
      Echo(request, *response->add_results()->mutable_response());
    }
    return Succeed(*context);
  }

 private:
  ArenaAllocator<v1::InferSpmdRequest, v1::InferSpmdResponse> unary_allocator_;
  ArenaAllocator<v1::BatchInferSpmdRequest, v1::BatchInferSpmdResponse>
      batch_allocator_;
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
