// What the server cannot read in full, it refuses.
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

using ::google::protobuf::Message;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

// Valid, with every kind of message that a request can hold.
constexpr char kFullRequest[] = R"(
    op: "sum"
    process_mesh { shape: [2, 2] }
    inputs { shape: 4 dist_attr { multi_dims_mapping {} partial {} } }
    outputs { dist_attr {} }
    attrs { fields { key: "axis"
                     value { list_value { values { number_value: 0 } } } } }
    cluster { links {} links {} }
    custom_rules { op: "f" signature: "a -> a" })";

using Places = std::initializer_list<std::pair<std::string, Message*>>;

// Sends a request once for each of its messages, with an unknown field there.
void ExpectUnknownFieldRefused(
    Places places, absl::FunctionRef<void(const std::string& field,
                                          const std::string& message_name)>
                       expect_refused) {
  for (const auto& [path, message] : places) {
    SCOPED_TRACE(path);
    auto& unknown = *message->GetReflection()->MutableUnknownFields(message);
    unknown.AddVarint(99, 1);
    expect_refused(path + "<field 99>", message->GetDescriptor()->name());
    unknown.Clear();
  }
}

// A Struct of `depth` objects, one inside the other.
std::string NestedObjects(int depth) {
  std::string object;
  for (int i = 0; i < depth; ++i) {
    const std::string value = BytesField(5, object);
    object = BytesField(1, BytesField(1, "a") + BytesField(2, value));
  }
  return object;
}

class StrictWireTest : public ServerFixture {
 protected:
  // `request` is valid, and holds the messages in `places`.
  void ExpectEachRefused(const char* method, const Message& request,
                         Places places) const {
    const auto call = [&] {
      return Call(method, request.SerializeAsString()).status();
    };
    ASSERT_EQ(call(), absl::OkStatus());
    ExpectUnknownFieldRefused(
        places, [&](const std::string& field, const std::string& message_name) {
          ExpectError(call(), kInvalid, field, message_name);
        });
  }
};

TEST_F(StrictWireTest, UnknownFieldAtEveryLevelOfInferSpmd) {
  auto request = FromText<v1::InferSpmdRequest>(kFullRequest);
  ASSERT_EQ(Call(kInferSpmd, request.SerializeAsString()).status(),
            absl::OkStatus());
  auto& placement = *request.mutable_inputs(0)->mutable_dist_attr();
  auto& axis = request.mutable_attrs()->mutable_fields()->at("axis");
  ExpectUnknownFieldRefused(
      {{"", &request},
       {"process_mesh.", request.mutable_process_mesh()},
       {"inputs[0].", request.mutable_inputs(0)},
       {"inputs[0].dist_attr.", &placement},
       {"inputs[0].dist_attr.multi_dims_mapping[0].",
        placement.mutable_multi_dims_mapping(0)},
       {"inputs[0].dist_attr.partial[0].", placement.mutable_partial(0)},
       {"outputs[0].", request.mutable_outputs(0)},
       {"outputs[0].dist_attr.",
        request.mutable_outputs(0)->mutable_dist_attr()},
       {"attrs.", request.mutable_attrs()},
       {"attrs['axis'].", &axis},
       {"attrs['axis'].", axis.mutable_list_value()},
       {"attrs['axis'].", axis.mutable_list_value()->mutable_values(0)},
       {"cluster.", request.mutable_cluster()},
       {"cluster.links[1].", request.mutable_cluster()->mutable_links(1)},
       {"custom_rules[0].", request.mutable_custom_rules(0)}},
      [&](const std::string& field, const std::string& message_name) {
        ExpectRefused(request.SerializeAsString(), kInvalid, field,
                      message_name);
      });
}

TEST_F(StrictWireTest, UnknownFieldAtEveryLevelOfLocateShards) {
  auto request = FromText<v1::LocateShardsRequest>(R"(
      process_mesh { shape: 2 }
      tensor { shape: 4 dist_attr { multi_dims_mapping {} partial {} } })");
  auto& placement = *request.mutable_tensor()->mutable_dist_attr();
  ExpectEachRefused(
      kLocateShards, request,
      {{"", &request},
       {"process_mesh.", request.mutable_process_mesh()},
       {"tensor.", request.mutable_tensor()},
       {"tensor.dist_attr.", &placement},
       {"tensor.dist_attr.multi_dims_mapping[0].",
        placement.mutable_multi_dims_mapping(0)},
       {"tensor.dist_attr.partial[0].", placement.mutable_partial(0)}});
}

TEST_F(StrictWireTest, UnknownFieldInPlanReshard) {
  auto request = FromText<v1::PlanReshardRequest>(
      "process_mesh { shape: 2 } tensor {} target {} cluster {}");
  ExpectEachRefused(kPlanReshard, request,
                    {{"process_mesh.", request.mutable_process_mesh()},
                     {"tensor.", request.mutable_tensor()},
                     {"target.", request.mutable_target()},
                     {"cluster.", request.mutable_cluster()}});
}

TEST_F(StrictWireTest, UnknownFieldInListStrategies) {
  v1::ListStrategiesRequest request;
  v1::InferSpmdRequest& call = *request.mutable_request();
  ParseText(kFullRequest, call);
  ExpectEachRefused(
      kListStrategies, request,
      {{"request.", &call}, {"request.inputs[0].", call.mutable_inputs(0)}});
}

TEST_F(StrictWireTest, UnknownFieldAtEveryLevelOfPlanGraph) {
  v1::PlanGraphRequest request = Perceptron(1);
  v1::Graph& graph = *request.mutable_graph();
  v1::Graph::Pin& pin = *graph.add_pins();
  pin.set_tensor("x1");
  ExpectEachRefused(
      kPlanGraph, request,
      {{"process_mesh.", request.mutable_process_mesh()},
       {"cluster.", request.mutable_cluster()},
       {"training.", request.mutable_training()},
       {"graph.", &graph},
       {"graph.inputs[1].", graph.mutable_inputs(1)},
       {"graph.inputs[1].tensor.", graph.mutable_inputs(1)->mutable_tensor()},
       {"graph.nodes[1].", graph.mutable_nodes(1)},
       {"graph.nodes[1].attrs.", graph.mutable_nodes(1)->mutable_attrs()},
       {"graph.outputs[0].", graph.mutable_outputs(0)},
       {"graph.outputs[0].dist_attr.",
        graph.mutable_outputs(0)->mutable_dist_attr()},
       {"graph.pins[0].", &pin},
       {"graph.pins[0].dist_attr.", pin.mutable_dist_attr()}});
}

TEST_F(StrictWireTest, UnknownFieldInATrainersConventions) {
  v1::PlanGraphRequest request = Perceptron(1);
  request.set_policy(v1::PROPAGATE);
  v1::Cluster& cluster = *request.mutable_cluster();
  ParseText("hardware { device: 'h100' }", cluster);
  ExpectEachRefused(kPlanGraph, request,
                    {{"cluster.hardware.", cluster.mutable_hardware()},
                     {"cluster.sustained.", cluster.mutable_sustained()},
                     {"training.conventions.",
                      request.mutable_training()->mutable_conventions()}});
}

TEST_F(StrictWireTest, UnknownFieldInOverheads) {
  v1::PlanGraphRequest request = Perceptron(1);
  ExpectEachRefused(
      kPlanGraph, request,
      {{"cluster.overheads.", request.mutable_cluster()->mutable_overheads()}});
}

TEST_F(StrictWireTest, UnknownFieldAtEveryLevelOfPlanJob) {
  v1::PlanJobRequest request = SmallJob(1, "measured { step_seconds: 0.01 }");
  auto& outer = (*request.mutable_model()->mutable_fields())["a"];
  auto& inner = (*outer.mutable_struct_value()->mutable_fields())["b"];
  auto& element = *inner.mutable_list_value()->add_values();
  const std::string nested = "model.fields['a'].fields['b'].";
  ExpectEachRefused(
      kPlanJob, request,
      {{"model.", request.mutable_model()},
       {"model.fields['a'].", &outer},
       {"model.fields['a'].", outer.mutable_struct_value()},
       {nested, &inner},
       {nested, inner.mutable_list_value()},
       {nested, &element},
       {nested, element.mutable_struct_value()},
       {"hardware.", request.mutable_hardware()},
       {"trainer.", request.mutable_trainer()},
       {"layout.", request.mutable_layout()},
       {"measured.", request.mutable_measured()},
       {"measured.layout.", request.mutable_measured()->mutable_layout()},
       {"sustained.", request.mutable_sustained()}});
}

TEST_F(StrictWireTest, UnreadableJobs) {
  using Request = v1::PlanJobRequest;
  const std::string good = SmallJob(1).SerializeAsString();
  Request without_hardware = SmallJob(1);
  without_hardware.clear_hardware();
  const struct {
    std::string why, request, field, detail;
  } kCases[] = {
      {"no bytes", "", "model", "required"},
      {"no hardware", without_hardware.SerializeAsString(), "hardware",
       "required"},
      {"a newer kind of recomputation",
       good + BytesField(Request::kLayoutFieldNumber,
                         VarintField(v1::Layout::kRecomputeFieldNumber, 4)),
       "layout.recompute", "knows 0 to 3"},
      {"objects nested past the parser's bound",
       good + BytesField(Request::kModelFieldNumber, NestedObjects(5000)),
       "request", "nested too deeply"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    ExpectError(Call(kPlanJob, c.request).status(), kInvalid, c.field,
                c.detail);
  }
}

TEST_F(StrictWireTest, UnreadableGraphs) {
  constexpr int kGraph = v1::PlanGraphRequest::kGraphFieldNumber;
  constexpr int kNodes = v1::Graph::kNodesFieldNumber;
  const struct {
    std::string why, appended, field, detail;
  } kCases[] = {
      {"a number for the graph", VarintField(kGraph, 1), "<field 2>", "newer"},
      {"a number for a node", BytesField(kGraph, VarintField(kNodes, 1)),
       "graph.<field 2>", "newer"},
      {"a graph cut short", BytesField(kGraph, "\x12\x05xy"), "request",
       "malformed"},
      {"an op that is not UTF-8",
       BytesField(kGraph, BytesField(kNodes, BytesField(1, "\xc3\x28"))),
       "graph.nodes[3]", "UTF-8"},
      {"a name that is not UTF-8",
       BytesField(kGraph, BytesField(v1::Graph::kNameFieldNumber, "\xc3\x28")),
       "graph", "UTF-8"},
      {"groups nested without end", std::string(100'000, '\x7b'), "request",
       "nested too deeply"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    ExpectError(Call(kPlanGraph, Perceptron(1).SerializeAsString() + c.appended)
                    .status(),
                kInvalid, c.field, c.detail);
  }
}

TEST_F(StrictWireTest, KnownNumberWithAnotherType) {
  ExpectRefused(MatmulBytes() + VarintField(1, 5), kInvalid, "<field 1>",
                "newer");
  ExpectError(Call(kBatchInferSpmd, VarintField(1, 5)).status(), kInvalid,
              "<field 1>", "newer");
}

TEST_F(StrictWireTest, EveryMethodRefusesUnknownFieldsAndMalformedBytes) {
  for (const char* method :
       {kInferSpmd, kBatchInferSpmd, kListRules, kGetServerInfo, kLocateShards,
        kPlanReshard, kListStrategies, kPlanGraph, kPlanJob}) {
    SCOPED_TRACE(method);
    ExpectError(Call(method, VarintField(99, 1)).status(), kInvalid,
                "<field 99>", "no such field");
    for (const std::string& bytes :
         {std::string("\xff\xff\xff"), std::string(4, '\0'),
          std::string("\x0a\x05xy"), std::string("\x0a\xff\xff\xff\xff\x0f")}) {
      ExpectError(Call(method, bytes).status(), kInvalid, "request",
                  "malformed");
    }
  }
}

std::string NestedAttrs(int depth) {
  return BytesField(v1::InferSpmdRequest::kAttrsFieldNumber,
                    NestedObjects(depth));
}

TEST_F(StrictWireTest, UnreadableRequests) {
  const std::string good = MatmulBytes();
  const std::string not_utf8 = "\xc3\x28";
  const struct {
    std::string why, request, field, detail;
  } kCases[] = {
      {"no bytes", "", "op", "required"},
      {"cut short", good.substr(0, good.size() - 1), "request", "malformed"},
      {"JSON", R"({"op": "relu"})", "request", "malformed"},
      {"a stray end of group", good + "\x0c", "request", "malformed"},
      {"an op that is not UTF-8", good + BytesField(1, not_utf8), "request",
       "UTF-8"},
      {"a dtype that is not UTF-8",
       good + BytesField(3, BytesField(3, not_utf8)), "request", "UTF-8"},
      {"an attribute's name that is not UTF-8",
       good + BytesField(4, BytesField(1, BytesField(1, not_utf8))), "request",
       "UTF-8"},
      {"objects nested within the parser's bound", good + NestedAttrs(30),
       "attrs['a']", "an object"},
      {"objects nested past it", good + NestedAttrs(5000), "request",
       "nested too deeply"},
      {"unknown groups nested without end", good + std::string(100'000, '\x7b'),
       "request", "nested too deeply"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    ExpectRefused(c.request, kInvalid, c.field, c.detail);
  }
}

// It could inflate to any size before a limit saw it.
TEST_F(StrictWireTest, CompressedRequest) {
  const std::string batch = Repeat(BatchBytes({MatmulBytes()}), 100);
  for (const auto& [compression, name] :
       {std::pair(Compression::kGzip, "gzip"),
        std::pair(Compression::kDeflate, "deflate")}) {
    const absl::Status status =
        Call(kBatchInferSpmd, batch, {.compression = compression}).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kUnimplemented) << status;
    EXPECT_THAT(std::string(status.message()), testing::HasSubstr(name));
  }
  EXPECT_EQ(Call(kBatchInferSpmd, batch).status(), absl::OkStatus());
}

TEST_F(StrictWireTest, UnknownMethod) {
  EXPECT_EQ(Call("/shardplan.v1.ShardPlanner/NoSuchMethod").status().code(),
            absl::StatusCode::kUnimplemented);
}

}  // namespace
}  // namespace shardplan
