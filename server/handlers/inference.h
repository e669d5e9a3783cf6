// What InferSpmd and its batches share.
#ifndef SHARDPLAN_SERVER_HANDLERS_INFERENCE_H_
#define SHARDPLAN_SERVER_HANDLERS_INFERENCE_H_

#include <google/protobuf/arena.h>

#include <cstddef>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/constants/limits.h"
#include "server/handlers/handlers.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan::server {

// Answers requests one after another. It reuses its messages, since building
// their parts anew adds about a seventh to a batch item's instructions.
class Inferrer {
 public:
  explicit Inferrer(const Environment& environment)
      : environment_(environment), arena_(first_block_, sizeof(first_block_)) {
    // The parser would grow it gradually, from room for one.
    request_.mutable_inputs()->Reserve(kUsualInputs);
  }

  template <typename Message>
  Message& New() {
    return *google::protobuf::Arena::CreateMessage<Message>(&arena_);
  }

  // The answer is valid until the next call.
  absl::StatusOr<v1::InferSpmdResponse*> Answer(absl::string_view bytes,
                                                const Stop& stop);

 private:
  static constexpr int kUsualInputs = 8;

  const Environment& environment_;
  alignas(std::max_align_t) char first_block_[64 * kKiB];
  google::protobuf::Arena arena_;
  v1::InferSpmdRequest& request_ = New<v1::InferSpmdRequest>();
  v1::InferSpmdResponse& response_ = New<v1::InferSpmdResponse>();
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_HANDLERS_INFERENCE_H_
