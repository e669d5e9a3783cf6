// How answers look on the wire. What each rule decides is tested in core/.
#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

using AnswersTest = ServerFixture;

constexpr char kCustomRule[] = R"(
    custom_rules { op: "project" signature: "m k, k n -> m n" summed: "k" }
    inputs { shape: [8, 6] dist_attr { dims_mapping: [0, 1] } }
    inputs { shape: [6, 4] dist_attr { dims_mapping: [1, -1] } })";

TEST_F(AnswersTest, SpellsATensorInOneForm) {
  const struct {
    absl::string_view why, given, want;
  } kCases[] = {
      {"defaults are spelled out", "shape: [4, 4]",
       "shape: [4, 4] dtype: 'float32' dist_attr { dims_mapping: [-1, -1] }"},
      {"a scalar has an empty placement", "", "dtype: 'float32' dist_attr {}"},
      {"single cuts use dims_mapping, however they were sent",
       "shape: [4, 4] dist_attr { multi_dims_mapping: [{}, {mesh_dims: 1}] }",
       "shape: [4, 4] dtype: 'float32' dist_attr { dims_mapping: [-1, 1] }"},
      {"a dim cut twice uses multi_dims_mapping, in the given order",
       "shape: [4, 4] dist_attr { multi_dims_mapping: [{mesh_dims: [1, 0]}, "
       "{}] }",
       "shape: [4, 4] dtype: 'float32' "
       "dist_attr { multi_dims_mapping: [{mesh_dims: [1, 0]}, {}] }"},
      {"unknown and empty sizes come back",
       "shape: [-1, 0] dist_attr { dims_mapping: [0, -1] }",
       "shape: [-1, 0] dtype: 'float32' dist_attr { dims_mapping: [0, -1] }"},
      {"partials are named and sorted by mesh dim",
       "dist_attr { partial: [{mesh_dim: 1 reduce: AVG}, {mesh_dim: 0}] }",
       "dtype: 'float32' dist_attr { partial: [{mesh_dim: 0 reduce: SUM}, "
       "{mesh_dim: 1 reduce: AVG}] }"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    const std::string request =
        InferBytes(absl::StrCat("op: 'add_n' inputs {", c.given, "}"));
    ExpectMessage(FromReply<v1::InferSpmdResponse>(Call(kInferSpmd, request)),
                  absl::StrCat("inputs {", c.want, "} outputs {", c.want, "}"));
  }
}

TEST_F(AnswersTest, KnowsEveryDocumentedDType) {
  for (const char* dtype :
       {"float32", "float16", "bfloat16", "float64", "float8_e4m3fn",
        "float8_e5m2", "complex64", "complex128", "bool", "int8", "int16",
        "int32", "int64", "uint8", "uint16", "uint32", "uint64"}) {
    const std::string tensor =
        absl::StrCat("{ dtype: '", dtype, "' dist_attr {} }");
    ExpectMessage(FromReply<v1::InferSpmdResponse>(Call(
                      kInferSpmd, InferBytes("op: 'assign' inputs " + tensor))),
                  absl::StrCat("inputs ", tensor, " outputs ", tensor));
  }
}

TEST_F(AnswersTest, CarriesEveryKindOfPartial) {
  for (const absl::string_view kind :
       {"SUM", "AVG", "MAX", "MIN", "PROD", "ANY", "ALL"}) {
    const std::string tensor = absl::StrCat(
        "{ shape: 4 dtype: '",
        kind == "ANY" || kind == "ALL" ? "bool" : "float32",
        "' dist_attr { dims_mapping: -1 partial { mesh_dim: 1 reduce: ", kind,
        " } } }");
    ExpectMessage(FromReply<v1::InferSpmdResponse>(Call(
                      kInferSpmd, InferBytes("op: 'concat' inputs " + tensor))),
                  absl::StrCat("inputs ", tensor, " outputs ", tensor));
  }
}

TEST_F(AnswersTest, AnswersInFull) {
  const struct {
    std::string why, request, want;
  } kCases[] = {
      {"outputs that are not produced are absent and otherwise empty",
       R"(op: "unique" inputs { shape: 6 }
          attrs { fields { key: "return_counts" value { bool_value: true } } })",
       R"(inputs { shape: 6 dtype: "float32" dist_attr { dims_mapping: -1 } }
          outputs { shape: -1 dtype: "float32" dist_attr { dims_mapping: -1 } }
          outputs { absent: true }
          outputs { absent: true }
          outputs { shape: -1 dtype: "int64" dist_attr { dims_mapping: -1 } })"},
      {"an omitted input is not listed", "op: 'swiglu' inputs { shape: 6 }",
       R"(inputs { shape: 6 dtype: "float32" dist_attr { dims_mapping: -1 } }
          outputs { shape: 3 dtype: "float32" dist_attr { dims_mapping: -1 } })"},
      {"an input given as absent is listed",
       "op: 'swiglu' inputs { shape: 6 } inputs { absent: true }",
       R"(inputs { shape: 6 dtype: "float32" dist_attr { dims_mapping: -1 } }
          inputs { absent: true }
          outputs { shape: 3 dtype: "float32" dist_attr { dims_mapping: -1 } })"},
      {"an obligation has its mesh dims",
       R"(op: "embedding" inputs { shape: 5 dtype: "int64" }
          inputs { shape: [8, 4] dist_attr { dims_mapping: [1, -1] } })",
       R"(inputs { shape: 5 dtype: "int64" dist_attr { dims_mapping: -1 } }
          inputs { shape: [8, 4] dtype: "float32"
                   dist_attr { dims_mapping: [1, -1] } }
          outputs { shape: [5, 4] dtype: "float32" dist_attr {
                    dims_mapping: [-1, -1] partial { mesh_dim: 1 reduce: SUM } } }
          obligations { kind: MASK_LOOKUP mesh_dims: 1 })"},
      {"copies of a random op owe seeds over no mesh dim",
       "op: 'bernoulli' inputs {}",
       R"(inputs { dtype: "float32" dist_attr {} }
          outputs { dtype: "float32" dist_attr {} }
          obligations { kind: DISTINCT_SEEDS })"},
      {"REVERSE follows the outputs",
       R"(op: "relu" direction: REVERSE inputs { shape: 6 }
          outputs { shape: 6 dist_attr { dims_mapping: 1 } })",
       R"(inputs { shape: 6 dtype: "float32" dist_attr { dims_mapping: 1 } }
          outputs { shape: 6 dtype: "float32" dist_attr { dims_mapping: 1 } })"},
      {"a custom rule", absl::StrCat("op: 'project'", kCustomRule),
       R"(inputs { shape: [8, 6] dtype: "float32"
                   dist_attr { dims_mapping: [0, 1] } }
          inputs { shape: [6, 4] dtype: "float32"
                   dist_attr { dims_mapping: [1, -1] } }
          outputs { shape: [8, 4] dtype: "float32" dist_attr {
                    dims_mapping: [0, -1] partial { mesh_dim: 1 reduce: SUM } } })"},
      {"a custom rule's gradient is derived",
       absl::StrCat("op: 'project_grad'", kCustomRule,
                    "inputs { shape: [8, 4] }"),
       R"(inputs { shape: [8, 6] dtype: "float32"
                   dist_attr { dims_mapping: [0, 1] } }
          inputs { shape: [6, 4] dtype: "float32"
                   dist_attr { dims_mapping: [1, -1] } }
          inputs { shape: [8, 4] dtype: "float32"
                   dist_attr { dims_mapping: [0, -1] } }
          outputs { shape: [8, 6] dtype: "float32"
                    dist_attr { dims_mapping: [0, 1] } }
          outputs { shape: [6, 4] dtype: "float32" dist_attr {
                    dims_mapping: [1, -1] partial { mesh_dim: 0 reduce: SUM } } })"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    ExpectMessage(FromReply<v1::InferSpmdResponse>(
                      Call(kInferSpmd, InferBytes(c.request))),
                  c.want);
  }
}

TEST_F(AnswersTest, CustomRuleLastsForOneRequest) {
  const std::string with_rule =
      InferBytes(absl::StrCat("op: 'project'", kCustomRule));
  const auto batch = FromReply<v1::BatchInferSpmdResponse>(Call(
      kBatchInferSpmd, BatchBytes({with_rule, InferBytes("op: 'project'")})));
  ASSERT_EQ(batch.results_size(), 2);
  EXPECT_TRUE(batch.results(0).has_response());
  ExpectError(AsReply(batch.results(1)).status(), absl::StatusCode::kNotFound,
              "op", "'project'");
}

TEST_F(AnswersTest, BatchKeepsItsOrderAcrossParts) {
  for (const int count : {0, 1, 127, 128, 129, 3000}) {
    SCOPED_TRACE(count);
    std::vector<std::string> items;
    items.reserve(count);
    for (int i = 0; i < count; ++i) {
      items.push_back(
          InferBytes(absl::StrCat("op: 'relu' inputs { shape: ", i, " }")));
    }
    const auto batch = FromReply<v1::BatchInferSpmdResponse>(
        Call(kBatchInferSpmd, BatchBytes(items)));
    ASSERT_EQ(batch.results_size(), count);
    for (int i = 0; i < count; ++i) {
      ASSERT_EQ(batch.results(i).response().outputs_size(), 1);
      ASSERT_THAT(batch.results(i).response().outputs(0).shape(),
                  testing::ElementsAre(i));
    }
  }
}

TEST_F(AnswersTest, ListsRulesSortedWithOperandsAndAttrs) {
  const auto rules = FromReply<v1::ListRulesResponse>(Call(kListRules)).rules();
  for (int i = 1; i < rules.size(); ++i) {
    EXPECT_LT(rules[i - 1].op(), rules[i].op());
  }
  const struct {
    absl::string_view why, op, want;
  } kCases[] = {
      {"a list, and a default of 0", "concat",
       R"(inputs { name: "x" is_list: true } outputs { name: "out" }
          attrs { name: "axis" type: "int" default_value { number_value: 0 } })"},
      {"an optional input", "swiglu",
       R"(inputs { name: "x" } inputs { name: "y" is_optional: true }
          outputs { name: "out" })"},
      {"a required attribute", "reshape",
       R"(inputs { name: "x" } outputs { name: "out" }
          attrs { name: "shape" type: "int[]" })"},
      {"defaults of other types", "sum",
       R"(inputs { name: "x" } outputs { name: "out" }
          attrs { name: "axis" type: "int[]" default_value { list_value {} } }
          attrs { name: "dtype" type: "dtype"
                  default_value { string_value: "undefined" } }
          attrs { name: "keepdim" type: "bool"
                  default_value { bool_value: false } })"},
      {"another name for an op", "elementwise_add",
       R"(inputs { name: "x" } inputs { name: "y" } outputs { name: "out" }
          attrs { name: "axis" type: "int" default_value { number_value: -1 } }
          alias_of: "add")"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    const auto rule = std::find_if(rules.begin(), rules.end(),
                                   [&](auto& r) { return r.op() == c.op; });
    ASSERT_NE(rule, rules.end());
    ExpectMessage(*rule, absl::StrCat("op: '", c.op, "' ", c.want));
  }
}

TEST_F(AnswersTest, ReportsItsVersion) {
  EXPECT_EQ(
      FromReply<v1::GetServerInfoResponse>(Call(kGetServerInfo)).version(),
      SHARDPLAN_VERSION);
}

TEST_F(AnswersTest, SameRequestGivesSameBytesOnEveryServer) {
  // The order of a map differs between processes; the first error must not.
  std::string bad_attrs = "op: 'relu' inputs {} attrs {";
  for (char name = 'a'; name <= 'z'; ++name) {
    absl::StrAppend(&bad_attrs, "fields { key: '", std::string(1, name),
                    "' value { number_value: 1 } }");
  }
  const std::string refused = InferBytes(bad_attrs + "}");
  const std::pair<const char*, std::string> requests[] = {
      {kInferSpmd, MatmulBytes()},
      {kBatchInferSpmd,
       Repeat(BatchBytes({MatmulBytes(), refused, UnknownOpBytes()}), 200)},
      {kInferSpmd, HardCheapestBytes(kLongSearchRank)},
      {kPlanReshard, HardReshardBytes(kLongSearchRank)},
      {kListStrategies, ListBytes(MatmulBytes())},
      {kListRules, ""},
      {kGetServerInfo, ""},
      {kLocateShards, LocateBytes(R"(process_mesh { shape: [100, 50] }
           tensor { shape: 999 dist_attr { dims_mapping: 0 } })")},
  };
  const auto other_server = ServerProcess::Start({"--workers=5"});
  ASSERT_TRUE(other_server.ok()) << other_server.status();
  const Channel other((*other_server)->address());
  for (const auto& [method, request] : requests) {
    SCOPED_TRACE(method);
    const absl::StatusOr<std::string> first = Call(method, request);
    ASSERT_TRUE(first.ok()) << first.status();
    EXPECT_TRUE(Call(method, request) == first);
    EXPECT_TRUE(other.Call(method, request) == first);
  }
}

}  // namespace
}  // namespace shardplan
