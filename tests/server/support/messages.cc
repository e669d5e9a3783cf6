#include "tests/server/support/messages.h"

#include <google/protobuf/text_format.h>
#include <google/protobuf/unknown_field_set.h>

#include <memory>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"

namespace shardplan {
namespace {

template <typename Request>
std::string RequestBytes(absl::string_view text) {
  auto request = FromText<Request>(text);
  if (!request.has_process_mesh()) {
    ParseText("shape: [2, 2]", *request.mutable_process_mesh());
  }
  return request.SerializeAsString();
}

std::string Serialize(const google::protobuf::UnknownFieldSet& fields) {
  std::string bytes;
  fields.SerializeToString(&bytes);
  return bytes;
}

// No two mesh dims are alike, so a search cannot treat them as one.
std::string UnevenMachines(int mesh_rank) {
  std::string links;
  for (int dim = 0; dim < mesh_rank; ++dim) {
    absl::StrAppend(&links, " links { bytes_per_second: ", 10 + dim, "e9 }");
  }
  return absl::StrCat("process_mesh {", Repeat(" shape: 2", mesh_rank),
                      "} cluster {", links, "}");
}

constexpr int kHardRank = 6;
constexpr char kHardShape[] = " shape: [101, 103, 107, 109, 113, 127] ";

// Mesh dim i cuts tensor dim (i + 1) * stride, modulo the rank.
std::string Scattered(int mesh_rank, int stride) {
  v1::TensorDistAttr placement;
  for (int dim = 0; dim < kHardRank; ++dim) placement.add_multi_dims_mapping();
  for (int dim = 0; dim < mesh_rank; ++dim) {
    placement.mutable_multi_dims_mapping((dim + 1) * stride % kHardRank)
        ->add_mesh_dims(dim);
  }
  return "{" + placement.ShortDebugString() + "}";
}

}  // namespace

void ParseText(absl::string_view text, google::protobuf::Message& message) {
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(std::string(text),
                                                            &message))
      << text.substr(0, 500);
}

std::string InferBytes(absl::string_view text) {
  return RequestBytes<v1::InferSpmdRequest>(text);
}

std::string LocateBytes(absl::string_view text) {
  return RequestBytes<v1::LocateShardsRequest>(text);
}

std::string ReshardBytes(absl::string_view text) {
  return RequestBytes<v1::PlanReshardRequest>(text);
}

std::string PlanBytes(absl::string_view text) {
  return RequestBytes<v1::PlanGraphRequest>(text);
}

std::string ListBytes(const std::string& request, int limit) {
  using Request = v1::ListStrategiesRequest;
  return BytesField(Request::kRequestFieldNumber, request) +
         VarintField(Request::kLimitFieldNumber, limit);
}

std::string BatchBytes(const std::vector<std::string>& items) {
  google::protobuf::UnknownFieldSet fields;
  for (const std::string& item : items) {
    fields.AddLengthDelimited(v1::BatchInferSpmdRequest::kRequestsFieldNumber,
                              item);
  }
  return Serialize(fields);
}

std::string MatmulBytes() {
  return InferBytes(R"(op: "matmul"
      inputs { shape: [8, 6] dist_attr { dims_mapping: [0, 1] } }
      inputs { shape: [6, 4] })");
}

std::string UnknownOpBytes() { return InferBytes("op: 'no_such_op'"); }

std::string HardReshardBytes(int mesh_rank) {
  return ReshardBytes(absl::StrCat(
      UnevenMachines(mesh_rank), " tensor {", kHardShape, "dist_attr ",
      Scattered(mesh_rank, 1), "} target ", Scattered(mesh_rank, 2)));
}

std::string HardCheapestBytes(int mesh_rank) {
  std::string text = "op: 'add' policy: CHEAPEST " + UnevenMachines(mesh_rank);
  for (const int stride : {1, 2}) {
    absl::StrAppend(&text, " inputs {", kHardShape, "dist_attr ",
                    Scattered(mesh_rank, stride), "}");
  }
  return InferBytes(text);
}

v1::PlanGraphRequest Perceptron(int layers) {
  auto request = FromText<v1::PlanGraphRequest>(R"(
      process_mesh { shape: [2, 2] }
      cluster { flops_per_second: 1e6 }
      training { loss: "loss" }
      graph { inputs { name: "x0" tensor { shape: [16, 8] } }
              outputs { name: "loss" } })");
  v1::Graph& graph = *request.mutable_graph();
  const auto add_node = [&graph](const char* op,
                                 const std::vector<std::string>& inputs,
                                 const std::string& output) {
    v1::Graph::Node& node = *graph.add_nodes();
    node.set_op(op);
    node.mutable_inputs()->Add(inputs.begin(), inputs.end());
    node.add_outputs(output);
  };
  const auto weight =
      FromText<v1::Graph::Input>("parameter: true tensor { shape: [8, 8] }");
  for (int i = 0; i < layers; ++i) {
    v1::Graph::Input& input = *graph.add_inputs() = weight;
    input.set_name(absl::StrCat("w", i));
    add_node("matmul", {absl::StrCat("x", i), input.name()},
             absl::StrCat("y", i));
    add_node("relu", {absl::StrCat("y", i)}, absl::StrCat("x", i + 1));
  }
  add_node("mean", {absl::StrCat("x", layers)}, "loss");
  return request;
}

v1::PlanJobRequest SmallJob(int64_t layers, absl::string_view text) {
  auto request = FromText<v1::PlanJobRequest>(R"(
      hardware { device: "h100" devices: 1 }
      sequence_length: 128 global_batch: 1
      model { fields { key: "model_type" value { string_value: "llama" } }
              fields { key: "hidden_size" value { number_value: 128 } } })");
  (*request.mutable_model()->mutable_fields())["num_hidden_layers"]
      .set_number_value(static_cast<double>(layers));
  request.MergeFrom(FromText<v1::PlanJobRequest>(text));
  return request;
}

std::string BytesField(int number, const std::string& bytes) {
  google::protobuf::UnknownFieldSet fields;
  fields.AddLengthDelimited(number, bytes);
  return Serialize(fields);
}

std::string VarintField(int number, uint64_t value) {
  google::protobuf::UnknownFieldSet fields;
  fields.AddVarint(number, value);
  return Serialize(fields);
}

std::string Repeat(absl::string_view text, int64_t times) {
  std::string result;
  for (int64_t i = 0; i < times; ++i) result.append(text.data(), text.size());
  return result;
}

absl::StatusOr<std::string> AsReply(
    const v1::BatchInferSpmdResponse::Result& result) {
  if (result.has_response()) return result.response().SerializeAsString();
  if (result.error().code() == 0) return absl::DataLossError("no outcome");
  return absl::Status(static_cast<absl::StatusCode>(result.error().code()),
                      result.error().message());
}

void ExpectMessage(const google::protobuf::Message& message,
                   absl::string_view text) {
  const std::unique_ptr<google::protobuf::Message> want(message.New());
  ParseText(text, *want);
  EXPECT_EQ(message.ShortDebugString(), want->ShortDebugString());
}

void ExpectError(const absl::Status& status, absl::StatusCode code,
                 absl::string_view field, absl::string_view detail) {
  EXPECT_EQ(status.code(), code) << status;
  EXPECT_THAT(std::string(status.message()),
              testing::AllOf(testing::StartsWith(absl::StrCat(field, ": ")),
                             testing::HasSubstr(std::string(detail))));
}

}  // namespace shardplan
