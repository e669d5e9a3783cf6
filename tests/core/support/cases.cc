#include "tests/core/support/cases.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/status_macros.h"
#include "core/inference/infer.h"
#include "core/rules/rule_book.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardplan {
namespace {

using Words = std::vector<absl::string_view>;

constexpr absl::string_view kMeshDims[] = {"dp", "tp", "cp", "ep", "pp"};
constexpr absl::string_view kObligations[] = {"",
                                              "mask_lookup",
                                              "distinct_seeds",
                                              "kernel_communicates",
                                              "global_count",
                                              "local_shape",
                                              "balance_queries",
                                              "route_tokens"};

Words Split(absl::string_view text, absl::string_view separators) {
  return absl::StrSplit(text, absl::ByAnyChar(separators), absl::SkipEmpty());
}

Shape ParseSizes(absl::string_view text, absl::string_view separators) {
  Shape sizes;
  for (const absl::string_view word : Split(text, separators)) {
    sizes.push_back(word == "?" ? kUnknownSize : std::stoll(std::string(word)));
  }
  return sizes;
}

int ParseMeshDim(absl::string_view name) {
  const auto* found = std::find(kMeshDims, std::end(kMeshDims), name);
  EXPECT_NE(found, std::end(kMeshDims)) << name;
  return static_cast<int>(found - kMeshDims);
}

AttrValue ParseValue(absl::string_view text) {
  if (text == "true" || text == "false") return text == "true";
  if (absl::StartsWith(text, "[")) return ParseSizes(text, "[,]");
  double number = 0;
  if (text != "inf" && absl::SimpleAtod(text, &number)) return number;
  return text;
}

template <typename MeshDims>
std::string FormatMeshDims(const MeshDims& mesh_dims) {
  Words names;
  for (const int mesh_dim : mesh_dims) names.push_back(kMeshDims[mesh_dim]);
  return absl::StrJoin(names, "+");
}

std::string Format(const TensorSpec& tensor, bool with_shape) {
  if (tensor.absent) return "_";
  std::string text;
  if (with_shape && tensor.dtype != DType::kFloat32) {
    absl::StrAppend(&text, DTypeName(tensor.dtype), ":");
  }
  std::vector<std::string> sizes;
  std::vector<std::string> dims;
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const int64_t size = tensor.shape[dim];
    const Cuts cuts = tensor.dist_attr.cuts[dim];
    sizes.push_back(size == kUnknownSize ? "?" : absl::StrCat(size));
    dims.push_back(cuts.empty() ? "-" : FormatMeshDims(cuts));
  }
  if (with_shape) text += absl::StrJoin(sizes, "x");
  absl::StrAppend(&text, "[", absl::StrJoin(dims, ","), "]");
  const Partials& partials = tensor.dist_attr.partials;
  for (const int mesh_dim : partials.mesh_dims()) {
    absl::StrAppend(&text,
                    absl::AsciiStrToLower(ReduceName(partials[mesh_dim])), "(",
                    kMeshDims[mesh_dim], ")");
  }
  return text;
}

}  // namespace

PlacementText MeshText(size_t mesh_rank) {
  std::vector<std::string> names(std::begin(kMeshDims), std::end(kMeshDims));
  names.resize(mesh_rank, "other");
  return PlacementText(names);
}

TensorSpec ParseTensor(absl::string_view word) {
  if (word == "_") return {.absent = true};
  TensorSpec tensor;
  if (const size_t colon = word.find(':'); colon != absl::string_view::npos) {
    tensor.dtype = ParseDType(word.substr(0, colon)).value();
    word.remove_prefix(colon + 1);
  }
  Words parts = absl::StrSplit(word, absl::ByAnyChar("[]"));
  parts.resize(3);
  tensor.shape = ParseSizes(parts[0], "x");
  tensor.dist_attr.cuts.resize(tensor.shape.size());
  const Words dims = Split(parts[1], ",");
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    for (const absl::string_view name : Split(dims[dim], "+-")) {
      tensor.dist_attr.cuts.at(dim).push_back(ParseMeshDim(name));
    }
  }
  const Words partials = Split(parts[2], "()");
  for (size_t i = 0; i < partials.size(); i += 2) {
    for (const Reduce kind : kEveryKind) {
      if (!absl::EqualsIgnoreCase(partials[i], ReduceName(kind))) continue;
      tensor.dist_attr.partials.Add(ParseMeshDim(partials.at(i + 1)), kind);
    }
  }
  return tensor;
}

std::string Format(const Answer& answer) {
  std::vector<std::string> words;
  for (const TensorSpec& input : answer.inputs) {
    words.push_back(Format(input, /*with_shape=*/false));
  }
  words.emplace_back("->");
  for (const TensorSpec& output : answer.outputs) {
    words.push_back(Format(output, /*with_shape=*/true));
  }
  for (const auto& [kind, mesh_dims] : answer.obligations) {
    words.push_back(absl::StrCat("owes ", kObligations[static_cast<int>(kind)],
                                 "(", FormatMeshDims(mesh_dims), ")"));
  }
  return absl::StrJoin(words, " ");
}

ParsedCall ParseCall(absl::string_view call) {
  const Words words = Split(call, " ");
  Shape mesh_shape = {2, 2};
  OpQuery query;
  TensorSpecs* tensors = &query.inputs;
  for (absl::string_view word : absl::MakeConstSpan(words).subspan(1)) {
    if (word == "<-" || word == "=>") {
      if (word == "<-") query.direction = Direction::kReverse;
      tensors = &query.outputs;
    } else if (absl::ConsumePrefix(&word, "@")) {
      mesh_shape = ParseSizes(word, "x");
    } else if (const size_t equals = word.find('=');
               equals != absl::string_view::npos) {
      query.attrs.push_back(
          {word.substr(0, equals), ParseValue(word.substr(equals + 1))});
    } else {
      tensors->push_back(ParseTensor(word));
    }
  }
  return {words[0], ProcessMesh::Create(mesh_shape).value(), std::move(query)};
}

std::string Ask(absl::string_view call,
                const std::vector<CustomRuleText>& custom_rules) {
  const absl::StatusOr<Answer> answer = [&]() -> absl::StatusOr<Answer> {
    RuleBook rules(BuiltinRules());
    for (const CustomRuleText& text : custom_rules) {
      RETURN_IF_ERROR(rules.AddCustomRule(text));
    }
    const ParsedCall parsed = ParseCall(call);
    ASSIGN_OR_RETURN(const Rule* const rule, rules.Find(parsed.op));
    return Infer(*rule, parsed.mesh, parsed.query);
  }();
  return answer.ok() ? Format(*answer) : answer.status().ToString();
}

void ExpectAnswers(std::initializer_list<Case> cases,
                   const std::vector<CustomRuleText>& custom_rules) {
  for (const Case& c : cases) {
    EXPECT_EQ(Ask(c.call, custom_rules), c.want) << c.why << ": " << c.call;
  }
}

void ExpectRefusals(std::initializer_list<Case> cases,
                    const std::vector<CustomRuleText>& custom_rules) {
  for (const Case& c : cases) {
    EXPECT_THAT(Ask(c.call, custom_rules),
                testing::AllOf(testing::StartsWith("INVALID_ARGUMENT: "),
                               testing::HasSubstr(std::string(c.want))))
        << c.why << ": " << c.call;
  }
}

}  // namespace shardplan
