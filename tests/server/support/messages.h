// Writing requests and checking replies, as text or as bytes.
#ifndef SHARDPLAN_TESTS_SERVER_SUPPORT_MESSAGES_H_
#define SHARDPLAN_TESTS_SERVER_SUPPORT_MESSAGES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "gtest/gtest.h"
#include "shardplan/v1/catalog.pb.h"
#include "shardplan/v1/graph.pb.h"
#include "shardplan/v1/inference.pb.h"
#include "shardplan/v1/job.pb.h"
#include "shardplan/v1/shards.pb.h"

namespace shardplan {

// Fails the test if `text` is not the message's text format.
void ParseText(absl::string_view text, google::protobuf::Message& message);

template <typename Message>
Message FromText(absl::string_view text) {
  Message message;
  ParseText(text, message);
  return message;
}

// Fails the test, and returns an empty message, if the call failed.
template <typename Message>
Message FromReply(const absl::StatusOr<std::string>& reply) {
  Message message;
  EXPECT_TRUE(reply.ok() && message.ParseFromString(*reply)) << reply.status();
  return message;
}

// A request from text. Unless that gives a mesh, it is 2x2.
std::string InferBytes(absl::string_view text);
std::string LocateBytes(absl::string_view text);
std::string ReshardBytes(absl::string_view text);
std::string PlanBytes(absl::string_view text);

// Asks for the strategies of a serialized InferSpmdRequest.
std::string ListBytes(const std::string& request, int limit = 0);

// A batch of serialized requests, which need not be well formed.
std::string BatchBytes(const std::vector<std::string>& items);

// A valid request, and one for an op that the server does not know.
std::string MatmulBytes();
std::string UnknownOpBytes();

// Valid requests whose searches grow steeply with the mesh's rank, up to 12. At
// kLongSearchRank they take milliseconds: too long for one turn on a thread.
inline constexpr int kLongSearchRank = 4;
std::string HardReshardBytes(int mesh_rank);
std::string HardCheapestBytes(int mesh_rank);

// A training step of `layers` layers of two nodes, and a mean called "loss".
// Compute is slow, so that cutting pays.
v1::PlanGraphRequest Perceptron(int layers);

// A narrow Llama of `layers` layers on one device. `text` is merged into it.
v1::PlanJobRequest SmallJob(int64_t layers, absl::string_view text = "");

// One field in the wire format. Appended to a message, it is part of it.
std::string BytesField(int number, const std::string& bytes);
std::string VarintField(int number, uint64_t value);

std::string Repeat(absl::string_view text, int64_t times);

// What InferSpmd would have returned in place of a batch's `result`.
absl::StatusOr<std::string> AsReply(
    const v1::BatchInferSpmdResponse::Result& result);

// Expects `message` to have exactly the fields in `text`.
void ExpectMessage(const google::protobuf::Message& message,
                   absl::string_view text);

// Expects `code`, and a message that starts with "`field`: " and has `detail`.
void ExpectError(const absl::Status& status, absl::StatusCode code,
                 absl::string_view field, absl::string_view detail);

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_SERVER_SUPPORT_MESSAGES_H_
