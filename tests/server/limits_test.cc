// Each limit that GetServerInfo reports is the one that the server applies.
#include <map>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
constexpr auto kExhausted = absl::StatusCode::kResourceExhausted;

// `request`, which has a mesh of one dim, grown to exactly `bytes` by that
// dim's name.
std::string Padded(const std::string& request, int mesh_field, int64_t bytes) {
  std::string padded;
  for (int64_t name_bytes = 1; std::ssize(padded) != bytes;
       name_bytes += bytes - std::ssize(padded)) {
    const std::string name = BytesField(v1::ProcessMesh::kDimNamesFieldNumber,
                                        std::string(name_bytes, 'x'));
    padded = request + BytesField(mesh_field, name);
  }
  return padded;
}

std::string InferOfBytes(int64_t bytes) {
  return Padded(InferBytes("op: 'relu' process_mesh { shape: 2 } inputs {}"),
                v1::InferSpmdRequest::kProcessMeshFieldNumber, bytes);
}

std::string LocateOfBytes(int64_t bytes) {
  return Padded(LocateBytes("process_mesh { shape: 2 } tensor {}"),
                v1::LocateShardsRequest::kProcessMeshFieldNumber, bytes);
}

std::string ReshardOfBytes(int64_t bytes) {
  return Padded(ReshardBytes("process_mesh { shape: 2 } tensor {}"),
                v1::PlanReshardRequest::kProcessMeshFieldNumber, bytes);
}

// A training step with a segment for each of its nodes.
std::string ChainBytes(int64_t nodes, absl::string_view training) {
  std::string graph = "inputs { name: 'x0' tensor {} parameter: true }";
  for (int64_t i = 0; i < nodes; ++i) {
    absl::StrAppend(&graph, "nodes { op: 'relu' inputs: 'x", i, "' outputs: 'x",
                    i + 1, "' scope: 'layer.", i, "' }");
  }
  return PlanBytes(
      absl::StrCat("process_mesh { shape: [2, 1] } policy: PROPAGATE graph {",
                   graph, "} training { loss: 'x", nodes, "' ", training, "}"));
}

std::string ListOfBytes(int64_t bytes) {
  // A 1-byte tag and, for megabytes, a 4-byte length.
  return BytesField(v1::ListStrategiesRequest::kRequestFieldNumber,
                    InferOfBytes(bytes - 5));
}

std::string GraphField(int number, const std::string& piece) {
  return BytesField(v1::PlanGraphRequest::kGraphFieldNumber,
                    BytesField(number, piece));
}

// `bytes` is some megabytes, so that the name has a 1-byte tag and a 4-byte
// length. The empty tensor takes 2 bytes.
std::string InputOfBytes(int64_t bytes, char letter) {
  using Input = v1::Graph::Input;
  return GraphField(
      v1::Graph::kInputsFieldNumber,
      BytesField(Input::kNameFieldNumber, std::string(bytes - 7, letter)) +
          BytesField(Input::kTensorFieldNumber, ""));
}

std::string PlanOfBytes(int64_t bytes) {
  constexpr int64_t kInputBytes = 3 << 20;
  std::string request = PlanBytes("process_mesh { shape: 2 }");
  for (char letter = 'A'; std::ssize(request) + kInputBytes < bytes; ++letter) {
    request += InputOfBytes(kInputBytes, letter);
  }
  return Padded(request, v1::PlanGraphRequest::kProcessMeshFieldNumber, bytes);
}

// Its nodes have no op, so within the limit it is refused for that.
std::string PlanOfEntries(int64_t entries) {
  constexpr int kPerNode = 1000;
  const auto node = [](int64_t operands) {
    return GraphField(
        v1::Graph::kNodesFieldNumber,
        Repeat(BytesField(v1::Graph::Node::kInputsFieldNumber, ""), operands));
  };
  return PlanBytes("") + Repeat(node(kPerNode - 1), entries / kPerNode) +
         Repeat(node(0), entries % kPerNode);
}

std::string BatchOfBytes(int64_t bytes) {
  // Items of this size, or up to twice it, have a 1-byte tag and 3-byte length.
  constexpr int64_t kItemBytes = 1 << 19;
  constexpr int64_t kFramingBytes = 4;
  return Repeat(BatchBytes({InferOfBytes(kItemBytes - kFramingBytes)}),
                bytes / kItemBytes - 1) +
         BatchBytes(
             {InferOfBytes(kItemBytes + bytes % kItemBytes - kFramingBytes)});
}

std::string JobOfBytes(int64_t bytes) {
  v1::PlanJobRequest request = SmallJob(1);
  std::string& note = *(*request.mutable_model()->mutable_fields())["note"]
                           .mutable_string_value();
  while (const int64_t more =
             bytes - static_cast<int64_t>(request.ByteSizeLong())) {
    note.resize(std::ssize(note) + more, 'x');
  }
  return request.SerializeAsString();
}

// A message without fields can only be long by being invalid.
std::string ZerosOfBytes(int64_t bytes) { return std::string(bytes, '\0'); }

struct LimitCase {
  std::string limit;
  const char* method;
  std::string (*request_of)(int64_t amount);
  std::string field;
  absl::StatusCode code_past_limit = kInvalid;
  absl::StatusCode code_at_limit = absl::StatusCode::kOk;
};

const LimitCase kCases[] = {
    {"max_tensor_rank", kInferSpmd,
     [](int64_t n) {
       return InferBytes("op: 'relu' inputs {" + Repeat(" shape: 2", n) + "}");
     },
     "inputs[0].shape"},
    {"max_tensor_rank", kInferSpmd,
     [](int64_t n) {
       return InferBytes("op: 'stack' inputs {" + Repeat(" shape: 2", n - 1) +
                         "}");
     },
     "outputs[0].shape"},
    {"max_tensor_elements", kInferSpmd,
     [](int64_t n) {
       return InferBytes(absl::StrCat("op: 'relu' inputs { shape: ", n,
                                      " dist_attr { dims_mapping: 0 } }"));
     },
     "inputs[0].shape"},
    {"max_mesh_rank", kInferSpmd,
     [](int64_t n) {
       std::string cuts;
       for (int i = 0; i < n; ++i) absl::StrAppend(&cuts, " mesh_dims: ", i);
       return InferBytes(
           absl::StrCat("op: 'relu' process_mesh {", Repeat(" shape: 2", n),
                        "} inputs { shape: -1 dist_attr { multi_dims_mapping {",
                        cuts, "} } }"));
     },
     "process_mesh.shape"},
    {"max_processes", kInferSpmd,
     [](int64_t n) {
       auto request = FromText<v1::InferSpmdRequest>("op: 'relu' inputs {}");
       v1::ProcessMesh& mesh = *request.mutable_process_mesh();
       mesh.add_shape(n);
       for (int64_t id = 0; id < n; ++id) mesh.add_process_ids(id);
       return request.SerializeAsString();
     },
     "process_mesh.shape"},
    {"max_processes", kLocateShards,
     [](int64_t n) {
       return LocateBytes(absl::StrCat(
           "tensor {} process_ids: 7 process_mesh { shape: ", n, " }"));
     },
     "process_mesh.shape"},
    {"max_operands", kInferSpmd,
     [](int64_t n) {
       return InferBytes("op: 'concat'" + Repeat(" inputs { shape: 4 }", n));
     },
     "inputs"},
    {"max_operands", kInferSpmd,
     [](int64_t n) {
       return InferBytes("op: 'replicated' inputs {}" +
                         Repeat(" outputs {}", n));
     },
     "outputs"},
    {"max_signature_bytes", kInferSpmd,
     [](int64_t n) {
       return InferBytes(
           "op: 'f' inputs { shape: 4 } custom_rules { op: 'f' signature: "
           "'a->a" +
           Repeat(" ", n - 4) + "' }");
     },
     "custom_rules[0].signature"},
    {"max_graph_nodes", kPlanGraph,
     [](int64_t n) {
       return PlanBytes(
                  "policy: PROPAGATE graph { inputs { name: 'x' tensor {} } "
                  "}") +
              Repeat(GraphField(v1::Graph::kNodesFieldNumber,
                                FromText<v1::Graph::Node>(
                                    "op: 'relu' inputs: 'x' outputs: ''")
                                    .SerializeAsString()),
                     n);
     },
     "graph.nodes"},
    {"max_microbatches", kPlanGraph,
     [](int64_t n) { return ChainBytes(1, absl::StrCat("microbatches: ", n)); },
     "training.microbatches"},
    {"max_pipeline_chunks", kPlanGraph,
     [](int64_t n) {
       return ChainBytes(
           n, absl::StrCat("pipeline { mesh_dim: 1 virtual_stages: ", n, "}"));
     },
     "training.pipeline"},
    {"max_job_layers", kPlanJob,
     [](int64_t n) { return SmallJob(n).SerializeAsString(); },
     "model.num_hidden_layers"},
    {"max_job_candidates", kPlanJob,
     [](int64_t n) {
       return SmallJob(1, absl::StrCat("limit: ", n)).SerializeAsString();
     },
     "limit"},
    {"max_plan_job_request_bytes", kPlanJob, JobOfBytes, "request", kExhausted},
    {"max_batch_items", kBatchInferSpmd,
     [](int64_t n) {
       return Repeat(BatchBytes({InferBytes("op: 'relu' inputs {}")}), n);
     },
     "requests", kExhausted},
    {"max_infer_spmd_request_bytes", kInferSpmd, InferOfBytes, "request",
     kExhausted},
    {"max_batch_infer_spmd_request_bytes", kBatchInferSpmd, BatchOfBytes,
     "request", kExhausted},
    {"max_locate_shards_request_bytes", kLocateShards, LocateOfBytes, "request",
     kExhausted},
    {"max_plan_reshard_request_bytes", kPlanReshard, ReshardOfBytes, "request",
     kExhausted},
    {"max_list_strategies_request_bytes", kListStrategies, ListOfBytes,
     "request", kExhausted},
    {"max_plan_graph_request_bytes", kPlanGraph, PlanOfBytes, "request",
     kExhausted},
    {"max_graph_piece_bytes", kPlanGraph,
     [](int64_t n) {
       return PlanBytes("") + InputOfBytes(100, 'x') +
              GraphField(v1::Graph::kNameFieldNumber, std::string(n, 'x'));
     },
     "graph.name", kExhausted},
    {"max_graph_piece_bytes", kPlanGraph,
     [](int64_t n) { return PlanBytes("") + InputOfBytes(n, 'x'); },
     "graph.inputs[0]", kExhausted},
    {"max_graph_piece_bytes", kPlanGraph,
     [](int64_t n) {
       return Padded(PlanBytes("process_mesh { shape: 2 }"),
                     v1::PlanGraphRequest::kProcessMeshFieldNumber, n) +
              InputOfBytes(100, 'x');
     },
     "request", kExhausted},
    {"max_graph_entries", kPlanGraph, PlanOfEntries, "graph", kExhausted,
     kInvalid},
    {"max_list_rules_request_bytes", kListRules, ZerosOfBytes, "request",
     kExhausted, kInvalid},
    {"max_get_server_info_request_bytes", kGetServerInfo, ZerosOfBytes,
     "request", kExhausted, kInvalid},
};

// No request asks for a given amount of these, so each has a request that needs
// more, or a test of its own.
struct WorkCase {
  std::string limit;
  const char* method;
  std::string (*request)();
  std::string field;
};

const WorkCase kWorkCases[] = {
    {"max_reshard_work", kPlanReshard, [] { return HardReshardBytes(12); },
     "process_mesh"},
    {"max_strategy_work", kInferSpmd, [] { return HardCheapestBytes(12); },
     "process_mesh"},
    {"max_search_entries", kPlanGraph,
     [] {
       return PlanBytes(R"(process_mesh { shape: [2, 3, 4, 5, 6] } graph {
           inputs { name: "x" tensor { shape: [720, 720, 720, 720, 720, 720] } }
           nodes { op: "relu" inputs: "x" outputs: "y" } outputs { name: "y" } })");
     },
     "graph"},
    // Of the many ways to reorder these cuts, hardly any keeps the chunks.
    {"max_reshard_table_work", kPlanGraph,
     [] {
       return PlanBytes(R"(process_mesh { shape: [2, 3, 4, 5, 6, 7, 8, 9] }
           graph { inputs { name: "x" tensor { shape: 719 } }
                   outputs { name: "x" } })");
     },
     "process_mesh"},
    {"max_graph_work", kPlanGraph,
     [] {
       std::string graph;
       for (int size = 700; size < 800; ++size) {
         absl::StrAppend(&graph, "inputs { name: 'x", size,
                         "' tensor { shape: ", size, " } } outputs { name: 'x",
                         size, "' }");
       }
       return PlanBytes("process_mesh { shape: [2, 3, 4, 5, 6, 7] } graph {" +
                        graph + "}");
     },
     "graph"},
    {"max_batch_work", kBatchInferSpmd,
     [] { return Repeat(BatchBytes({HardCheapestBytes(12)}), 1000); },
     "requests"},
};

// Refuses nothing. The solver's own tests show what running out of work does.
constexpr char kSolverLimit[] = "max_solver_work";
constexpr char kReplyLimit[] = "max_reply_bytes";
constexpr char kPlanReplyLimit[] = "max_plan_graph_reply_bytes";
constexpr char kStrategyLimit[] = "max_strategies";
constexpr char kListedOperandLimit[] = "max_listed_operands";

class LimitsTest : public ServerFixture {
 protected:
  std::map<std::string, int64_t> Limits() const {
    const auto info =
        FromReply<v1::GetServerInfoResponse>(Call(kGetServerInfo));
    return {info.limits().begin(), info.limits().end()};
  }
};

TEST_F(LimitsTest, EveryReportedLimitIsAccountedFor) {
  std::set<std::string> tested = {kReplyLimit, kPlanReplyLimit, kStrategyLimit,
                                  kListedOperandLimit, kSolverLimit};
  for (const WorkCase& c : kWorkCases) tested.insert(c.limit);
  for (const LimitCase& c : kCases) tested.insert(c.limit);
  std::set<std::string> reported;
  for (const auto& [name, value] : Limits()) reported.insert(name);
  EXPECT_EQ(reported, tested);
}

TEST_F(LimitsTest, AreGenerous) {
  const auto limits = Limits();
  EXPECT_GE(limits.at("max_processes"), 1 << 20);
  EXPECT_GE(limits.at("max_graph_nodes"), 100'000);
  EXPECT_GE(limits.at("max_operands"), 1024);
  EXPECT_GE(limits.at("max_batch_items"), 10'000);
}

TEST_F(LimitsTest, ServesAtEachLimitAndRefusesPastIt) {
  const auto limits = Limits();
  for (const LimitCase& c : kCases) {
    SCOPED_TRACE(absl::StrCat(c.limit, " on ", c.field));
    const int64_t limit = limits.at(c.limit);
    const absl::Status at_limit = Call(c.method, c.request_of(limit)).status();
    EXPECT_EQ(at_limit.code(), c.code_at_limit) << at_limit;

    const std::string past_limit = c.request_of(limit + 1);
    const std::string detail = absl::StrCat(c.limit, " is ", limit);
    if (c.method == kInferSpmd) {
      ExpectRefused(past_limit, c.code_past_limit, c.field, detail);
    } else {
      ExpectError(Call(c.method, past_limit).status(), c.code_past_limit,
                  c.field, detail);
    }
  }
}

TEST_F(LimitsTest, EndsASearchThatNeedsTooMuchWork) {
  const auto limits = Limits();
  for (const WorkCase& c : kWorkCases) {
    SCOPED_TRACE(c.limit);
    ExpectError(Call(c.method, c.request()).status(), kExhausted, c.field,
                absl::StrCat(c.limit, ", which is ", limits.at(c.limit)));
  }
}

TEST_F(LimitsTest, TruncatesALongList) {
  const auto limits = Limits();
  const auto listed = [this](int inputs) {
    const auto list = FromReply<v1::ListStrategiesResponse>(
        Call(kListStrategies,
             ListBytes(InferBytes(
                 "op: 'add_n' process_mesh { shape: [2, 2, 2, 2, 2] }" +
                 Repeat(" inputs { shape: [32, 32, 32, 32] }", inputs)))));
    EXPECT_TRUE(list.truncated());
    return list.strategies_size();
  };
  EXPECT_EQ(listed(1), limits.at(kStrategyLimit));
  EXPECT_EQ(listed(99), limits.at(kListedOperandLimit) / 100);
}

TEST_F(LimitsTest, APlanMayBeLongerThanOtherReplies) {
  const auto limits = Limits();
  // Each operand takes three bytes in the request, and hundreds in the plan.
  constexpr int kOperands = 4000;
  const auto plan = [this](int64_t nodes) {
    const auto node = FromText<v1::Graph::Node>(
        "op: 'add_n' outputs: ''" + Repeat(" inputs: 'x'", kOperands));
    return Call(
        kPlanGraph,
        PlanBytes("policy: PROPAGATE graph { inputs { name: 'x' tensor {" +
                  Repeat(" shape: 1", 32) + "} } }") +
            Repeat(GraphField(v1::Graph::kNodesFieldNumber,
                              node.SerializeAsString()),
                   nodes));
  };
  const absl::StatusOr<std::string> one_node = plan(1);
  ASSERT_TRUE(one_node.ok()) << one_node.status();
  const int64_t node_bytes = std::ssize(*one_node);
  const auto longer = plan(limits.at(kReplyLimit) / node_bytes + 2);
  ASSERT_TRUE(longer.ok()) << longer.status();
  EXPECT_GT(std::ssize(*longer), limits.at(kReplyLimit));
  ExpectError(plan(limits.at(kPlanReplyLimit) / node_bytes + 2).status(),
              kExhausted, "reply", kPlanReplyLimit);
}

TEST_F(LimitsTest, ServesAReplyUpToItsLimitAndRefusesOneShardMore) {
  const int64_t limit = Limits().at(kReplyLimit);
  // Unknown sizes are long on the wire, so few shards fill the reply.
  const auto locate = [this](int64_t processes) {
    return Call(kLocateShards,
                LocateBytes(absl::StrCat("process_mesh { shape: ", processes,
                                         " } tensor {",
                                         Repeat(" shape: -1", 32), " }")));
  };
  // From here to 2^21 ids have one length, so each shard adds the same bytes.
  constexpr int64_t kFirst = 1 << 14;
  const absl::StatusOr<std::string> first = locate(kFirst);
  const absl::StatusOr<std::string> next = locate(kFirst + 1);
  ASSERT_TRUE(first.ok() && next.ok());
  const int64_t shard_bytes = std::ssize(*next) - std::ssize(*first);
  const int64_t most = kFirst + (limit - std::ssize(*first)) / shard_bytes;

  const absl::StatusOr<std::string> longest = locate(most);
  ASSERT_TRUE(longest.ok()) << longest.status();
  EXPECT_LE(std::ssize(*longest), limit);
  ExpectError(locate(most + 1).status(), kExhausted, "reply", kReplyLimit);
}

}  // namespace
}  // namespace shardplan
